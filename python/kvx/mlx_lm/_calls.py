"""Reads the running call of an mlx-lm model: its ids, and what else its keys depend on."""

from __future__ import annotations

import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .._adapter.calls import Doubt, ModelCall, arguments_of, running_methods
from ._reader import READER


def _holds(cache: Any, batch: object) -> bool:
    """Whether a prompt cache, or one of the lists in it, has a layer of the batch."""
    layers = cache if isinstance(cache, list | tuple) else getattr(cache, "caches", None)
    if layers is None:
        return getattr(cache, "_batch", None) is batch
    return any(_holds(layer, batch) for layer in layers)


def _call_arguments(batch: object) -> dict[str, Any] | None:
    """The arguments of the outermost module that was given a list with the batch's layers."""
    for frame in reversed(list(running_methods(("__call__",)))):
        arguments = arguments_of(frame)
        cache = arguments.pop("cache", None)
        is_model_call = isinstance(arguments["self"], nn.Module) and isinstance(cache, list | tuple)
        if is_model_call and _holds(cache, batch):
            return arguments
    return None


def _are_ids(array: Any, rows: int, new: int) -> bool:
    return array.shape == (rows, new) and bool(mx.issubdtype(array.dtype, mx.integer))


def read_call(batch: object, rows: int, start: int, new: int) -> ModelCall | None:
    """The forward pass that is storing `new` tokens at `start`, or None if no model is running."""
    arguments = _call_arguments(batch)
    if arguments is None:
        return None
    model = arguments.pop("self")
    arrays = [(name, value) for name, value in arguments.items() if isinstance(value, mx.array)]
    ids = None
    if arrays and _are_ids(arrays[0][1], rows, new):
        # The caller may write its next ids into the same array.
        ids = copy.copy(arrays.pop(0)[1])
    doubt = None
    if arrays:
        doubt = Doubt(start, f"they depend on the model's {arrays[-1][0]}")
    if any("embed" in name for name, _ in arrays):
        ids = None
    return ModelCall(READER, model, ids, marks=None, other_inputs=doubt)
