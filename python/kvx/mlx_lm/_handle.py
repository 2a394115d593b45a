"""Stand-ins for a layer's keys and values, which turn MLX's attention into a kvx call.

mlx-lm has no hook for attention, so kvx wraps the function. All other calls pass through untouched.
"""

from __future__ import annotations

import functools
from typing import Any, Protocol

import mlx.core as mx


class Source(Protocol):
    def dense(self) -> tuple[Any, Any]: ...

    def attend(self, q: Any, scale: float, mask: Any, sinks: Any) -> Any:
        """None where only dense arrays give MLX's result."""


class Handle:
    """[batch, heads, tokens, dim], with no data."""

    __slots__ = ("dtype", "shape", "side", "source")
    ndim = 4

    def __init__(self, source: Source, side: int, shape: tuple[int, ...], dtype: Any) -> None:
        self.source = source
        self.side = side
        self.shape = shape
        self.dtype = dtype

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"kvx's keys and values have no {name}: only mx.fast.scaled_dot_product_attention "
            "takes them."
        )


def _dense(x: Any) -> Any:
    return x.source.dense()[x.side] if type(x) is Handle else x


def _fused(
    q: Any, k: Any, v: Any, *, scale: float, mask: Any = None, sinks: Any = None, **others: Any
) -> Any:
    pair = type(k) is type(v) is Handle and k.source is v.source and (k.side, v.side) == (0, 1)
    if not pair or any(x is not None for x in others.values()):
        return None
    return k.source.attend(q, scale, mask, sinks)


def install() -> None:
    original = mx.fast.scaled_dot_product_attention

    @functools.wraps(original)
    def attention(*arguments: Any, **options: Any) -> Any:
        if Handle not in map(type, (*arguments, *options.values())):
            return original(*arguments, **options)
        out = _fused(*arguments, **options)
        if out is not None:
            return out
        return original(*map(_dense, arguments), **{name: _dense(x) for name, x in options.items()})

    mx.fast.scaled_dot_product_attention = attention
