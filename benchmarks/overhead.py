"""What a call costs from Python: append and attend of one token, against a tiny torch SDPA call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import kvx
import numpy as np
import torch
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table
from kvx._bench.timing import race

CALLS = 4000
LENGTH = 16


def sdpa_calls(q: np.ndarray, k: np.ndarray) -> Callable[[], None]:
    keys = torch.from_numpy(k.swapaxes(0, 1).copy())[None]
    rows = torch.from_numpy(q).reshape(1, k.shape[1], -1, k.shape[2])

    def run() -> None:
        for _ in range(CALLS):
            torch.nn.functional.scaled_dot_product_attention(rows, keys, keys)

    return run


def kvx_calls(q: Any, k: Any, format: str) -> Callable[[], None]:
    """Lengths go round from 13 to 20, and the truncations that this takes are counted in."""
    seq = kvx.Cache(1, *k.shape[1:], format=format).sequence()
    seq.append(0, k, k)
    token = k[:1]

    def run() -> None:
        for _ in range(CALLS // 8):
            seq.truncate(LENGTH - 4)
            for _ in range(8):
                seq.append(0, token, token)
                out = seq.attend(0, q)
        assert out.shape == q.shape and float(abs(out).max()) < 5

    return run


def main() -> None:
    torch.set_num_threads(kvx.get_num_threads())
    print(describe_cpu())
    rng = np.random.default_rng(0)
    rows = []
    for query_heads, kv_heads, dim in (2, 1, 32), (9, 3, 64), (32, 8, 128):
        q = rng.standard_normal((1, query_heads, dim), np.float32)
        k = rng.standard_normal((LENGTH, kv_heads, dim), np.float32)
        contenders = {"SDPA": sdpa_calls(q, k)}
        for format in "float16", "int8":
            contenders[f"numpy {format}"] = kvx_calls(q, k, format)
            contenders[f"torch {format}"] = kvx_calls(*map(torch.from_numpy, (q, k)), format)
        times = {name: 1e6 * seconds / CALLS for name, seconds in race(contenders, 9).items()}
        cells = [f"{time:.1f} ({time / times['SDPA']:.2f}x)" for time in times.values()]
        rows.append([f"{query_heads}/{kv_heads} x {dim}", *cells])
    print_table(f"Microseconds a token at {LENGTH} tokens", ["heads", *contenders], rows)


if __name__ == "__main__":
    main()
