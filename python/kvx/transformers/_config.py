"""Reads what a model stores from its transformers config."""

from __future__ import annotations

from typing import Any, NamedTuple

from transformers import cache_utils

from .._adapter.layout import LayerSpec, ModelLayout, refuse_model_without_attention
from ._host import HOST

HYBRID_KINDS = ("hybrid", "hybrid_sliding")  # attention beside a recurrent state
_KINDS_WITH_ATTENTION = ("full_attention", "sliding_attention", "chunked_attention", *HYBRID_KINDS)


def _layer_spec(config: Any, model_index: int, window: int | None) -> LayerSpec:
    if getattr(config, "kv_lora_rank", None):
        # Latent attention stores its latents as the keys, and their rotated part as the values.
        return LayerSpec(model_index, 1, config.kv_lora_rank, config.qk_rope_head_dim, window)
    query_heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or query_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // query_heads
    value_dim = getattr(config, "v_head_dim", None) or head_dim
    return LayerSpec(model_index, kv_heads, head_dim, value_dim, window)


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
        config = model_config.get_text_config(decoder=True)
        kinds, arguments = cache_utils.get_layer_types_and_kwargs(config)
        return cls(config, kinds, arguments)

    def for_cross_attention(self) -> DecoderLayers:
        """As many layers, each of which sees all of an encoder's tokens."""
        count = len(self.kinds)
        return DecoderLayers(self.config, ["full_attention"] * count, [{}] * count)

    def layout(self, dtype: str, device: str) -> ModelLayout:
        """What a model with these layers stores, if it computes in that dtype on that device."""
        # A layer that attends to images holds other tokens than the rest, so kvx leaves it out.
        image_layers = getattr(self.config, "cross_attention_layers", None) or ()
        layers = []
        other_states = set()
        for index, kind in enumerate(self.kinds):
            if kind not in _KINDS_WITH_ATTENTION or index in image_layers:
                other_states.add(cache_utils.DYNAMIC_LAYER_TYPE_MAPPING[kind].__name__)
                continue
            if kind in HYBRID_KINDS:
                other_states.add("HybridLayer")
            window = self.arguments[index].get("sliding_window")
            layers.append(_layer_spec(self.config.per_layer_config[index], index, window))
        if not layers:
            name = self.config.model_type
            refuse_model_without_attention(HOST, HOST.constructor_name, name, self.kinds)
        return ModelLayout(
            layers=tuple(layers), dtype=dtype, device=device, other_states=frozenset(other_states)
        )
