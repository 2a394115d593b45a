"""Builds any causal model of transformers tiny, with random weights."""

import copy
import dataclasses
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support.tiny_settings import LAYERS, SETTINGS_OF_MODEL, SMALL_SETTINGS

MODEL_TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MAX_PARAMETERS = 5_000_000


def _layers_to_keep(per_layer_lists):
    """The first layer of each kind, and then the layers that follow the last of those."""
    kinds = list(zip(*per_layer_lists, strict=True))
    kept = [index for index, kind in enumerate(kinds) if kinds.index(kind) == index][:LAYERS]
    others = [index for index in range(len(kinds)) if index not in kept]
    return sorted([*kept, *others[: LAYERS - len(kept)]])


def _shortened_lists(default, names):
    """The settings that have an entry for each layer, with every kind of layer kept."""
    count = getattr(default, "num_hidden_layers", None)
    lists = {name: vars(default).get(name) for name in names}
    lists = {
        name: x for name, x in lists.items() if isinstance(x, list | tuple) and len(x) == count
    }
    kept = _layers_to_keep(lists.values())
    return {name: [entries[index] for index in kept] for name, entries in lists.items()}


def _small_settings(default):
    """The arguments that make a small config of the same class as `default`."""
    names = {field.name for field in dataclasses.fields(default)}
    settings = {name: value for name, value in SMALL_SETTINGS.items() if name in names}
    if "sliding_window" in settings and not vars(default).get("sliding_window"):
        del settings["sliding_window"]
    if vars(default).get("kv_lora_rank"):
        settings |= {"num_key_value_heads": settings["num_attention_heads"]}
        settings.pop("head_dim", None)
    settings |= _shortened_lists(default, names)
    for name in default.sub_configs:
        if part := getattr(default, name, None):
            settings[name] = _small_settings(part) | {"model_type": part.model_type}
    return settings | copy.deepcopy(SETTINGS_OF_MODEL.get(default.model_type, {}))


def tiny_config(model_type, **changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**_small_settings(config_class()) | changes)
    # MusicGen's causal model is its decoder alone.
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    decoder = getattr(config, "decoder", None)
    return decoder if type(decoder) is model_class.config_class else config


@torch.no_grad()
def _enlarge_weights(model):
    """A model's own initial weights are so small, or zero, that its cache hardly matters."""
    generator = torch.manual_seed(0)
    for weight in model.parameters():
        if not weight.is_floating_point():
            continue
        noise = torch.randn(weight.shape, generator=generator)
        if weight.squeeze().ndim > 1:
            weight.copy_(noise * 0.125)
        else:
            weight.add_(noise * 0.125)


def build(model_type, attn_implementation=None, **changes):
    """A tiny model. Its weights do not depend on `attn_implementation`."""
    config = tiny_config(model_type, **changes)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.text_config

    def from_config():
        torch.manual_seed(0)
        return model_class._from_config(
            copy.deepcopy(config), attn_implementation=attn_implementation, dtype=torch.float32
        )

    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        parameters = from_config().num_parameters()
    assert parameters <= MAX_PARAMETERS, f"{model_type} needs smaller settings: {parameters}"
    model = from_config().eval()
    _enlarge_weights(model)
    model.generation_config = transformers.GenerationConfig(
        pad_token_id=0, decoder_start_token_id=1, num_return_sequences=1
    )
    return model
