"""Snapshots and prefixes for transformers' models."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from .. import _reuse
from .._arguments import Path, Salt
from .._cache import Cache as CoreCache
from .._frameworks import dtype_name
from ._cache import Cache, EncoderDecoderCache
from ._layers import Layer
from ._store import Store

_shared: _reuse.PerModel[CoreCache] = _reuse.PerModel()


def _settings(operation: str, model: Any) -> dict[str, Any]:
    if not isinstance(getattr(model, "config", None), PreTrainedConfig):
        raise TypeError(f"{operation}: model is of type {type(model).__name__}. Pass the model.")
    settings: dict[str, Any] = model.config.get_text_config(decoder=True).to_dict()
    return settings


def _weights(model: Any, rescales: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """As mlx-lm would hold them. A model that `rescales` its RoPE does so in place."""
    transposed = {f"{name}.weight" for name, x in model.named_modules() if type(x) is Conv1D}
    for name, weight in model.state_dict().items():
        if isinstance(weight, torch.Tensor) and weight.is_meta:
            raise ValueError(f"model_id: {name} is offloaded, and cannot be read. Pass model_id=.")
        if isinstance(weight, torch.Tensor):
            yield name, (weight.T.contiguous() if name in transposed else weight).cpu()
    # Frequencies that were rounded, or changed in place, show in no config.
    buffers = dict(model.named_buffers())
    for name, original in buffers.items():
        if name.endswith("original_inv_freq"):
            own = buffers.get(name.replace("original_inv_freq", "inv_freq"), original)
            own = original if rescales else own
            if own.dtype != torch.float32 or not torch.equal(own, original):
                yield name, own.cpu()


def model_id(model: Any) -> str:
    """A name for the model's weights, active adapters and RoPE settings. It reads every weight."""
    settings = _settings("model_id", model)
    adapters = [
        [name, x.active_adapters, x.disable_adapters, x.merged_adapters, getattr(x, "scaling", 1)]
        for name, x in model.named_modules()
        if hasattr(x, "adapter_layer_names") and hasattr(x, "merged_adapters")  # PEFT's layers
    ]
    weights = _weights(model, _reuse.steady_length(settings) < math.inf)
    return _reuse.derive_model_id(settings, weights, adapters)


def _store_of(operation: str, cache: Any) -> Store:
    if not isinstance(cache, Cache):
        raise TypeError(f"{operation}: cache is of type {type(cache).__name__}. Pass kvx's.")
    if isinstance(cache, EncoderDecoderCache):
        _reuse.refuse_other_states(operation, {"encoder"})
    others = {type(layer).__name__ for layer in cache.layers if type(layer) is not Layer}
    _reuse.refuse_other_states(operation, others)
    return cache._store


def _new_cache(operation: str, model: Any, options: dict[str, Any]) -> tuple[Cache, Store]:
    _settings(operation, model)
    cache = Cache(
        model.config, **options | {"model_id": options.get("model_id") or model_id(model)}
    )
    return cache, _store_of(operation, cache)


def match(model: Any, tokens: Any, *, salt: Salt = None, **options: Any) -> Cache:
    """A cache that already holds the longest published prefix of one prompt.

    Pass it, and the whole prompt, to `generate`. The options are those of `kvx.Cache`. Caches from
    here with the same model and options share their memory, for as long as the model lives.
    """
    cache, store = _new_cache("match", model, options)
    kind = dtype_name(model.dtype), str(model.device)
    version = store.options["model_id"], kind
    shared = _shared.find(
        model, _reuse.options_key(options), version, lambda: store.make_cache(*kind)
    )
    store.lineage = _reuse.Lineage.of(_settings("match", model), tokens, salt)
    store.adopt(shared, store.lineage.match(shared, tokens), model.dtype, model.device)
    return cache


def publish(cache: Cache, tokens: Any) -> None:
    """Offer a cache from `match` to later calls. `tokens` is the prompt, or `generate`'s output."""
    store = _store_of("publish", cache)
    _reuse.publish(store.lineage, list(store.rows.distinct), tokens)


def save(model: Any, cache: Cache, path: Path, tokens: Any = None) -> None:
    """Write a snapshot of a cache with one sequence. `tokens` may be `generate`'s output."""
    store = _store_of("save", cache)
    derived = None if store.options.get("model_id") else model_id(model)
    _reuse.save(list(store.rows.distinct), path, tokens, derived)


def load(model: Any, path: Path, **options: Any) -> Cache:
    """The cache that `save` wrote for this model, here or in `kvx.mlx_lm`, in its formats."""
    cache, store = _new_cache("load", model, _reuse.with_saved_formats(path, options))
    own = store.make_cache(dtype_name(model.dtype), str(model.device))
    store.adopt(own, own.load(path), model.dtype, model.device)
    return cache
