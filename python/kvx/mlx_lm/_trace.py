"""Learns what a model stores, and how it uses that, from a forward pass that is never evaluated."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as mlx_cache

from .._adapter.layout import LayerSpec, ModelLayout
from .._adapter.view import KEYS, VALUES
from .._core import devices
from .._frameworks import dtype_name
from . import _stock
from ._host import HOST
from ._padding import PaddingCheck
from ._placeholder import Placeholder
from ._reader import READER
from ._rewritten import noting_rewrites

# A model raises one of these if it needs more of a cache, or of its keys, than kvx offers.
_UNSUPPORTED_USE = (AttributeError, TypeError, ValueError)


class UnsupportedModelError(ValueError):
    """kvx can hold nothing of a model's cache. `reason` is a clause that can follow "because"."""

    def __init__(self, operation: str, reason: str) -> None:
        super().__init__(f"{operation}: {reason}. {HOST.no_layers_advice}")
        self.reason = reason


@dataclass(frozen=True, kw_only=True)
class TracedLayout(ModelLayout):
    """The layout of an mlx-lm model."""

    is_fused: bool
    """Whether the keys and values go to MLX's attention and nowhere else."""
    is_latent: bool
    """Whether a single token attends to the keys as its values too. Others get dense copies."""
    has_window_masks: bool
    """Whether the model asks for masks with a sliding window, whatever its caches hold."""
    padding: PaddingCheck = field(compare=False)
    """Refuses padding that would change the model's answers."""
    # A change of MLX's default device must not part a model's caches, as kvx takes arrays from any.
    device: str = field(compare=False)


class _Use(Enum):
    """What a model is given for its keys and values, from the most wanted on."""

    FUSED = auto()
    LATENT = auto()
    DENSE = auto()


class _Probe:
    """Wraps one of mlx-lm's caches, to offer no more than a kvx layer and to note what it gets."""

    def __init__(self, wrapped: Any, model_index: int, use: _Use, updates: list[_Probe]) -> None:
        """The probe adds itself to `updates` each time that the model stores tokens in it."""
        self._wrapped = wrapped
        self._model_index = model_index
        self._updates = updates
        self._use = use
        self._new = 0
        self._weighs_keys = False
        self._arrays: Any = None
        self._has_window_masks = False

    @property
    def offset(self) -> int:
        return int(self._wrapped.offset)

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> Any:
        self._has_window_masks |= window_size is not None
        return self._wrapped.make_mask(N, return_array=return_array, window_size=window_size)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"it reads cache.{name}")

    def update_and_fetch(self, keys: Any, values: Any) -> Any:
        self._updates.append(self)
        self._new = keys.shape[2]
        self._arrays = self._wrapped.update_and_fetch(keys, values)
        return self.keys_and_values()

    def keys_and_values(self) -> Any:
        if self._use is _Use.DENSE or (self._use is _Use.LATENT and self._new > 1):
            return self._arrays
        keys, values = self._arrays
        if self._use is _Use.LATENT:
            return Placeholder(self, KEYS, keys.shape, keys.dtype), values
        return (
            Placeholder(self, KEYS, keys.shape, keys.dtype),
            Placeholder(self, VALUES, values.shape, values.dtype),
        )

    def dense(self) -> Any:
        return self._arrays

    def attend(self, q: Any, scale: float, mask: Any, sinks: Any) -> None:
        return None

    def attend_to_latents(self, q: Any, scale: float, mask: Any) -> None:
        self._weighs_keys = True

    def _layer_spec(self) -> LayerSpec:
        """What the model has stored. It raises ValueError if kvx cannot hold that."""
        keys, values = self._arrays
        _, kv_heads, _, head_dim = keys.shape
        _, value_heads, _, value_dim = values.shape
        if kv_heads != value_heads or head_dim == 0 or value_dim == 0:
            raise ValueError(f"it stores keys of {keys.shape} with values of {values.shape}")
        window = getattr(self._wrapped, "max_size", None)
        return LayerSpec(self._model_index, kv_heads, head_dim, value_dim, window)


def _is_replaceable(cache: Any) -> bool:
    """Whether one of mlx-lm's caches does nothing that a kvx layer does not."""
    if type(cache) is mlx_cache.RotatingKVCache:
        return bool(cache.keep == 0)
    return type(cache) is mlx_cache.KVCache


def _default_device() -> str:
    if "metal" in devices() and mx.default_device() == mx.gpu:
        return "metal"
    return "cpu"


def _trace(model: Any, use: _Use) -> TracedLayout:
    stock_caches = _stock.stock_caches(model)
    parts = _stock.flatten(stock_caches)
    updates: list[_Probe] = []
    probes = {
        index: _Probe(part, index, use, updates)
        for index, part in enumerate(parts)
        if _is_replaceable(part)
    }
    caches = _stock.replace(stock_caches, probes)
    # Some models take another path for a single token.
    step_sizes = 2, 1
    for tokens in step_sizes:
        model(mx.zeros((1, tokens), mx.int32), cache=caches)

    # kvx numbers its layers in the order of their updates, so that it can tell an unfinished step.
    used = list(dict.fromkeys(updates))
    if updates != used * len(step_sizes) or any(x.offset != sum(step_sizes) for x in used):
        raise ValueError("it does not store each token once in each layer")
    if use is _Use.LATENT and not all(probe._weighs_keys for probe in used):
        raise ValueError("its attention is not latent")
    layers = tuple(probe._layer_spec() for probe in used)
    held = {spec.model_index for spec in layers}
    return TracedLayout(
        layers=layers,
        dtype=tuple(dtype_name(probe.dense()[KEYS].dtype) for probe in used),
        device=_default_device(),
        other_states=frozenset(type(x).__name__ for i, x in enumerate(parts) if i not in held),
        context_length=READER.settings(model).get("max_position_embeddings"),
        is_fused=use is _Use.FUSED,
        is_latent=use is _Use.LATENT,
        has_window_masks=any(probe._has_window_masks for probe in used),
        padding=PaddingCheck(model),
    )


def _trace_fused_or_dense(operation: str, model: Any) -> TracedLayout:
    # A model that fails with placeholders may still work with arrays.
    for use in _Use.FUSED, _Use.LATENT:
        with suppress(*_UNSUPPORTED_USE):
            return _trace(model, use)
    try:
        return _trace(model, _Use.DENSE)
    except _UNSUPPORTED_USE as error:
        module = type(model).__module__
        reason = f"{module} uses its cache in a way that kvx does not offer ({error})"
        raise UnsupportedModelError(operation, reason) from error


def trace_layout(operation: str, model: Any) -> TracedLayout:
    """What a model stores. It raises `UnsupportedModelError` if kvx can hold none of that."""
    with noting_rewrites(model):
        layout = _trace_fused_or_dense(operation, model)
    if not layout.layers:
        kinds = ", ".join(sorted(layout.other_states))
        reason = f"this model has only {kinds} layers, which kvx does not hold"
        raise UnsupportedModelError(operation, reason)
    return layout
