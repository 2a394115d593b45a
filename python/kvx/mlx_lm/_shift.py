"""What `shift=True` needs of an mlx-lm model: its keys at several positions."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import numpy as np

from .._adapter import shift
from .._adapter.layout import ModelLayout
from . import _stock
from ._reader import READER


class _EmptyAt:
    """A cache without tokens, whose next one has this position."""

    def __init__(self, offset: int) -> None:
        self.offset = offset

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> None:
        return None

    def update_and_fetch(self, keys: Any, values: Any) -> Any:
        self._arrays = keys, values
        self.offset += 1
        return self._arrays

    def keys_and_values(self) -> Any:
        return self._arrays


def probe_keys(operation: str, model: Any, layout: ModelLayout) -> list[shift.Keys]:
    """See `Adapter.probe_keys`. Each position is a pass, whose logits are never computed."""
    # MLX does not check indices, so a table of positions must not be read beyond its end.
    if not any("rope" in type(module).__name__.lower() for module in model.modules()):
        shift.refuse_learned_positions(operation)
    token = mx.array([[READER.settings(model).get("vocab_size", 2) // 2]])
    passes = []
    for position in shift.PROBED_POSITIONS:
        probes = {spec.model_index: _EmptyAt(position) for spec in layout.layers}
        model(token, cache=_stock.replace(_stock.stock_caches(model), probes))
        passes.append([probe.keys_and_values()[0][0, :, 0] for probe in probes.values()])
    layers = [mx.stack(list(keys)).astype(mx.float32) for keys in zip(*passes, strict=True)]
    mx.eval(layers)
    return [np.array(keys).astype(np.float64) for keys in layers]
