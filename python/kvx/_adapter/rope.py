"""A model's RoPE settings, read alike from the configs of both hosts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

Settings = Mapping[str, Any]  # the config of a model's text decoder

# Some settings have two names. One is chosen, so that both hosts give the same result.
_CHOSEN_NAMES = {"type": "rope_type", "sliding_attention.rope_theta": "rope_local_base_freq"}
_LONGROPE_TYPES = ("longrope", "su")
_TYPES_THAT_USE_THE_CONTEXT_LENGTH = ("dynamic", "yarn", *_LONGROPE_TYPES)


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The (name, value) pairs in a nested setting that are not at their defaults."""
    if isinstance(value, Mapping):
        # transformers may have one set of settings for each kind of layer.
        prefix = f"{name}." if name.endswith("_attention") else ""
        for inner_name, inner_value in value.items():
            yield from _flatten(prefix + inner_name, inner_value)
        return
    if value is None or value is False or value == "default":
        return
    if isinstance(value, int | float):
        value = float(value)
    name = name.removeprefix("full_attention.")
    yield _CHOSEN_NAMES.get(name, name), value


def is_rope_setting(name: str) -> bool:
    """Whether `rope_settings` reads the setting of that name."""
    return "rope" in name or "rotary" in name


def _pairs(settings: Settings) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if is_rope_setting(name):
            yield from _flatten(name, value)


def rope_settings_collide(settings: Settings) -> bool:
    """Whether `rope_settings` loses a value, as two nested settings give it under one name."""
    kept = dict(_pairs(settings))
    return any(kept[name] != value for name, value in _pairs(settings))


def rope_settings(settings: Settings) -> dict[str, Any]:
    """The RoPE settings that are not at their defaults. They are a part of the model id."""
    rope = dict(_pairs(settings))
    if rope.get("partial_rotary_factor") == 1:
        del rope["partial_rotary_factor"]
    if rope.get("rope_type") in _TYPES_THAT_USE_THE_CONTEXT_LENGTH:
        name = "max_position_embeddings"
        rope.update(_flatten(name, settings.get(name)))
    return rope


def rescaling_length(settings: Settings) -> float:
    """The length past which RoPE rotates even the first keys differently, or infinity."""
    rope = rope_settings(settings)
    context_length: float = rope.get("max_position_embeddings", math.inf)
    if rope.get("rope_type") in _LONGROPE_TYPES:
        name = "original_max_position_embeddings"
        return rope.get(name) or settings.get(name) or context_length
    if rope.get("rope_type") == "dynamic":
        return context_length
    return math.inf


def keys_survive(settings: Settings, old_length: int, new_length: int) -> bool:
    """Whether keys that were made for a text of one length serve one of another."""
    limit = rescaling_length(settings)
    if max(old_length, new_length) <= limit:
        return True
    # LongRoPE has one scale for all long texts, and dynamic RoPE one for each length.
    is_longrope = rope_settings(settings).get("rope_type") in _LONGROPE_TYPES
    return is_longrope and min(old_length, new_length) > limit
