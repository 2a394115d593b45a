"""Stand-ins for a layer's keys and values, which turn MLX's attention into a kvx call.

mlx-lm has no hook for attention, so kvx wraps the function. All other calls pass through untouched.
"""

from __future__ import annotations

import functools
from typing import Any, Protocol

import mlx.core as mx

from .._adapter.view import KEYS, VALUES


class Source(Protocol):
    """What a pair of placeholders stands for."""

    def dense(self) -> tuple[Any, Any]:
        """The keys and the values as arrays, [rows, KV heads, tokens, dim]."""

    def attend(self, q: Any, scale: float, mask: Any, sinks: Any) -> Any:
        """The result of MLX's attention, or None where only dense arrays give it."""

    def attend_to_latents(self, q: Any, scale: float, mask: Any) -> Any:
        """The same with the keys as the values too. `mask` has the rest of the scores."""


class Placeholder:
    """The keys or the values of a source, [rows, KV heads, tokens, dim], with no data."""

    __slots__ = ("dtype", "shape", "side", "source")
    ndim = 4

    def __init__(self, source: Source, side: int, shape: tuple[int, ...], dtype: Any) -> None:
        self.source = source
        self.side = side  # KEYS or VALUES
        self.shape = shape
        self.dtype = dtype

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"kvx's keys and values have no {name}: only mx.fast.scaled_dot_product_attention "
            "takes them."
        )


def _to_array(argument: Any) -> Any:
    if type(argument) is Placeholder:
        return argument.source.dense()[argument.side]
    return argument


def _fused_attention(
    q: Any, k: Any, v: Any, *, scale: float, mask: Any = None, sinks: Any = None, **others: Any
) -> Any:
    """Takes the arguments of MLX's attention. It returns None for a call that kvx cannot fuse."""
    if type(k) is not Placeholder or type(v) is not Placeholder:
        return None
    if any(option is not None for option in others.values()):
        return None
    if k.source is not v.source or k.side != KEYS:
        return None
    if v.side == VALUES:
        return k.source.attend(q, scale, mask, sinks)
    if sinks is not None or not isinstance(mask, mx.array):
        return None
    return k.source.attend_to_latents(q, scale, mask)


def wrap_mlx_attention() -> None:
    """Replace mx.fast.scaled_dot_product_attention by a function that also takes placeholders."""
    original = mx.fast.scaled_dot_product_attention

    @functools.wraps(original)
    def attention(*arguments: Any, **options: Any) -> Any:
        if Placeholder not in map(type, (*arguments, *options.values())):
            return original(*arguments, **options)
        out = _fused_attention(*arguments, **options)
        if out is not None:
            return out
        dense_arguments = [_to_array(argument) for argument in arguments]
        dense_options = {name: _to_array(option) for name, option in options.items()}
        return original(*dense_arguments, **dense_options)

    mx.fast.scaled_dot_product_attention = attention
