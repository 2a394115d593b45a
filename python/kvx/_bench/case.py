"""The attention problem that all contenders solve, and the check of their answers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

from .. import Array
from .formats import bits_per_value

Floats = npt.NDArray[Any]


class MeasurementError(Exception):
    """A contender failed or gave a wrong answer, so its time would mean nothing."""


@dataclass(frozen=True)
class Case:
    """Causal attention in one layer. The arrays are float32 [tokens, heads, dim], on the host."""

    q: Floats
    k: Floats
    v: Floats
    device: str = "cpu"
    """Where the contenders compute."""

    @classmethod
    def random(
        cls,
        queries: int,
        tokens: int,
        query_heads: int,
        kv_heads: int,
        dim: int,
        device: str = "cpu",
    ) -> Case:
        random = np.random.default_rng(0)
        q = random.standard_normal((queries, query_heads, dim), np.float32)
        k, v = random.standard_normal((2, tokens, kv_heads, dim), np.float32)
        return cls(q, k, v, device)

    @property
    def is_decode(self) -> bool:
        return len(self.q) == 1

    @property
    def multiply_adds(self) -> int:
        """Those of both products, if every query sees every token."""
        return 2 * self.q.size * len(self.k)

    def stored_bytes(self, bits: float) -> float:
        return (self.k.size + self.v.size) * bits / 8

    def head_major(self) -> list[Floats]:
        """Copies of q, k and v as [1, heads, tokens, dim], which most peers take."""
        return [x.swapaxes(0, 1)[None].copy() for x in (self.q, self.k, self.v)]

    @cached_property
    def last_row(self) -> Floats:
        """The last query's output in float64, [query heads, dim]."""
        _, query_heads, dim = self.q.shape
        kv_heads = self.k.shape[1]
        # As rows of their KV heads, the query heads need no repeated keys.
        rows = self.q[-1].astype(np.float64).reshape(kv_heads, -1, dim)
        scores = rows @ self.k.transpose(1, 2, 0) / np.sqrt(dim)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        return np.reshape(weights @ self.v.swapaxes(0, 1), (query_heads, dim))

    def check(self, name: str, result: Any, allowed: float) -> float:
        """The relative error of the last query in a result, which must be below `allowed`.

        The result is [..., query heads, dim], in any framework and on any device.
        """
        if isinstance(result, Array):
            result = np.asarray(result)
        while result.ndim > 2:
            result = result[-1]
        difference = np.array(result.tolist()) - self.last_row
        error = float(np.linalg.norm(difference) / np.linalg.norm(self.last_row))
        if not error < allowed:  # NaN fails too
            raise MeasurementError(f"{name} is off by {error:.2g} of its result. Run kvx check.")
        return error

    def check_kvx(self, format: str, result: Any) -> float:
        """`check` for a result of kvx in this format."""
        return self.check(f"kvx {format}", result, allowed_error(bits_per_value(format)))


def allowed_error(bits: float) -> float:
    """The relative error that storing a value in so many bits may cause, with room to spare."""
    if bits >= 32:
        return 1e-3
    if bits > 8:
        return 0.03
    if bits == 8:  # a format with no scales, such as fp8, spends bits on its exponent
        return 0.1
    # Each bit below four doubles the error.
    return 0.3 * 2 ** max(4 - bits, 0)
