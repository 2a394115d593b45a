"""kvx bench: one layer's attention, and then a whole model, raced against the installed peers."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import _core, cuda, devices, from_dlpack, get_num_threads
from .._bench import contenders, timing
from .._bench.case import Case, allowed_error
from .._bench.contenders import Attend
from .._bench.formats import bits_per_value
from .._bench.machine import installed, is_cuda, print_machine, torch_device
from .._bench.tables import print_table
from . import arguments
from .errors import UserError

QUERY_HEADS = 32
KV_HEADS = 8
DIM = 128
MAX_DECODE_TOKENS = 1 << 18
MAX_PREFILL_TOKENS = 1 << 15
MODEL_LENGTHS = [512, 4096, 16384]
MAX_COPIES = 64
MIN_GRAPH_TOKENS = 32
# A peer on a GPU may sum in 16 bits, and so be further off than its storage explains.
MIN_ALLOWED_ERROR = 0.1
# On CUDA a turn repeats its calls, so that the wait at its end is a small part of the time.
CUDA_REPEATS = 20


class Contender(NamedTuple):
    name: str
    bits: float
    """The stored bits of one value."""
    prepare: Callable[[Case], Attend]
    is_graph: bool = False


def add_command(commands: Any) -> None:
    summary = (
        "Race kvx's attention against torch's, MLX's and FlashInfer's, where those are installed."
    )
    parser = commands.add_parser("bench", help=summary, description=summary)
    arguments.add_device(parser, "a GPU, if there is one")
    arguments.add_count(parser, "--tokens", 32768, "in the cache for a decode step")
    arguments.add_count(parser, "--prefill", 1024, "tokens in a prompt")
    arguments.add_count(parser, "--rounds", 15, "turns for each contender")
    parser.add_argument(
        "--formats",
        type=arguments.format_name,
        nargs="+",
        default=["float16", "int8", "kv4"],
        metavar="F",
        help="default: float16 int8 kv4",
    )
    arguments.add_precision(parser)
    parser.add_argument(
        "--model",
        help="a name on the hub, or a folder, for the race in mlx-lm (default: a random 1B model)",
    )
    parser.add_argument(
        "--lengths",
        type=arguments.count,
        nargs="+",
        metavar="N",
        help=f"of that model's prompts (default: {' '.join(map(str, MODEL_LENGTHS))})",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    _check_limit("--tokens", options.tokens, MAX_DECODE_TOKENS)
    _check_limit("--prefill", options.prefill, MAX_PREFILL_TOKENS)
    device = options.device or next((name for name in devices() if name != "cpu"), "cpu")
    race_model = _model_race(options, device)
    print_machine(device)
    _race_layer(options, device)
    race_model()


def _model_race(options: argparse.Namespace, device: str) -> Callable[[], None]:
    """Metal gets this race unasked. If it was asked for and cannot run, that is said at once."""
    if not (options.model or options.lengths):
        if device != "metal":
            return lambda: None
        if not installed("mlx-lm"):
            return partial(print, "\nInstall kvx[mlx] to race a whole model too.")
    if is_cuda(device):
        raise UserError(f"--model and --lengths need --device metal or cpu, but it is {device}.")
    lengths = options.lengths or MODEL_LENGTHS
    _check_limit("--lengths", max(lengths), MAX_DECODE_TOKENS)
    from . import bench_model

    return partial(bench_model.run, options, device, lengths)


def _race_layer(options: argparse.Namespace, device: str) -> None:
    print(
        f"One layer of {QUERY_HEADS} query heads and {KV_HEADS} KV heads, of size {DIM}. Medians."
    )
    field = [*_kvx_contenders(device, options.formats, options.precision), *_peers(device)]

    def measure(title: str, queries: int, tokens: int) -> None:
        case = Case.random(queries, tokens, QUERY_HEADS, KV_HEADS, DIM, device)
        # A graph is for decoding, and kv4 has none for a sequence's first tokens.
        takes_graph = case.is_decode and tokens > MIN_GRAPH_TOKENS
        racing = [x for x in field if takes_graph or not x.is_graph]
        _measure(title, case, racing, options.rounds)

    measure(f"Decode at {options.tokens:,} tokens", 1, options.tokens)
    measure(f"Causal prefill of {options.prefill:,} tokens", options.prefill, options.prefill)


def _check_limit(flag: str, value: int, limit: int) -> None:
    if value > limit:
        raise UserError(f"{flag} is {value:,}, but the limit is {limit:,}.")


def _kvx_contenders(device: str, formats: list[str], precision: str | None) -> Iterator[Contender]:
    for format in formats:
        prepare = partial(contenders.with_kvx, format=format, precision=precision)
        yield Contender(f"kvx {format}", bits_per_value(format, DIM), prepare)
    for format in formats:
        if is_cuda(device):
            prepare = partial(contenders.with_kvx_graph, format=format, precision=precision)
            bits = bits_per_value(format, DIM)
            yield Contender(f"kvx {format}, graph", bits, prepare, is_graph=True)


def _peers(device: str) -> Iterator[Contender]:
    if installed("torch"):
        yield from _torch_peers(device)
    if device == "metal" and installed("mlx"):
        yield Contender("MLX float16", 16, partial(contenders.with_mlx, bits=16))
        if installed("mlx-lm"):
            for bits in 8, 4:
                yield Contender(f"mlx-lm {bits}-bit", bits, partial(contenders.with_mlx, bits=bits))


def _torch_peers(device: str) -> Iterator[Contender]:
    import torch

    torch.set_num_threads(get_num_threads())
    if device == "cpu":
        yield Contender("torch float32", 32, partial(contenders.with_torch, dtype="float32"))
        yield Contender("torch bfloat16", 16, partial(contenders.with_torch, dtype="bfloat16"))
    elif torch_device(device) != "cpu":
        yield Contender("torch float16", 16, partial(contenders.with_torch, dtype="float16"))
        if is_cuda(device) and installed("flashinfer-python"):
            yield Contender("FlashInfer", 16, contenders.with_flashinfer)


def _measure(title: str, case: Case, field: list[Contender], rounds: int) -> None:
    """Check each contender's answer, race them, and print the table."""
    calls: dict[str, list[Attend]] = {}
    errors = {}
    for name, bits, prepare, _ in field:
        print(f"{title}: preparing {name}", file=sys.stderr, flush=True)
        copies = timing.cold_copies(case.stored_bytes(bits)) if case.is_decode else 1
        calls[name] = [prepare(case) for _ in range(min(copies, MAX_COPIES))]
        allowed = max(allowed_error(bits), MIN_ALLOWED_ERROR)
        errors[name] = case.check(name, calls[name][0](), allowed)
    if is_cuda(case.device) and case.is_decode:
        cold = from_dlpack(np.zeros(timing.COLD_BYTES, np.uint8)).to(case.device)
        calls["reading"] = [partial(_core.read_all, cold)]

    times = _race(case.device, calls, rounds)
    reading_time = times.pop("reading", None)
    peers = [name for name in times if not name.startswith("kvx")]
    fastest_peer = min(peers, key=times.__getitem__, default=None)
    header = ["", "ms", f"speed against {fastest_peer or 'no peer'}", "relative error"]
    rows = {}
    for name, time in times.items():
        speed = f"{times[fastest_peer] / time:.2f}x" if fastest_peer else ""
        rows[name] = [name, f"{time:.3g}", speed, f"{errors[name]:.1e}"]
    if reading_time:
        bytes_per_ms = timing.COLD_BYTES / reading_time
        header.append(f"of the read bandwidth, {bytes_per_ms / 1e6:.4g} GB/s")
        for name, bits in {contender.name: contender.bits for contender in field}.items():
            rows[name].append(f"{case.stored_bytes(bits) / times[name] / bytes_per_ms:.0%}")
    print_table(title, header, rows.values())


def _race(device: str, calls: dict[str, list[Attend]], rounds: int) -> dict[str, float]:
    """Each contender's milliseconds a call."""
    if not is_cuda(device):
        return timing.race_copies(calls, rounds)

    def run_and_wait(turn: list[Attend]) -> None:
        timing.run_all(turn)
        cuda.synchronize(device)

    repeated = {name: copies * CUDA_REPEATS for name, copies in calls.items()}
    return timing.race_copies(repeated, rounds, run_and_wait)
