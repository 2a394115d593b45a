"""The settings of a config that count in a model's id: all that are not known not to matter.

Snapshots and prefixes are filed under these ids, so any change to the result makes them miss.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Set
from typing import Any

from .former_id import COUNTED_SETTINGS
from .rope import Settings, is_rope_setting, rope_settings_collide

_HARMLESS = re.compile(
    r"""
    # Where the model came from, and how it is run.
      _name_or_path | _commit_hash | _from_model_config | architectures | is_llama_config
    | transformers_version | transformers\.js_config | unsloth_\w+ | peft_version | revision
    | base_model_name_or_path | auto_mapping | inference_mode | task_type
    | dtype | torch_dtype | use_cache | cache_implementation | return_dict | pretraining_tp
    | _?attn_implementation\w* | _?output_(attentions|hidden_states|router_logits|past)
    | chunk_size_feed_forward
    # Training.
    | initializer_range | init_std | gradient_checkpointing | \w*(dropout|pdrop|layerdrop)\w*
    # What comes after the last layer.
    | tie_word_embeddings | id2label | label2id | _?num_labels | problem_type
    | task_specific_params | summary_\w+
    # The few modules that compute with one of these ids are counted themselves.
    | (bos|eos|pad)_token_id
    # The weights' shapes, or `layer_types`, show these.
    | vocab_size | hidden_size | intermediate_size | attention_bias | mlp_bias | max_window_layers
    | target_modules | exclude_modules | init_lora_weights
    """,
    re.VERBOSE,
)
# These models use their context length only for RoPE's scaling, which counts it where it matters.
_TYPES_THAT_IGNORE_THE_CONTEXT_LENGTH = ("llama", "mistral", "qwen2", "qwen3")
# The two hosts have different defaults for these, so they count even where they are the default.
_GEOMETRY = (
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "sliding_window",
    "layer_types",
)


def _is_config(value: Any) -> bool:
    is_settings_class = dataclasses.is_dataclass(value) or hasattr(value, "to_dict")
    return is_settings_class and not isinstance(value, type)


def _plain(value: Any) -> Any:
    """The value as JSON's types, the same in every process and for both hosts."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int | float):
        return float(value) if abs(value) < 2**53 else repr(value)
    if isinstance(value, Mapping):
        entries = ((str(name), entry) for name, entry in value.items())
        return {name: _plain(entry) for name, entry in entries if not _HARMLESS.fullmatch(name)}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    if isinstance(value, Set):
        return sorted((_plain(entry) for entry in value), key=repr)
    if _is_config(value):
        return changed_settings(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return str(value)


def _values(config: Any) -> dict[str, Any]:
    """A config's settings. A config within it stays an object, whose class has the defaults."""
    attributes = vars(config)
    values = config.to_dict() if hasattr(config, "to_dict") else attributes
    return {
        name: attributes[name] if _is_config(attributes.get(name)) else value
        for name, value in values.items()
    }


def changed_settings(config: Any) -> dict[str, Any]:
    """The settings that may matter and are not their class's defaults.

    Without the defaults, a model keeps its id when a release of its host adds a setting.
    """
    changed = {}
    for name, value in _values(config).items():
        if _HARMLESS.fullmatch(name):
            continue
        # A dataclass has no attribute for a default that is a list or a dict, and most are empty.
        has_default = hasattr(type(config), name)
        defaults = [_plain(getattr(type(config), name))] if has_default else [[], {}]
        if _plain(value) not in defaults:
            changed[name] = _plain(value)
    return changed


def _geometry(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `_GEOMETRY`, without those that only spell out what the others imply."""
    geometry = {name: _plain(values.get(name)) for name in _GEOMETRY}
    heads = geometry["num_attention_heads"]
    if geometry["num_key_value_heads"] == heads:
        del geometry["num_key_value_heads"]
    hidden_size = values.get("hidden_size")
    if isinstance(hidden_size, int) and isinstance(heads, float) and heads > 0:
        implied_head_dim = hidden_size // heads
        if geometry["head_dim"] == implied_head_dim:
            del geometry["head_dim"]
    if all(kind == "full_attention" for kind in geometry["layer_types"] or ()):
        del geometry["layer_types"]
    return {name: value for name, value in geometry.items() if value is not None}


def further_settings(config: Any, text_settings: Settings) -> dict[str, Any]:
    """The settings that count in the second part of an id.

    Args:
        config: The model's whole config, with those of an image encoder and the like.
        text_settings: The settings of its text decoder, some of which the first part counts.
    """
    values = _values(config)
    rope_is_counted = not rope_settings_collide(text_settings)

    def is_in_first_part(name: str) -> bool:
        if name not in text_settings or _plain(text_settings[name]) != _plain(values[name]):
            return False
        return bool(COUNTED_SETTINGS.fullmatch(name)) or (rope_is_counted and is_rope_setting(name))

    further = {
        name: value
        for name, value in changed_settings(config).items()
        if name not in _GEOMETRY and not is_in_first_part(name)
    }
    if values.get("model_type") in _TYPES_THAT_IGNORE_THE_CONTEXT_LENGTH:
        further.pop("max_position_embeddings", None)
    return further | _geometry(values)
