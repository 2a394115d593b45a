"""kvx quality: the arguments, and the report."""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import asdict, dataclass
from typing import Any

from .._bench.machine import installed
from .._bench.tables import print_table
from . import arguments
from .errors import UserError, as_user_errors
from .text import read_text

DEFAULT_FORMATS = "float16", "int8", "fp8", "q8_0", "int8/int4", "kv4", "int4", "q4_0"


@dataclass
class Result:
    """One setting's scores. KL is in nats a token, against an unquantized, dense cache."""

    setting: str
    bytes_per_token: float
    kl: float
    top1_agreement: float
    perplexity: float
    reference_perplexity: float  # on the same tokens
    recall_kl: float
    recall_top1_agreement: float
    scored_tokens: int


def add_command(commands: Any) -> None:
    summary = "Measure what formats and sparse settings cost a model, on your own text."
    parser = commands.add_parser("quality", help=summary, description=summary)
    parser.add_argument(
        "--model", default=arguments.DEFAULT_MODEL, metavar="M", help="default: %(default)s"
    )
    parser.add_argument("--text", required=True, metavar="FILE", help="- is standard input")
    parser.add_argument(
        "--formats",
        "--format",
        type=arguments.formats,
        nargs="+",
        action="extend",
        metavar="F",
        help=f"a format, or KEYS/VALUES (default, without --sparse: {' '.join(DEFAULT_FORMATS)})",
    )
    parser.add_argument(
        "--sparse",
        type=arguments.sparse,
        nargs="+",
        action="extend",
        default=[],
        metavar="sketch|ANCHOR:BUDGET",
        help="sketch has int8 rows and quest:1024 unquantized ones, unless as in sketch,format=kv4",
    )
    arguments.add_block_options(parser)
    arguments.add_precision(parser)
    parser.add_argument(
        "--tokens",
        type=arguments.count,
        metavar="N",
        help="in a window of the text (default: 1,024, 4,096 with sketch, or 4 times a budget)",
    )
    arguments.add_count(parser, "--windows", 2)
    arguments.add_count(parser, "--steps", 128, "a sparse setting decodes a window's last N tokens")
    arguments.add_dtype(parser, "float32", "float32")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--plot", metavar="FILE", help="draw size against KL, as .png, .svg or .pdf"
    )
    parser.add_argument(
        "--scales", action="store_true", help="also print calibrated static scales for int8 and fp8"
    )
    parser.set_defaults(run=run)


def _check_plot(path: str) -> None:
    if not path.lower().endswith((".png", ".svg", ".pdf")):
        raise UserError(f"--plot is {path}, but must end in .png, .svg or .pdf.")
    if not os.access(os.path.dirname(path) or ".", os.W_OK):
        raise UserError(
            f"cannot write {path}. Name a folder that exists, and that you may write to."
        )
    if not installed("matplotlib"):
        raise UserError(
            '--plot needs matplotlib. Install kvx with its extra: pip install ".[plot]"'
        )


def _plot(path: str, title: str, results: list[Result]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    sizes = [result.bytes_per_token / 1024 for result in results]
    floor = 1e-7  # a logarithmic axis has no 0
    text = [max(result.kl, floor) for result in results]
    recall = [max(result.recall_kl, floor) for result in results]
    axes.vlines(sizes, text, recall, colors="0.85", zorder=0)
    axes.scatter(sizes, text, label="plain text")
    axes.scatter(sizes, recall, marker="^", label="long-range recall")
    for result, size, kl in zip(results, sizes, text, strict=True):
        # A label goes to the right of its point, unless another point is near on that side.
        crowded = any(0 < other - size < 0.1 * max(sizes) for other in sizes)
        axes.annotate(
            result.setting,
            xy=(size, kl),
            xytext=(-6 if crowded else 6, -3),
            textcoords="offset points",
            horizontalalignment="right" if crowded else "left",
            parse_math=False,
        )
    axes.set(xlabel="KiB a token", ylabel="KL to the unquantized model", yscale="log")
    axes.set_xlim(0, 1.25 * max(sizes))
    axes.set_title(title, parse_math=False)
    axes.legend()
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}.") from None


def _print_json(options: argparse.Namespace, results: list[Result], scales: dict[str, Any]) -> None:
    report = {
        "model": options.model,
        "tokens": options.tokens,
        "windows": options.windows,
        "results": [asdict(result) for result in results],
    }
    if scales:
        report["scales"] = scales
    print(json.dumps(report, indent=2))


def _table_row(result: Result) -> dict[str, str]:
    return {
        "setting": result.setting,
        "bytes a token": f"{result.bytes_per_token:,.0f}",
        "KL": f"{result.kl:.2g}",
        "top-1": f"{result.top1_agreement:.1%}",
        "perplexity": f"{result.perplexity:.3f}",
        "unquantized": f"{result.reference_perplexity:.3f}",
        "recall KL": f"{result.recall_kl:.2g}",
        "recall top-1": f"{result.recall_top1_agreement:.1%}",
    }


def _print_text(options: argparse.Namespace, results: list[Result], scales: dict[str, Any]) -> None:
    title = f"{options.model}, {options.windows} x {options.tokens:,} tokens"
    rows = [_table_row(result) for result in results]
    print_table(title, rows[0].keys(), [row.values() for row in rows])
    for format, cache_options in scales.items():
        print(f"\nStatic scales for {format}, as options of a cache:\n{json.dumps(cache_options)}")


def run(options: argparse.Namespace) -> None:
    if options.plot is not None:
        options.plot = os.path.expanduser(options.plot)
        _check_plot(options.plot)
    text = read_text(options.text)
    with as_user_errors(ModuleNotFoundError):
        from .measure_quality import measure
    results, scales = measure(text, options)

    if options.json:
        _print_json(options, results, scales)
    else:
        _print_text(options, results, scales)
    if options.plot is not None:
        _plot(options.plot, options.model, results)
