"""Decoding against the machine's limits: reading the bytes, and doing the multiply-adds."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

import kvx
import numpy as np
import peers
from kvx._bench.case import Case
from kvx._bench.contenders import Attend, filled_cache
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table
from kvx._bench.timing import cold_copies, race, run_all

FORMATS = kvx._core.format_names()
KV_HEADS = 8
FORKS = 8
OWN_TOKENS = 40  # those that each fork adds to the shared prompt
STEPS_PER_TURN = 4
RANDOM = np.random.default_rng(0)

Filled = tuple[kvx.Cache, kvx.Sequence]


def cold(make: Callable[[], Filled]) -> list[Filled]:
    """Enough filled caches that no CPU cache holds them."""
    first = make()
    copies = cold_copies(first[0].stats().used_bytes)
    return [first, *(make() for _ in range(copies - 1))]


def grid_row(format: str, cases: dict[int, Case], rounds: int) -> list[str]:
    """`cases` has the same keys and values for each number of query heads a KV head."""
    first = next(iter(cases.values()))
    copies = cold(partial(filled_cache, first, format))
    contenders = {}
    for streams in 1, 4:
        reads = [peers.plain_read(cache, streams) for cache, _ in copies]
        contenders[f"read {streams}"] = partial(run_all, reads)
    for group, case in cases.items():
        steps = [partial(seq.attend, 0, case.q) for _, seq in copies]
        case.check_kvx(format, steps[0]())
        contenders[f"kvx {group}"] = partial(run_all, steps)
        contenders[f"peak {group}"] = peers.plain_arithmetic(len(copies) * case.multiply_adds)
    ms = {name: 1000 * seconds / len(copies) for name, seconds in race(contenders, rounds).items()}
    read = min(ms["read 1"], ms["read 4"])
    cells = []
    for group in cases:
        kvx_ms = ms[f"kvx {group}"]
        arithmetic = ms[f"peak {group}"]
        cells.append(f"{max(read, arithmetic) / kvx_ms:.0%} ({kvx_ms:.1f}, {arithmetic:.1f})")
    return [format, str(first.k.shape[2]), f"{read:.1f}", *cells]


def grid(options: argparse.Namespace) -> None:
    rows = []
    for dim in options.sizes:
        widest = Case.random(1, options.tokens, KV_HEADS * max(options.groups), KV_HEADS, dim)
        cases = {
            group: Case(widest.q[:, : KV_HEADS * group], widest.k, widest.v)
            for group in options.groups
        }
        rows += [grid_row(format, cases, options.rounds) for format in options.formats]
    title = "Share of the roofline (ms of kvx, ms of the multiply-adds), by query heads a KV head"
    print_table(title, ["format", "size", "read, ms", *map(str, options.groups)], rows)


def batch_steps(case: Case, format: str, *, shared: bool) -> list[Attend]:
    """A turn of steps on FORKS sequences that share a prompt, or each have a copy of it."""
    # A shared prompt is small, so each step has a layer of its own, which no CPU cache holds.
    layers = STEPS_PER_TURN if shared else 1
    cache = kvx.Cache(layers, *case.k.shape[1:], format=format)
    sequences = [cache.sequence() for _ in range(1 if shared else FORKS)]
    for seq in sequences:
        for layer in range(layers):
            seq.append(layer, case.k[:-OWN_TOKENS], case.v[:-OWN_TOKENS])
    while len(sequences) < FORKS:
        sequences.append(sequences[0].fork())
    batch = cache.batch(sequences)
    k, v = (np.stack([x[-OWN_TOKENS:]] * FORKS) for x in (case.k, case.v))
    for layer in range(layers):
        batch.append(layer, k, v)
    steps = [partial(batch.attend, i % layers, case.q[:, None]) for i in range(STEPS_PER_TURN)]
    case.check_kvx(format, steps[0]())
    return steps


def forks(options: argparse.Namespace) -> None:
    rows = []
    for format in "float16", "int8":
        for group in 1, 4:
            case = Case.random(FORKS, 16384, KV_HEADS * group, KV_HEADS, 128)
            contenders = {
                "peak": peers.plain_arithmetic(STEPS_PER_TURN * case.multiply_adds),
                "forks": partial(run_all, batch_steps(case, format, shared=True)),
                "copies": partial(run_all, batch_steps(case, format, shared=False)),
            }
            peak, shared, apart = race(contenders, options.rounds).values()
            step_ms = 1000 * shared / STEPS_PER_TURN
            figures = f"{step_ms:.1f}", f"{peak / shared:.0%}", f"{apart / shared:.1f}x"
            rows.append([format, str(group), *figures])
    header = "format", "query heads a KV head", "ms", "of peak", "against separate copies"
    print_table(f"{FORKS} forks of a 16K prompt", header, rows)


def in_order(case: Case, format: str, order: np.ndarray) -> Filled:
    """A sequence with its blocks in that order. Other sequences hold each until its turn."""
    cache = kvx.Cache(1, *case.k.shape[1:], format=format)
    seq = cache.sequence()
    holders = [cache.sequence() for _ in order]
    for holder in holders:
        holder.append(0, case.k[:1], case.v[:1])
    for place, block in enumerate(order):
        holders[block].free()
        tokens = slice(place * cache.block_size, (place + 1) * cache.block_size)
        seq.append(0, case.k[tokens], case.v[tokens])
    assert np.array_equal(seq.block_table(0), order)
    return cache, seq


def scattered(options: argparse.Namespace) -> None:
    rows = []
    for shape in (32, 8, 128), (9, 3, 64):
        case = Case.random(1, options.tokens, *shape)
        for format in "float16", "int8", "q4_0":
            contenders = {}
            for name, arrange in ("contiguous", np.arange), ("random", RANDOM.permutation):
                make = partial(in_order, case, format, arrange(options.tokens // 16))
                steps = [partial(seq.attend, 0, case.q) for _, seq in cold(make)]
                case.check_kvx(format, steps[0]())
                contenders[name] = partial(run_all, steps)
            contiguous, random = race(contenders, options.rounds).values()
            rows.append([format, "{} and {}, {}".format(*shape), f"{random / contiguous:.2f}x"])
    print_table("A scattered block table", ["format", "heads and size", "of contiguous time"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (grid, forks, scattered)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--groups", type=int, nargs="+", default=[1, 3, 4, 8])
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 128, 256])
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    print(describe_cpu())
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
