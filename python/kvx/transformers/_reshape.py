"""Stores a layer's tokens, and corrects a cache whose config gave other shapes for them."""

from __future__ import annotations

from dataclasses import replace

import torch

from .._adapter.model_cache import ModelCache
from .._sequence import Sequence
from ._batch import TorchBatch
from ._host import HOST


def _copy(batch: TorchBatch, row: int, model_cache: ModelCache) -> Sequence:
    sequence, duplicate = batch.sequences[row], model_cache.cache.sequence()
    if model_cache.is_shifted:
        duplicate._native.place_next_tokens(batch.positions[row].tolist())
    like = torch.empty(0, dtype=batch.dtype, device=batch.device)
    for layer in range(model_cache.cache.layers):
        if length := sequence.length(layer):
            duplicate.append(layer, *sequence.read(layer, 0, length, like=like, exact=True))
    return duplicate


def _fit_layer(batch: TorchBatch, layer: int, k: torch.Tensor, v: torch.Tensor) -> bool:
    """Move the batch to a cache that takes these tensors, if they are the layer's first.

    Returns:
        Whether it has done so. If not, the layer's shapes were right or it holds tokens already.

    Raises:
        ValueError: The batch shares its cache with other requests.
    """
    layout = batch.model_cache.layout
    old = layout.layers[layer]
    new = old._replace(kv_heads=k.shape[1], head_dim=k.shape[3], value_dim=v.shape[3])
    if new == old or batch.layer_lengths[layer] or k.shape[:3] != v.shape[:3]:
        return False
    if batch.shares_cache:
        raise ValueError(
            f"update: layer {old.model_index} has {new.kv_heads} KV heads of size {new.head_dim}, "
            f"but match read {old.kv_heads} of size {old.head_dim} from the config. Use Cache, "
            "which follows the model, or give the layer's sizes in the config's per_layer_config."
        )
    layers = (*layout.layers[:layer], new, *layout.layers[layer + 1 :])
    model_cache = ModelCache(HOST, replace(layout, layers=layers), batch.model_cache.options)
    copies = {id(batch.sequences[x]): _copy(batch, x, model_cache) for x in batch.distinct_rows}
    batch.move_to(model_cache, [copies[id(sequence)] for sequence in batch.sequences])
    return True


def store_tokens(batch: TorchBatch, layer: int, k: torch.Tensor, v: torch.Tensor) -> None:
    """The part of a layer's `update` that changes the batch."""
    rows, _, new, _ = k.shape
    batch.prepare_append(layer, rows, k, v)
    try:
        batch.append(layer, k, v, new)
    except ValueError:
        if not _fit_layer(batch, layer, k, v):
            raise
        store_tokens(batch, layer, k, v)
