"""What a transformers model is fed beside its ids: padding, positions, embeddings and images."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch

from .._adapter.fed_ids import UNKNOWN

# These arguments have no part in the keys, or count in the tokens' marks.
_ACCOUNTED_FOR = {
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "cache",
    "past_key_values",
    "cache_position",
    "labels",
    "shift_labels",
    "logits_to_keep",
    "num_items_in_batch",
}
# A mark is a sum in which each input has its own range of bits, and none can give UNKNOWN.
_MASKED = 2
_TOKEN_TYPE = 1 << 2
_POSITION = 1 << 10
_EMBEDDING = 1 << 16


@functools.cache
def _reads_token_types(model_class: Any) -> bool:
    return "token_type_ids" in inspect.signature(model_class.forward).parameters


def _type_marks(model: Any, name: str, types: torch.Tensor) -> torch.Tensor:
    # Text has the type 0 in Gemma and most vision models. GPT-2 adds an embedding even for 0.
    is_gemma = model.config.model_type.startswith("gemma")
    if name == "token_type_ids" and not is_gemma and _reads_token_types(model.__class__):
        types = types + 1
    return _TOKEN_TYPE * types


def _position_marks(positions: torch.Tensor, start: int, end: int) -> torch.Tensor:
    offsets = positions - torch.arange(start, end, device=positions.device)
    if offsets.ndim == 3:  # A vision model may have a position on each of three axes.
        offsets = offsets[-3:].abs().amax(0)
    return _POSITION * offsets


def _embedding_marks(embeddings: torch.Tensor) -> torch.Tensor:
    bits = embeddings.detach().float().contiguous().view(torch.int32)
    return _EMBEDDING * (2 * bits.sum(-1) + 1)


def token_marks(
    model: Any, arguments: dict[str, Any], rows: int, start: int, end: int
) -> torch.Tensor | None:
    """A number for each token from `start` to `end`, which stands for all its inputs but its id.

    It is 0 for a token that is fed as the model would assume from the ids alone. Nothing here
    waits for a GPU.

    Returns:
        [rows, tokens], or None if all are 0.
    """
    new = end - start
    parts = []
    for name, value in arguments.items():
        if value is None:
            continue
        if name == "attention_mask":
            if not isinstance(value, torch.Tensor) or value.ndim != 2 or value.shape[1] < new:
                return torch.full((rows, new), UNKNOWN)  # a mask of the caller's making
            parts.append(_MASKED * (value[:, -new:] == 0))
        elif name == "position_ids":
            positions = value[..., -new:]
            parts.append(_position_marks(positions, end - positions.shape[-1], end))
        elif name.endswith("token_type_ids"):
            parts.append(_type_marks(model, name, value[..., -new:]))
        elif name == "inputs_embeds" and arguments.get("input_ids") is None:
            parts.append(_embedding_marks(value))
    if not parts:
        return None
    # A model may add tokens of its own, so that its inputs do not line up with the cache's.
    if any(part.shape not in ((rows, new), (1, new), (new,)) for part in parts):
        return torch.full((rows, new), UNKNOWN)
    marks = parts[0]
    for part in parts[1:]:
        marks = marks + part.to(marks.device)
    return marks.expand(rows, new)


def further_inputs(arguments: dict[str, Any]) -> list[str]:
    """The names of the inputs such as images. Flags and numbers are taken to be options."""
    return [
        name
        for name, value in arguments.items()
        if name not in _ACCOUNTED_FOR
        and not name.endswith("token_type_ids")
        and isinstance(value, torch.Tensor | list | tuple | dict)
        and (isinstance(value, torch.Tensor) or len(value) > 0)
    ]


def placeholder_columns(config: Any, ids: torch.Tensor) -> list[int]:
    """The columns of [rows, tokens] in which any row has a token for an image, video or audio."""
    found = torch.zeros_like(ids, dtype=torch.bool)
    for kind in "image", "video", "audio":
        placeholder = getattr(config, f"{kind}_token_id", None)
        if isinstance(placeholder, int):
            found |= ids == placeholder
    return found.any(0).nonzero().flatten().tolist()
