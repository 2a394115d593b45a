"""Races kvx's decode and prefill kernels against torch, ggml, ONNX Runtime and plain reading."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from functools import partial

import kvx
import peers
import torch
from kvx._bench.case import Case, allowed_error
from kvx._bench.contenders import Attend, filled_cache, with_kvx, with_torch
from kvx._bench.formats import bits_per_value
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table
from kvx._bench.timing import cold_copies, race_copies

FORMATS = kvx._core.format_names()
# On x86, "fast" and "exact" differ only in these.
INTEGER_FORMATS = "int8", "q8_0", "q4_0", "int4", "kv4"
# ggml lacks these formats, and runs its nearest one against them.
GGML_FORMATS = {"int8": "q8_0", "fp8": "q8_0", "int4": "q4_0", "kv4": "q4_0"}
# Each peer's function, and the formats that it has.
PEERS = {
    "torch": (with_torch, ("float32", "float16", "bfloat16")),
    "ggml": (peers.with_ggml, ("float32", "float16", "q8_0", "q4_0")),
    "onnxruntime": (peers.with_onnxruntime, ("float32",)),
}
GGML_FLOAT16_ERROR = 0.1  # it sums float16 values in float16
READ_STREAMS = 1, 4


def contenders(
    case: Case, format: str, options: argparse.Namespace
) -> dict[str, Callable[..., Attend]]:
    # The peers' other prefills are several times slower, and would take most of the run.
    slow_for_peers = not case.is_decode and format != "float32"
    chosen: dict[str, Callable[..., Attend]] = {"kvx": partial(with_kvx, precision="fast")}
    if format in INTEGER_FORMATS:
        chosen["exact"] = partial(with_kvx, precision="exact")
    if not options.no_peers and (options.all_peers or not slow_for_peers):
        chosen |= {peer: prepare for peer, (prepare, formats) in PEERS.items() if format in formats}
    return chosen


def measure(case: Case, options: argparse.Namespace) -> dict[str, float]:
    """Milliseconds a call, by "contender format"."""
    calls: dict[str, list[Attend]] = {}
    read_caches = []  # they own the memory that the plain reads go through
    for format in options.formats:
        bits = bits_per_value(format)
        copies = cold_copies(case.stored_bytes(bits)) if case.is_decode else 1
        for contender, prepare in contenders(case, format, options).items():
            name = f"{contender} {format}"
            calls[name] = [prepare(case, format) for _ in range(copies)]
            allowed = GGML_FLOAT16_ERROR if name == "ggml float16" else allowed_error(bits)
            case.check(name, calls[name][0](), allowed)
        if case.is_decode:
            for streams in READ_STREAMS:
                caches = [filled_cache(case, format) for _ in range(copies)]
                read_caches += caches
                calls[f"read{streams} {format}"] = [
                    peers.plain_read(cache, streams) for cache, _ in caches
                ]
    rounds = options.rounds if case.is_decode else math.ceil(options.rounds / 3)
    return race_copies(calls, rounds)


def report(title: str, times: dict[str, float], formats: list[str]) -> None:
    others = {name: ms for name, ms in times.items() if name.split()[0] in PEERS}
    fastest = min(others, key=others.__getitem__, default=None)
    rows = []
    for format in formats:
        kvx_ms = times[f"kvx {format}"]
        read = min(times.get(f"read{streams} {format}", math.inf) for streams in READ_STREAMS)
        ggml = times.get(f"ggml {GGML_FORMATS.get(format, format)}")
        exact = times.get(f"exact {format}")
        float16 = times.get("kvx float16")
        rows.append(
            [
                format,
                f"{kvx_ms:.3g}",
                f"{exact / kvx_ms:.2f}x" if exact else "",
                f"{float16 / kvx_ms:.2f}x" if float16 else "",
                f"{others[fastest] / kvx_ms:.2f}x" if fastest else "",
                f"{ggml / kvx_ms:.1f}x" if ggml else "",
                f"{read / kvx_ms:.0%}" if read < math.inf else "",
            ]
        )
    header = (
        "format",
        "kvx fast, ms",
        "against exact",
        "against float16",
        f"against {fastest}",
        "against ggml",
        "of read bandwidth",
    )
    print_table(title, header, rows)
    print("\nPeers, ms: " + ", ".join(f"{name} {ms:.3g}" for name, ms in others.items()))


def plot(path: str, tokens: int, shape: list[int], times: dict[str, float]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    shown = sorted(
        (ms, name) for name, ms in times.items() if not name.startswith(("read", "exact"))
    )[::-1]
    figure = Figure((7.5, 0.9 + 0.17 * len(shown)), layout="constrained")
    axes = figure.subplots()
    colors = ["#1f6feb" if name.startswith("kvx") else "#9aa4ae" for _, name in shown]
    bars = axes.barh([name for _, name in shown], [ms for ms, _ in shown], color=colors)
    axes.bar_label(bars, fmt="%.3g", padding=3, fontsize=8)
    sizes = "{} query and {} KV heads of size {}".format(*shape)
    axes.set_title(f"Milliseconds to decode one token at {tokens:,} tokens", loc="left")
    axes.set_xlabel(f"One layer: {sizes}. {describe_cpu()}", fontsize=8, loc="left")
    axes.set_xticks([])
    axes.tick_params(length=0, labelsize=8)
    axes.margins(x=0.06, y=0.01)
    axes.spines[:].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvx"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decode", type=int, nargs="*", default=[4096, 32768], metavar="TOKENS")
    parser.add_argument("--prefill", type=int, nargs="*", default=[1024, 4096], metavar="TOKENS")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--shape", type=int, nargs=3, default=[32, 8, 128], metavar="N",
                        help="query heads, KV heads and head size")  # fmt: skip
    parser.add_argument("--rounds", type=int, default=25, help="prefills get a third")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--all-peers", action="store_true", help="also their slow prefills")
    parser.add_argument("--plot", metavar="FILE", help="draws the last decoding race")
    options = parser.parse_args()
    torch.set_num_threads(kvx.get_num_threads())
    print(describe_cpu())
    for tokens in options.decode:
        times = measure(Case.random(1, tokens, *options.shape), options)
        report(f"Decode at {tokens:,} tokens", times, options.formats)
        if options.plot:
            plot(options.plot, tokens, options.shape, times)
    for tokens in options.prefill:
        times = measure(Case.random(tokens, tokens, *options.shape), options)
        report(f"Causal prefill of {tokens:,} tokens", times, options.formats)


if __name__ == "__main__":
    main()
