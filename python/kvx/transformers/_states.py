"""The recurrent states that transformers keeps beside kvx's layers, as tensors and as bytes."""

from __future__ import annotations

import re
from typing import Any

import safetensors.torch
import torch
from transformers.cache_utils import LinearAttentionLayer

States = dict[str, torch.Tensor]  # each with the rows along its first axis

OFFSET = "position_offset"
_NAME = re.compile(r"(\d+)\.(conv|recurrent)\.(\d+)")


def read_states(cache: Any, row: int) -> States:
    """Views of one row's states."""
    states = {}
    for index, layer in enumerate(cache.layers):
        if not isinstance(layer, LinearAttentionLayer):
            continue
        for part in range(layer.number_of_states):
            if (conv := layer.conv_states[part]) is not None:
                # While drafts are recorded it is longer, or after very few tokens shorter.
                missing = (layer.conv_kernel_size[part] or 0) - conv.shape[-1]
                padded = torch.nn.functional.pad(conv[row : row + 1], (missing, 0))
                states[f"{index}.conv.{part}"] = padded
            if (recurrent := layer.recurrent_states[part]) is not None:
                states[f"{index}.recurrent.{part}"] = recurrent[row : row + 1]
    return states


def join_states(rows: list[States]) -> States:
    """The states of a batch. A row that has no tokens yet gets zeros."""
    known = max(rows, key=len)
    return {
        name: torch.cat([row.get(name, torch.zeros_like(like)) for row in rows])
        for name, like in known.items()
    }


def write_states(cache: Any, states: States, length: int) -> None:
    """Give a new cache the states that come after so many tokens."""
    for name, state in states.items():
        index, kind, part = name.split(".")
        layer = cache.layers[int(index)]
        getattr(layer, f"update_{kind}_state")(state, int(part))
        layer.has_previous_state[int(part)] = True
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(length)


def dump_states(states: States) -> bytes:
    return safetensors.torch.save(
        {name: x.detach().cpu().contiguous() for name, x in states.items()}
    )


def parse_states(model: Any, data: bytes) -> States:
    """The inverse of `dump_states`, with each state where its layer computes."""
    states = {}
    for name, state in safetensors.torch.load(data).items():
        found = _NAME.fullmatch(name)
        if name == OFFSET:
            states[name] = state
            continue
        if found is None:
            raise ValueError("its states are not transformers'. Load it with mlx-lm.")
        states[name] = state.to(_device_of_layer(model, int(found[1])))
    return states


def _device_of_layer(model: Any, index: int) -> Any:
    if len(getattr(model, "hf_device_map", None) or ()) > 1:
        for module in model.modules():
            if getattr(module, "layer_idx", None) == index:
                hook = getattr(module, "_hf_hook", None)
                device = getattr(hook, "execution_device", None)
                return next(module.parameters()).device if device is None else device
    return model.device
