"""Spilling against memory, and snapshots against plain reads and writes."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import kvx
import numpy as np
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table
from kvx._bench.timing import race
from process_memory import memory_status

HEADS = 32
KV_HEADS = 8
DIM = 128
CHUNK = 2048
RANDOM = np.random.default_rng(0)
K, V = RANDOM.standard_normal((2, CHUNK, KV_HEADS, DIM), np.float32).astype(np.float16)
Q = RANDOM.standard_normal((1, HEADS, DIM), np.float32)


def fill(
    cache: kvx.Cache, tokens: int, after_each: Callable[[], Any] = lambda: None
) -> kvx.Sequence:
    seq = cache.sequence()
    for start in range(0, tokens, CHUNK):
        for layer in range(cache.layers):
            seq.append(layer, np.roll(K, start // CHUNK + layer, 0), V)
            after_each()
    return seq


def decode(seq: kvx.Sequence, layers: int) -> bytes:
    return b"".join(seq.attend(layer, Q).tobytes() for layer in range(layers))


def spilling(folder: str, rounds: int) -> None:
    layers = 32
    tokens = 32768
    samples = []
    cache = kvx.Cache(layers, KV_HEADS, DIM, memory_limit="256MiB", spill_dir=folder)
    start = time.perf_counter()
    spilled = fill(cache, tokens, lambda: samples.append(memory_status("RssAnon")))
    fill_seconds = time.perf_counter() - start
    result = decode(spilled, layers)
    samples.append(memory_status("RssAnon"))
    in_memory = fill(kvx.Cache(layers, KV_HEADS, DIM), tokens)
    assert result == decode(in_memory, layers)
    os.sync()
    times = race(
        {"disk": lambda: decode(spilled, layers), "memory": lambda: decode(in_memory, layers)},
        rounds,
    )
    row = [
        f"{cache.stats().spilled_bytes / 1e9:.2f} GB",
        f"{max(samples) / 1e6:.0f} MB",
        f"{fill_seconds:.1f} s",
        f"{1000 * times['disk']:.0f} ms",
        f"{times['disk'] / times['memory']:.2f}x",
    ]
    header = "spilled", "peak anonymous memory", "filling", "a decode step", "against memory"
    print_table('A cache with memory_limit="256MiB"', header, [row])


def snapshots(folder: str, rounds: int) -> None:
    cache = kvx.Cache(16, KV_HEADS, DIM)
    seq = fill(cache, 16384)
    path = f"{folder}/snapshot"
    plain = f"{folder}/plain"
    seq.save(path)
    data = np.fromfile(path, np.uint8)
    assert decode(cache.load(path), 16) == decode(seq, 16)

    def write() -> None:
        with open(f"{plain}.new", "wb", buffering=0) as file:
            for start in range(0, len(data), 8 << 20):
                file.write(data[start : start + (8 << 20)])
            os.fsync(file.fileno())
        os.replace(f"{plain}.new", plain)

    def read_again() -> None:
        with open(plain, "rb", buffering=0) as file:
            file.readinto(data)

    def load() -> None:
        kvx.Cache(16, KV_HEADS, DIM).load(path)

    def cold(name: str, call: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> None:
            with open(name, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            call()

        return run

    def read() -> None:
        np.fromfile(plain, np.uint8)

    pairs = {
        "save, against write and fsync": (lambda: seq.save(path), write),
        "load, against read into new memory": (load, read),
        "load, against read into used memory": (load, read_again),
        "load, against read, both from the disk": (cold(path, load), cold(plain, read)),
    }
    rows = []
    for name, (with_kvx, with_files) in pairs.items():
        times = race({"kvx": with_kvx, "plain": with_files}, rounds)
        rates = [f"{len(data) / seconds / 1e9:.2f}" for seconds in times.values()]
        rows.append([name, *rates, f"{times['plain'] / times['kvx']:.0%}"])
    header = "", "kvx GB/s", "plain GB/s", "share"
    print_table(f"A snapshot of {len(data) / 1e9:.2f} GB", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary one)")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(describe_cpu())
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        spilling(folder, options.rounds)
        snapshots(folder, options.rounds)


if __name__ == "__main__":
    main()
