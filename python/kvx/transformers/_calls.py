"""Reads the running call of a transformers model: its ids, and what else its keys depend on."""

from __future__ import annotations

import inspect
from types import CodeType
from typing import Any

import torch
from transformers import PreTrainedModel

from .._adapter.calls import Doubt, ModelCall, arguments_of, running_methods
from .._adapter.fed_ids import UNKNOWN
from ._inputs import further_inputs, placeholder_columns, token_marks
from ._reader import READER


def _has_cache_of(batch: object, arguments: dict[str, Any]) -> bool:
    cache = arguments.get("cache", arguments.get("past_key_values"))
    cache = getattr(cache, "self_attention_cache", cache)
    return getattr(cache, "_batch", None) is batch


def forward_arguments(batch: object) -> dict[str, Any] | None:
    """The arguments of the outermost model whose `forward` was given the batch's cache."""
    frames = [x for x in running_methods(("forward",)) if "input_ids" in x.f_code.co_varnames]
    calls = [arguments_of(frame) for frame in frames]
    calls = [
        arguments
        for arguments in calls
        if isinstance(arguments.get("self"), PreTrainedModel) and _has_cache_of(batch, arguments)
    ]
    if not calls:
        return None
    # A vision model works out its decoder's positions, also from offsets that another call left.
    positions = calls[0].get("position_ids")
    if isinstance(positions, torch.Tensor) and positions.ndim == 3:
        return calls[-1] | {"position_ids": positions}
    return calls[-1]


def read_encoder_states(batch: object) -> torch.Tensor | None:
    """The encoder's output that the running decoder attends to."""
    for frame in running_methods(("forward",)):
        if "encoder_hidden_states" in frame.f_code.co_varnames:
            arguments = arguments_of(frame)
            states = arguments.get("encoder_hidden_states")
            if isinstance(states, torch.Tensor) and _has_cache_of(batch, arguments):
                return states
    return None


def code_of_plain_forward(model: Any) -> CodeType | None:
    """The code of the model's `forward`, unless its steps have adapters or an encoder to check."""
    if model.config.is_encoder_decoder or READER.switch_state(model) is not None:
        return None
    return getattr(inspect.unwrap(type(model).forward), "__code__", None)


def _first_doubt(arguments: dict[str, Any], ids: torch.Tensor | None, start: int) -> Doubt | None:
    names = further_inputs(arguments)
    if not names:
        return None
    # The text before an image does not depend on it.
    columns = [] if ids is None else placeholder_columns(arguments["self"].config, ids)
    return Doubt(start + min(columns, default=0), f"they depend on the model's {names[0]}")


def read_call(
    batch: object, rows: int, start: int, new: int, may_publish: bool
) -> ModelCall | None:
    """The forward pass that is storing `new` tokens at `start`, or None if no model is running."""
    arguments = forward_arguments(batch)
    if arguments is None:
        return None
    model = arguments["self"]
    has_encoder = model.config.is_encoder_decoder
    ids = arguments.get("decoder_input_ids" if has_encoder else "input_ids")
    has_ids = isinstance(ids, torch.Tensor) and ids.shape == (rows, new)
    # The caller may write its next ids into the same tensor.
    ids = ids.clone() if has_ids and ids is not None else None
    if has_encoder:
        return ModelCall(READER, model, ids, marks=None, other_inputs=None)
    marks = token_marks(model, arguments, rows, start, start + new)
    if marks is None and ids is None:
        marks = torch.full((rows, new), UNKNOWN)
    doubt = _first_doubt(arguments, ids, start) if may_publish else None
    return ModelCall(READER, model, ids, marks, doubt)
