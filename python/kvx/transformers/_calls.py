"""Reads the running call of a transformers model: its ids, and what else its keys depend on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from .._adapter.calls import Doubt, ModelCall, arguments_of, running_methods
from ._reader import READER

# These arguments have no part in the keys, or are checked one by one.
_ACCOUNTED_FOR = {
    "input_ids",
    "inputs_embeds",
    "cache",
    "past_key_values",
    "cache_position",
    "labels",
    "shift_labels",
    "logits_to_keep",
    "num_items_in_batch",
}


def _has_cache_of(batch: object, arguments: dict[str, Any]) -> bool:
    cache = arguments.get("cache", arguments.get("past_key_values"))
    cache = getattr(cache, "self_attention_cache", cache)
    return getattr(cache, "_batch", None) is batch


def _forward_arguments(batch: object) -> dict[str, Any] | None:
    """The arguments of the outermost model whose `forward` was given the batch's cache."""
    frames = [x for x in running_methods(("forward",)) if "input_ids" in x.f_code.co_varnames]
    for frame in reversed(frames):
        arguments = arguments_of(frame)
        if isinstance(arguments["self"], PreTrainedModel) and _has_cache_of(batch, arguments):
            return arguments
    return None


def read_encoder_states(batch: object) -> torch.Tensor | None:
    """The encoder's output that the running decoder attends to."""
    for frame in running_methods(("forward",)):
        if "encoder_hidden_states" in frame.f_code.co_varnames:
            arguments = arguments_of(frame)
            states = arguments.get("encoder_hidden_states")
            if isinstance(states, torch.Tensor) and _has_cache_of(batch, arguments):
                return states
    return None


def _first_true(flags: torch.Tensor) -> int | None:
    """The first column in which any row has a True."""
    columns = flags.reshape(-1, flags.shape[-1]).any(0).nonzero()
    return int(columns[0]) if len(columns) else None


def _unusual_columns(name: str, value: torch.Tensor, end: int, model: Any) -> torch.Tensor:
    """True where an input, whose last column is token `end - 1`, is not what the model assumes."""
    if name == "attention_mask":
        return value == 0
    if name == "position_ids":
        return value != torch.arange(end - value.shape[-1], end, device=value.device)
    # Gemma's processor, and those of most vision models, give text the type 0.
    if name != "token_type_ids" or model.config.model_type.startswith("gemma"):
        return value != 0
    return torch.ones_like(value, dtype=torch.bool)


def _is_per_token(name: str) -> bool:
    return name in ("attention_mask", "position_ids") or name.endswith("token_type_ids")


def per_token_doubts(
    model: Any, arguments: dict[str, Any], start: int, end: int
) -> Iterator[Doubt]:
    """Where padding, positions or token types begin to matter, among the tokens up to `end`."""
    for name, value in arguments.items():
        if not _is_per_token(name) or value is None:
            continue
        reason = f"they depend on the model's {name}"
        if not isinstance(value, torch.Tensor) or value.ndim == 4:  # a mask of the user's making
            yield Doubt(start, reason)
        elif (column := _first_true(_unusual_columns(name, value, end, model))) is not None:
            yield Doubt(max(end - value.shape[-1] + column, 0), reason)


def further_inputs(arguments: dict[str, Any]) -> list[str]:
    """The names of the inputs such as images. Flags and numbers are taken to be options."""
    return [
        name
        for name, value in arguments.items()
        if name not in _ACCOUNTED_FOR
        and not _is_per_token(name)
        and isinstance(value, torch.Tensor | list | tuple | dict)
        and (isinstance(value, torch.Tensor) or len(value) > 0)
    ]


def _first_doubt(arguments: dict[str, Any], ids: Any, start: int, new: int) -> Doubt | None:
    if ids is None:
        return Doubt(start, "the model was fed embeddings, not ids")
    if names := further_inputs(arguments):
        return Doubt(start, f"they depend on the model's {names[0]}")
    return min(per_token_doubts(arguments["self"], arguments, start, start + new), default=None)


def read_call(
    batch: object, rows: int, start: int, new: int, checks_inputs: bool
) -> ModelCall | None:
    """The forward pass that is storing `new` tokens at `start`, or None if no model is running.

    Args:
        checks_inputs: Whether to look for other inputs than the ids, which waits for a GPU.
    """
    arguments = _forward_arguments(batch)
    if arguments is None:
        return None
    model = arguments["self"]
    ids = arguments.get("decoder_input_ids" if model.config.is_encoder_decoder else "input_ids")
    has_ids = isinstance(ids, torch.Tensor) and ids.shape == (rows, new)
    # The caller may write its next ids into the same tensor.
    ids = ids.clone() if has_ids and ids is not None else None
    doubt = _first_doubt(arguments, ids, start, new) if checks_inputs else None
    return ModelCall(READER, model, ids, doubt)
