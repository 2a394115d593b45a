"""kvx quality: the arguments, and the report."""

from __future__ import annotations

import argparse
import importlib
import json
import os
from dataclasses import asdict, dataclass
from typing import Any

from . import arguments
from .errors import UserError
from .generate import DEFAULT_MODEL
from .machine import installed
from .text import print_table, read_text

DEFAULT_FORMATS = "float16", "int8", "fp8", "q8_0", "int8/int4", "int4", "q4_0"


@dataclass
class Result:
    """KL is in nats a token, from the model with an unquantized, dense cache."""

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
    parser.add_argument("--model", default=DEFAULT_MODEL, metavar="M", help="default: %(default)s")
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
        metavar="ANCHOR:BUDGET",
        help="as in quest:1024, with an unquantized cache",
    )
    arguments.add_block_options(parser)
    for name, default, text in [
        (
            "--tokens",
            None,
            "in a window of the text (default: 1,024, or 4 times the largest budget)",
        ),
        ("--windows", 2, "default: %(default)s"),
        (
            "--steps",
            128,
            "a sparse setting decodes a window's last N tokens (default: %(default)s)",
        ),
    ]:
        parser.add_argument(name, type=arguments.count, default=default, metavar="N", help=text)
    parser.add_argument(
        "--dtype",
        type=arguments.format_name,
        choices=("float32", "float16", "bfloat16"),
        default="float32",
        help="what the model computes in (default: %(default)s)",
    )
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
    text, recall = ([max(getattr(x, name), floor) for x in results] for name in ("kl", "recall_kl"))
    axes.vlines(sizes, text, recall, colors="0.85", zorder=0)
    axes.scatter(sizes, text, label="plain text")
    axes.scatter(sizes, recall, marker="^", label="long-range recall")
    for result, size, kl in zip(results, sizes, text, strict=True):
        crowded = any(0 < other - size < 0.1 * max(sizes) for other in sizes)
        offset, side = ((-6, -3), "right") if crowded else ((6, -3), "left")
        axes.annotate(
            result.setting,
            (size, kl),
            offset,
            textcoords="offset points",
            ha=side,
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


def run(options: argparse.Namespace) -> None:
    if options.plot is not None:
        options.plot = os.path.expanduser(options.plot)
        _check_plot(options.plot)
    text = read_text(options.text)
    try:
        measuring = importlib.import_module(f"{__package__}.measure_quality")
    except ModuleNotFoundError as error:
        raise UserError(str(error)) from None
    results, scales = measuring.measure(text, options)

    if options.json:
        report = {"model": options.model, "tokens": options.tokens, "windows": options.windows}
        report["results"] = [asdict(result) for result in results]
        print(json.dumps(report | ({"scales": scales} if options.scales else {}), indent=2))
    else:
        header = "setting", "bytes a token", "KL", "top-1", "perplexity", "unquantized"
        rows = [
            [
                *(x.setting, f"{x.bytes_per_token:,.0f}", f"{x.kl:.2g}", f"{x.top1_agreement:.1%}"),
                *(f"{x.perplexity:.3f}", f"{x.reference_perplexity:.3f}"),
                *(f"{x.recall_kl:.2g}", f"{x.recall_top1_agreement:.1%}"),
            ]
            for x in results
        ]
        title = f"{options.model}, {options.windows} x {options.tokens:,} tokens"
        print_table(title, (*header, "recall KL", "recall top-1"), rows)
        for format, own in scales.items() if options.scales else ():
            print(f"\nStatic scales for {format}, as options of a cache:\n{json.dumps(own)}")
    if options.plot is not None:
        _plot(options.plot, options.model, results)
