"""What `shift=True` needs of a transformers model: its keys at several positions."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache

from .._adapter import shift
from .._adapter.layout import ModelLayout
from .._adapter.model_cache import Options
from .._rope import Rope


def check_config(operation: str, config: Any) -> None:
    """Refuse a model with a table of positions before it is run beyond that, which ruins a GPU."""
    text_config = config.get_text_config(decoder=True)
    if config.is_encoder_decoder or not getattr(text_config, "rope_parameters", None):
        shift.refuse_learned_positions(operation)
    shift.check_settings(operation, text_config.to_dict())


def with_stand_in_ropes(config: Any, layout: ModelLayout, options: Options) -> Options:
    """The options of a cache that has yet to see its model."""
    shift.check_request("Cache", layout, options)
    check_config("Cache", config)
    return options | {"shift": [None if spec.window else Rope([]) for spec in layout.layers]}


@contextlib.contextmanager
def _without_dropout(model: Any) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@torch.no_grad()
def probe_keys(operation: str, model: Any, layout: ModelLayout) -> list[shift.Keys]:
    """See `Adapter.probe_keys`. Each position is a row of one pass."""
    check_config(operation, model.config)
    embeddings = model.get_input_embeddings()
    token = len(embeddings.weight) // 2
    if token == getattr(embeddings, "padding_idx", None):
        token += 1  # The padding's embedding may be all zeros.
    positions = torch.tensor(shift.PROBED_POSITIONS, device=model.device)[:, None]
    cache = DynamicCache(config=model.config)
    takes_old_name = "past_key_values" in inspect.signature(model.forward).parameters
    with _without_dropout(model):
        model(
            input_ids=torch.full_like(positions, token),
            position_ids=positions,
            use_cache=True,
            **{"past_key_values" if takes_old_name else "cache": cache},
        )
    layers: list[Any] = [cache.layers[spec.model_index] for spec in layout.layers]
    return [layer.keys[:, :, 0].cpu().double().numpy() for layer in layers]
