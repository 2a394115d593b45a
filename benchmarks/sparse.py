"""Sparse steps against kvx's own dense ones, in memory and from files."""

from __future__ import annotations

import argparse
import itertools
import os
import tempfile
from functools import partial
from typing import Any

import kvx
import numpy as np
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table
from kvx._bench.timing import race

HEADS = 32
KV_HEADS = 8
DIM = 128
CHUNK = 8192
RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> Any:
    return RANDOM.standard_normal(shape, np.float32)


def fill(cache: kvx.Cache, tokens: int) -> kvx.Sequence:
    """Every chunk has other signs, so no two blocks have the same anchors."""
    seq = cache.sequence()
    k, v = normal(2, CHUNK, KV_HEADS, DIM)
    for _, layer in itertools.product(range(tokens // CHUNK), range(cache.layers)):
        seq.append(layer, k * np.sign(normal(KV_HEADS, DIM)), v)
    return seq


def plant(seq: kvx.Sequence, layers: int, depths: int) -> list[tuple[Any, Any]]:
    """Write large keys at so many depths. Returns a query for each, and the value it must find."""
    needles = []
    for depth in np.linspace(100, len(seq) - 2000, depths).astype(int):
        key, value = normal(2, 1, KV_HEADS, DIM)
        for layer in range(layers):
            seq.write(layer, depth, 3 * key, value)
        needles.append(tuple(np.repeat(x, HEADS // KV_HEADS, 1) for x in (key, value)))
    return needles


def compare(cache: kvx.Cache, seq: kvx.Sequence, rules: dict[str, Any], rounds: int) -> list[Any]:
    needles = plant(seq, cache.layers, 20)
    queries = itertools.cycle(q for q, _ in needles)
    os.sync()

    def step(rule: Any, q: Any = None) -> list[Any]:
        q = next(queries) if q is None else q
        return [seq.attend(layer, q, sparse=rule) for layer in range(cache.layers)]

    times = race(
        {name: partial(step, rule) for name, rule in {"dense": False, **rules}.items()}, rounds
    )
    rows = [["dense", f"{1000 * times['dense']:.1f}", "", ""]]
    for name, rule in rules.items():
        found = sum(np.allclose(step(rule, q), value, atol=0.1) for q, value in needles)
        rows.append(
            [name, f"{1000 * times[name]:.1f}", f"{times['dense'] / times[name]:.1f}x", found]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="for the spilled cache (default: the temporary one)")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print(describe_cpu())
    header = "step", "ms", "against dense", "of 20 planted keys found"
    rules = {name: kvx.Sparse(retrieval=name) for name in ("kv_head", "layer", "q_head")}

    cache = kvx.Cache(4, KV_HEADS, DIM, sparse=kvx.Sparse())
    rows = compare(cache, fill(cache, 1 << 17), rules, options.rounds)
    print_table("128K tokens, 4 layers, float16, blocks of 16, a budget of 4,096", header, rows)

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        settings = {"block_size": 128, "memory_limit": "1GiB", "spill_dir": folder}
        cache = kvx.Cache(2, KV_HEADS, DIM, format="int8", sparse=kvx.Sparse(), **settings)
        seq = fill(cache, 1 << 20)
        rows = compare(cache, seq, rules, options.rounds)
        stats = cache.stats()
        title = (
            f"{len(seq):,} tokens, 2 layers, int8, blocks of 128: "
            f"{stats.spilled_bytes / 1e9:.2f} GB in files and "
            f"{stats.resident_bytes / 1e6:.0f} MB in memory"
        )
        print_table(title, header, rows)


if __name__ == "__main__":
    main()
