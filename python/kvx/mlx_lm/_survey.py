"""Learns what a model stores, and how it uses that, from a forward pass that is never evaluated."""

from __future__ import annotations

from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models import cache as mlx_cache

from .._frameworks import dtype_name
from ._handle import Handle


class Stored(NamedTuple):
    place: int  # in the model's list of caches
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: str
    window: int | None


class Survey(NamedTuple):
    layers: tuple[Stored, ...]
    fused: bool  # whether the keys and values go to MLX's attention and nowhere else


class _Probe:
    """One of mlx-lm's own caches, showing no more than kvx's does."""

    def __init__(self, own: Any, fused: bool) -> None:
        self._own = own
        self._fused = fused
        self.make_mask = own.make_mask
        self.arrays: Any = None

    @property
    def offset(self) -> int:
        return int(self._own.offset)

    def update_and_fetch(self, keys: Any, values: Any) -> Any:
        self.arrays = self._own.update_and_fetch(keys, values)
        return self.keys_and_values()

    def keys_and_values(self) -> Any:
        if not self._fused:
            return self.arrays
        return tuple(Handle(self, side, x.shape, x.dtype) for side, x in enumerate(self.arrays))

    def dense(self) -> Any:
        return self.arrays

    def attend(self, q: Any, scale: float, mask: Any, sinks: Any) -> None:
        return None


def _is_plain(own: Any) -> bool:
    rotating = type(own) is mlx_cache.RotatingKVCache and own.keep == 0
    return rotating or type(own) is mlx_cache.KVCache


def _try(model: Any, fused: bool) -> Survey:
    own = mlx_cache.make_prompt_cache(model)
    caches = [_Probe(layer, fused) if _is_plain(layer) else layer for layer in own]
    for count in 2, 1:  # some models take another path for a single token
        model(mx.zeros((1, count), mx.int32), cache=caches)
    layers = []
    for place, probe in enumerate(caches):
        if isinstance(probe, _Probe) and probe.arrays is not None:
            k, v = probe.arrays
            (_, heads, _, key_dim), (_, value_heads, _, value_dim) = k.shape, v.shape
            window = getattr(own[place], "max_size", None)
            if heads == value_heads and key_dim and value_dim:
                layers.append(Stored(place, heads, key_dim, value_dim, dtype_name(k.dtype), window))
    return Survey(tuple(layers), fused)


def survey(model: Any) -> Survey:
    try:
        return _try(model, fused=True)
    except (AttributeError, TypeError, ValueError):
        pass  # it does something else with the handles
    try:
        return _try(model, fused=False)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"make_prompt_cache: {type(model).__module__} uses its cache in a way that kvx does "
            f"not offer ({error}). Use mlx-lm's own cache."
        ) from error
