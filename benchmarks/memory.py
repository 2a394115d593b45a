"""Resident memory against stored bytes, and the cost of appending at length. Linux only."""

from __future__ import annotations

import multiprocessing
import time

import kvx
import numpy as np
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table
from process_memory import memory_status, reset_peak_memory

HEADS = 8
DIM = 128


def grow(format: str, layers: int, tokens: int, chunk: int, attend: bool) -> list[str]:
    """Finds the step at which the peak comes nearest to 1.05 times the stored bytes + 16 MB."""
    k = np.random.default_rng(0).standard_normal((chunk, HEADS, DIM), np.float32)
    q = np.tile(k, (1, 4, 1))
    out = q.copy()
    reset_peak_memory()
    before = memory_status("VmRSS")
    worst = 0.0
    cache = kvx.Cache(layers, HEADS, DIM, format=format)
    seq = cache.sequence()
    for _ in range(tokens // chunk):
        for layer in range(layers):
            seq.append(layer, k, k)
            if attend:
                seq.attend(layer, q, out=out)
        stored = cache.stats().used_bytes
        peak = memory_status("VmHWM") - before
        worst = max(worst, peak / (1.05 * stored + 16e6))
    work = f"{'prefill' if attend else 'append'} {len(seq):,} in chunks of {chunk:,}"
    return [work, format, str(layers), f"{stored / 1e6:.1f}", f"{peak / 1e6:.1f}", f"{worst:.0%}"]


def append_cost(format: str) -> list[str]:
    """The mean over all appends of a range, so page faults and growth are counted in."""
    layers = 4
    span = 1000
    token = np.random.default_rng(0).standard_normal((1, HEADS, DIM), np.float32)
    times: dict[int, list[float]] = {1_000: [], 100_000: []}
    for _ in range(5):
        for length, seconds in times.items():
            seq = kvx.Cache(layers, HEADS, DIM, format=format).sequence()
            prompt = np.broadcast_to(token, (length, HEADS, DIM))
            for layer in range(layers):
                seq.append(layer, prompt, prompt)
            start = time.perf_counter()
            for _ in range(span):
                for layer in range(layers):
                    seq.append(layer, token, token)
            seconds.append((time.perf_counter() - start) / span / layers)
    short, long = (1e6 * np.median(seconds) for seconds in times.values())
    return [format, f"{short:.2f}", f"{long:.2f}", f"{long / short:.2f}x"]


def main() -> None:
    print(describe_cpu())
    jobs = [  # the arguments of `grow`
        ("float16", 32, 4096, 1, False),
        ("int8", 32, 32768, 512, False),
        ("q4_0", 4, 100_000, 1000, False),
        ("int8", 1, 8192, 8192, True),
    ]
    # A fresh process for each, so that no job reuses another's pages.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.starmap(grow, jobs, chunksize=1)
    header = "work", "format", "layers", "stored, MB", "peak, MB", "worst step, of 1.05x + 16 MB"
    print_table("Resident memory", header, rows)
    header = "format", "at 1K tokens", "at 100K", "ratio"
    print_table("Microseconds an append", header, map(append_cost, ["float16", "int8"]))


if __name__ == "__main__":
    main()
