"""kvx.transformers.Cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import astuple
from typing import Any

import torch
from transformers import PreTrainedConfig, cache_utils

from .._cache import Stats
from ._layers import HybridLayer, Layer
from ._store import Geometry, Store

_ATTENTION_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
_FOLLOWED = ("format", "device")  # None means the model's
_HYBRID_TYPES = ("hybrid", "hybrid_sliding")


def _geometry(config: Any) -> Geometry:
    if getattr(config, "kv_lora_rank", None):
        return Geometry(1, config.kv_lora_rank, config.qk_rope_head_dim)
    heads = config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return Geometry(kv_heads, dim, getattr(config, "v_head_dim", None) or dim)


class Cache(cache_utils.Cache):
    """Pass it as `cache=` to a model's `generate` or `forward`.

    The options are those of `kvx.Cache`. The format and the device are by default the model's own.
    """

    def __new__(cls, config: Any = None, **options: Any) -> Cache:
        two_parts = cls is Cache and getattr(config, "is_encoder_decoder", False)
        return super().__new__(EncoderDecoderCache if two_parts else cls)

    def __init__(self, config: PreTrainedConfig, **options: Any) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"Cache: config is of type {type(config).__name__}. Pass model.config.")
        decoder = config.get_text_config(decoder=True)
        self._build(decoder, *cache_utils.get_layer_types_and_kwargs(decoder), options)

    def _build(
        self, config: Any, types: list[str], settings: list[dict[str, Any]], options: dict[str, Any]
    ) -> None:
        # A layer that attends to images holds other tokens than the rest.
        apart = getattr(config, "cross_attention_layers", None) or ()
        kinds = _ATTENTION_TYPES + _HYBRID_TYPES
        stored = [i for i, kind in enumerate(types) if kind in kinds and i not in apart]
        if not stored:
            raise ValueError(
                f"Cache: {config.model_type} has only {', '.join(sorted(set(types)))} layers, "
                "which kvx does not hold. Leave out cache=."
            )
        self._store = Store(
            [_geometry(config.per_layer_config[i]) for i in stored],
            [settings[i].get("sliding_window") for i in stored],
            {name: x for name, x in options.items() if x is not None or name not in _FOLLOWED},
        )
        layers: list[Any] = []
        for i, kind in enumerate(types):
            if i not in stored:
                layers.append(cache_utils.DYNAMIC_LAYER_TYPE_MAPPING[kind](**settings[i]))
            elif kind in _HYBRID_TYPES:
                states = settings[i]["number_of_states"]
                layers.append(HybridLayer(self._store, stored.index(i), states))
            else:
                layers.append(Layer(self._store, stored.index(i)))
        cache_utils.Cache.__init__(self, layers=layers)

    def _on_other_states(self, method: str, *arguments: Any) -> None:
        """Calls a layer method for every state that stays transformers'."""
        for layer in self.layers:
            if isinstance(layer, HybridLayer):
                getattr(cache_utils.LinearAttentionLayer, method)(layer, *arguments)
            elif not isinstance(layer, Layer):
                getattr(layer, method)(*arguments)

    @property
    def dense_fallbacks(self) -> int:
        """How often a layer was copied into dense tensors because kvx could not fuse its use."""
        return self._store.dense_fallbacks

    @property
    def batch_size(self) -> int:
        return len(self._store.rows.sequences) if self._store.started else -1

    def stats(self) -> Stats:
        """The memory of this cache and of its deep copies, which share blocks with it."""
        return self._store.cache.stats()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(
                f"crop: the count is {tokens_to_remove} but must be 0 or negative: "
                "crop(-3) removes the last 3 tokens."
            )
        if self._store.interrupted and any(type(layer) is not Layer for layer in self.layers):
            raise ValueError(
                "crop: a forward pass was interrupted, and this model's other layers cannot take "
                "back a part of one. Call cache.reset()."
            )
        self._on_other_states("crop", tokens_to_remove)
        self._store.crop(-int(tokens_to_remove))

    def reset(self) -> None:
        self._on_other_states("reset")
        self._store.reset()

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._store.started:
            rows = torch.arange(self.batch_size)[torch.as_tensor(indices, device="cpu")]
            self._store.select(rows.tolist())
            self._on_other_states("reorder_cache", rows)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(max(self.batch_size, 0)).repeat_interleave(repeats))

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for layer in self.layers:
            yield getattr(layer, "keys", None), getattr(layer, "values", None), None

    def __repr__(self) -> str:
        return f"<kvx.transformers.Cache: {self.get_seq_length()} tokens>"


class EncoderDecoderCache(cache_utils.EncoderDecoderCache, Cache):
    """What `Cache` gives for an encoder-decoder: one kvx cache for each kind of attention."""

    def __init__(self, config: PreTrainedConfig, **options: Any) -> None:
        decoder = config.get_text_config(decoder=True)
        types, settings = cache_utils.get_layer_types_and_kwargs(decoder)
        self._parts = own, cross = object.__new__(Cache), object.__new__(Cache)
        own._build(decoder, types, settings, options)
        # Cross-attention sees all of the encoder's tokens.
        unwindowed = {**options, "window": None, "sink_tokens": 0, "sparse": None}
        cross._build(decoder, ["full_attention"] * len(types), [{}] * len(types), unwindowed)
        super().__init__(own, cross)

    def check_dynamic_cache(self, method: str) -> None:
        """Both parts can do all that a DynamicCache can."""

    @property
    def dense_fallbacks(self) -> int:
        return sum(part.dense_fallbacks for part in self._parts)

    @property
    def batch_size(self) -> int:
        return self._parts[0].batch_size

    def stats(self) -> Stats:
        return Stats(*map(sum, zip(*(astuple(part.stats()) for part in self._parts), strict=True)))
