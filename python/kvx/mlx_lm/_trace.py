"""Learns what a model stores, and how it uses that, from a forward pass that is never evaluated."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as mlx_cache

from .._adapter.layout import LayerSpec, ModelLayout, refuse_model_without_attention
from .._adapter.view import KEYS, VALUES
from .._core import devices
from .._frameworks import dtype_name
from ._host import HOST
from ._placeholder import Placeholder

# A model raises one of these if it needs more of a cache, or of its keys, than kvx offers.
_UNSUPPORTED_USE = (AttributeError, TypeError, ValueError)


@dataclass(frozen=True, kw_only=True)
class TracedLayout(ModelLayout):
    """The layout of an mlx-lm model."""

    is_fused: bool
    """Whether the keys and values go to MLX's attention and nowhere else."""
    # A change of MLX's default device must not part a model's caches, as kvx takes arrays from any.
    device: str = field(compare=False)


class _Probe:
    """Wraps one of mlx-lm's caches, to offer no more than a kvx layer and to note what it gets."""

    def __init__(self, wrapped: Any, gives_placeholders: bool) -> None:
        self._wrapped = wrapped
        self._gives_placeholders = gives_placeholders
        self._arrays: Any = None
        self.make_mask = wrapped.make_mask

    @property
    def offset(self) -> int:
        return int(self._wrapped.offset)

    def update_and_fetch(self, keys: Any, values: Any) -> Any:
        self._arrays = self._wrapped.update_and_fetch(keys, values)
        return self.keys_and_values()

    def keys_and_values(self) -> Any:
        if not self._gives_placeholders:
            return self._arrays
        keys, values = self._arrays
        return (
            Placeholder(self, KEYS, keys.shape, keys.dtype),
            Placeholder(self, VALUES, values.shape, values.dtype),
        )

    def dense(self) -> Any:
        return self._arrays

    def attend(self, q: Any, scale: float, mask: Any, sinks: Any) -> None:
        return None

    def _layer_spec(self, model_index: int) -> LayerSpec | None:
        """What the model has stored, or None if that is nothing that kvx can hold."""
        if self._arrays is None:
            return None
        keys, values = self._arrays
        _, kv_heads, _, head_dim = keys.shape
        _, value_heads, _, value_dim = values.shape
        if kv_heads != value_heads or head_dim == 0 or value_dim == 0:
            return None
        window = getattr(self._wrapped, "max_size", None)
        return LayerSpec(model_index, kv_heads, head_dim, value_dim, window)


def _is_replaceable(cache: Any) -> bool:
    """Whether one of mlx-lm's caches does nothing that a kvx layer does not."""
    if type(cache) is mlx_cache.RotatingKVCache:
        return bool(cache.keep == 0)
    return type(cache) is mlx_cache.KVCache


def _default_device() -> str:
    if "metal" in devices() and mx.default_device() == mx.gpu:
        return "metal"
    return "cpu"


def _trace(model: Any, is_fused: bool) -> TracedLayout:
    stock_caches = mlx_cache.make_prompt_cache(model)
    caches = [_Probe(x, is_fused) if _is_replaceable(x) else x for x in stock_caches]
    # Some models take another path for a single token.
    for tokens in (2, 1):
        model(mx.zeros((1, tokens), mx.int32), cache=caches)

    layers = []
    dtypes = []
    other_states = set()
    for index, cache in enumerate(caches):
        spec = cache._layer_spec(index) if isinstance(cache, _Probe) else None
        if spec is None:
            other_states.add(type(stock_caches[index]).__name__)
        else:
            layers.append(spec)
            dtypes.append(dtype_name(cache.dense()[KEYS].dtype))
    return TracedLayout(
        layers=tuple(layers),
        dtype=tuple(dtypes),
        device=_default_device(),
        other_states=frozenset(other_states),
        is_fused=is_fused,
    )


def _trace_fused_or_dense(model: Any) -> TracedLayout:
    # A model that fails with placeholders may still work with arrays.
    with suppress(*_UNSUPPORTED_USE):
        return _trace(model, is_fused=True)
    try:
        return _trace(model, is_fused=False)
    except _UNSUPPORTED_USE as error:
        raise ValueError(
            f"make_prompt_cache: {type(model).__module__} uses its cache in a way that kvx does "
            f"not offer ({error}). Use mlx-lm's own cache."
        ) from error


def trace_layout(operation: str, model: Any) -> TracedLayout:
    """What a model stores. It raises ValueError if kvx can hold none of that."""
    layout = _trace_fused_or_dense(model)
    if not layout.layers:
        refuse_model_without_attention(HOST, operation, "this model", layout.other_states)
    return layout
