"""Reads what a model stores from its transformers config."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple, NoReturn

from transformers import cache_utils

from .._adapter.layout import LayerSpec, ModelLayout, refuse_model_without_attention
from ._host import HOST

HYBRID_KINDS = ("hybrid", "hybrid_sliding")  # attention beside a recurrent state
_KINDS_WITH_ATTENTION = ("full_attention", "sliding_attention", "chunked_attention", *HYBRID_KINDS)
_KIND_WITHOUT_STATE = "dummy"  # a layer that has no attention, or reads another layer's keys


def refuse_model(config: Any, reason: str) -> NoReturn:
    """Raise ValueError. `reason` is the words after the model's name."""
    raise ValueError(
        f"{HOST.constructor_name}: {config.model_type} {reason}. {HOST.no_layers_advice}"
    )


def _layer_spec(config: Any, model_index: int, window: int | None) -> LayerSpec:
    def setting(name: str) -> Any:
        sliding_value = getattr(config, f"swa_{name}", None) if window else None
        return sliding_value or getattr(config, name, None)

    if getattr(config, "kv_lora_rank", None):
        # Latent attention stores its latents as the keys, and their rotated part as the values.
        return LayerSpec(model_index, 1, config.kv_lora_rank, config.qk_rope_head_dim, window)
    query_heads = setting("num_attention_heads")
    kv_heads = setting("num_key_value_heads") or query_heads
    if setting("multi_query") and not setting("new_decoder_architecture"):
        kv_heads = 1  # Before transformers 5.25, Falcon's config has no count of KV heads.
    if window and config.model_type == "mimo_v2_flash":
        kv_heads *= 2  # Only the model's code says so.
    head_dim = setting("head_dim") or config.hidden_size // query_heads
    value_dim = setting("v_head_dim") or head_dim
    return LayerSpec(model_index, kv_heads, head_dim, value_dim, window)


def _decoder_config(model_config: Any) -> Any:
    config = model_config.get_text_config(decoder=True)
    # When the decoder of a model such as BART runs alone, the usual names still give the encoder's
    # sizes. transformers reads the decoder's only from the config of an encoder-decoder.
    if not config.is_encoder_decoder and hasattr(config, "decoder_layers"):
        whole = copy.deepcopy(config)
        whole.is_encoder_decoder = True
        return whole.get_text_config(decoder=True)
    return config


class _Loop(NamedTuple):
    """Layers that a model runs several times in each forward pass."""

    layers: range
    passes: int
    shares_layers: bool = False
    """Whether all passes use the same cache layers, and not each its own."""

    @classmethod
    def of(cls, config: Any) -> _Loop:
        if hasattr(config, "n_recurrent_loops"):
            start = config.n_input_layers
            layers = range(start, start + config.n_recurrent_layers)
            shares_layers = config.recurrent_kv_cache_mode == "last_loop"
            return cls(layers, config.n_recurrent_loops, shares_layers)
        if hasattr(config, "loop_num_passes"):
            layers = range(config.loop_layer_index_start, config.loop_layer_index_end)
            return cls(layers, config.loop_num_passes)
        return cls(range(0), passes=1)

    def repeated_layers(self) -> list[int]:
        """The model's layer behind each cache layer that the later passes add at the end."""
        if self.shares_layers:
            return []
        return list(self.layers) * (self.passes - 1)


class DecoderLayers(NamedTuple):
    """The cache layers that transformers would make for a model's text decoder."""

    config: Any
    kinds: list[str]
    """Each layer's entry of `layer_types`."""
    arguments: list[dict[str, Any]]
    """The arguments of each layer's constructor."""

    @classmethod
    def of(cls, model_config: Any) -> DecoderLayers:
        """The layers for self-attention, and for recurrent states."""
        config = _decoder_config(model_config)
        if not hasattr(config, "num_hidden_layers"):
            refuse_model(config, "has no single stack of layers in its config")
        kinds, arguments = cache_utils.get_layer_types_and_kwargs(config)
        # The decoder of a model such as ByT5 has another depth, which transformers overlooks.
        depth = getattr(config, "num_decoder_layers", None)
        if depth and depth != len(kinds):
            kinds = kinds[:1] * depth
            arguments = arguments[:1] * depth
        # A looping model would add these layers itself, as copies that no edit of kvx's reaches.
        repeated = _Loop.of(config).repeated_layers()
        kinds = [*kinds, *(kinds[index] for index in repeated)]
        arguments = [*arguments, *(arguments[index] for index in repeated)]
        return cls(config, kinds, arguments)

    def for_cross_attention(self) -> DecoderLayers:
        """As many layers, each of which sees all of an encoder's tokens."""
        count = len(self.kinds)
        return DecoderLayers(self.config, ["full_attention"] * count, [{}] * count)

    def _running_order(self) -> list[tuple[int, int]]:
        """Each cache layer's index and its model layer's, in the order of a forward pass."""
        loop = _Loop.of(self.config)
        repeated = loop.repeated_layers()
        count = len(self.kinds) - len(repeated)
        order = [(index, index) for index in range(count)]
        end = loop.layers.stop
        return [*order[:end], *enumerate(repeated, start=count), *order[end:]]

    def _layers_left_to_host(self) -> set[int]:
        # A layer that attends to images holds other tokens than the rest.
        layers = set(getattr(self.config, "cross_attention_layers", None) or ())
        # A model that shares cache layers among its passes accepts only transformers' classes.
        loop = _Loop.of(self.config)
        if loop.shares_layers:
            layers.update(loop.layers)
        return layers

    def layout(self, dtype: str, device: str) -> ModelLayout:
        """What a model with these layers stores, if it computes in that dtype on that device."""
        left_to_host = self._layers_left_to_host()
        layer_configs = list(self.config.per_layer_config)
        layers = []
        other_states = set()
        for index, model_layer in self._running_order():
            kind = self.kinds[index]
            if kind == _KIND_WITHOUT_STATE:
                continue
            if kind not in _KINDS_WITH_ATTENTION or index in left_to_host:
                other_states.add(cache_utils.DYNAMIC_LAYER_TYPE_MAPPING[kind].__name__)
                continue
            if kind in HYBRID_KINDS:
                other_states.add("HybridLayer")
            config = layer_configs[min(model_layer, len(layer_configs) - 1)]
            # transformers takes every layer for an attention layer if the config names no kinds.
            if not hasattr(config, "num_attention_heads"):
                self._refuse(["recurrent"])
            window = self.arguments[index].get("sliding_window")
            layers.append(_layer_spec(config, index, window))
        if not layers:
            self._refuse(self.kinds)
        return ModelLayout(
            layers=tuple(layers),
            dtype=dtype,
            device=device,
            other_states=frozenset(other_states),
            context_length=getattr(self.config, "max_position_embeddings", None),
        )

    def _refuse(self, kinds: list[str]) -> None:
        refuse_model_without_attention(HOST, HOST.constructor_name, self.config.model_type, kinds)
