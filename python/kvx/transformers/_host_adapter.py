"""How shared code reads transformers' models and caches."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from .._adapter.adapter import Adapter
from .._adapter.batch import ModelBatch
from .._adapter.layout import ModelLayout, check_no_other_states
from .._adapter.model_cache import ModelCache, Options
from .._adapter.prefixes import PrefixScope
from .._adapter.rope import Settings, rescaling_length
from .._frameworks import dtype_name
from .._sequence import Sequence
from ._cache import Cache, EncoderDecoderCache
from ._config import DecoderLayers
from ._host import HOST

_ENCODER_STATES = frozenset({"encoder"})


def _parameters(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    # GPT-2's Conv1D holds the transpose of what mlx-lm's Linear does.
    modules = model.named_modules()
    transposed = {f"{name}.weight" for name, module in modules if type(module) is Conv1D}
    for name, weight in model.state_dict().items():
        if not isinstance(weight, torch.Tensor):
            continue
        if weight.is_meta:
            raise ValueError(f"model_id: {name} is offloaded, and cannot be read. Pass model_id=.")
        if name in transposed:
            weight = weight.T.contiguous()
        yield name, weight.cpu()


def _altered_rope_frequencies(model: Any, settings: Settings) -> Iterator[tuple[str, torch.Tensor]]:
    """The frequencies that were rounded or changed in place. No config shows either."""
    # A model that rescales its RoPE overwrites inv_freq as it runs, which must not change its id.
    rescales = rescaling_length(settings) < math.inf
    buffers = dict(model.named_buffers())
    for name, original in buffers.items():
        if not name.endswith("original_inv_freq"):
            continue
        in_use = original
        if not rescales:
            in_use = buffers.get(name.replace("original_inv_freq", "inv_freq"), original)
        if in_use.dtype != torch.float32 or not torch.equal(in_use, original):
            yield name, in_use.cpu()


def _is_peft_layer(module: Any) -> bool:
    return hasattr(module, "adapter_layer_names") and hasattr(module, "merged_adapters")


class _TransformersAdapter(Adapter[ModelLayout, ModelCache, Cache]):
    host = HOST

    def is_model(self, model: Any) -> bool:
        return isinstance(getattr(model, "config", None), PreTrainedConfig)

    def settings(self, model: Any) -> Settings:
        settings: Settings = model.config.get_text_config(decoder=True).to_dict()
        return settings

    def weights(self, model: Any, settings: Settings) -> Iterator[tuple[str, torch.Tensor]]:
        yield from _parameters(model)
        yield from _altered_rope_frequencies(model, settings)

    def lora_states(self, model: Any) -> list[Any]:
        return [
            [
                name,
                module.active_adapters,
                module.disable_adapters,
                module.merged_adapters,
                getattr(module, "scaling", 1),
            ]
            for name, module in model.named_modules()
            if _is_peft_layer(module)
        ]

    def layout(self, operation: str, model: Any) -> ModelLayout:
        layout = DecoderLayers.of(model.config).layout(dtype_name(model.dtype), str(model.device))
        if getattr(model.config, "is_encoder_decoder", False):
            return replace(layout, other_states=_ENCODER_STATES)
        return layout

    def make_cache(self, layout: ModelLayout, options: Options) -> ModelCache:
        return ModelCache(HOST, layout, options)

    def wrap(
        self, model: Any, model_cache: ModelCache, sequence: Sequence, scope: PrefixScope | None
    ) -> Cache:
        cache = Cache._over(DecoderLayers.of(model.config), model_cache)
        cache._batch.prefix_scope = scope
        cache._batch.adopt(sequence, model.dtype, model.device)
        return cache

    def unwrap(self, operation: str, cache: Any) -> ModelBatch:
        if not isinstance(cache, Cache):
            raise TypeError(f"{operation}: cache is of type {type(cache).__name__}. Pass kvx's.")
        if isinstance(cache, EncoderDecoderCache):
            check_no_other_states(operation, _ENCODER_STATES)
        check_no_other_states(operation, cache._batch.model_cache.layout.other_states)
        return cache._batch


ADAPTER = _TransformersAdapter()
