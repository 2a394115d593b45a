"""How shared code reads transformers' models and caches."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from .._adapter.adapter import Adapter
from .._adapter.batch import ModelBatch
from .._adapter.layout import ModelLayout, check_no_other_states
from .._adapter.model_cache import ModelCache, Options
from .._adapter.origin import Origin
from .._frameworks import dtype_name
from .._sequence import Sequence
from ._cache import Cache, EncoderDecoderCache
from ._config import DecoderLayers, refuse_model
from ._host import HOST
from ._models import why_no_cache
from ._reader import READER

_ENCODER_STATES = frozenset({"encoder"})


class _TransformersAdapter(Adapter[ModelLayout, ModelCache, Cache]):
    host = HOST
    reader = READER

    def is_model(self, model: Any) -> bool:
        return isinstance(getattr(model, "config", None), PreTrainedConfig)

    def layout(self, operation: str, model: Any) -> ModelLayout:
        layout = DecoderLayers.of(model.config).layout(dtype_name(model.dtype), str(model.device))
        if reason := why_no_cache(model.config):
            refuse_model(model.config, reason)
        if getattr(model.config, "is_encoder_decoder", False):
            return replace(layout, other_states=_ENCODER_STATES)
        return layout

    def make_cache(self, layout: ModelLayout, options: Options) -> ModelCache:
        return ModelCache(HOST, layout, options)

    def wrap(
        self, model: Any, model_cache: ModelCache, sequence: Sequence, origin: Origin | None
    ) -> Cache:
        cache = Cache._over(DecoderLayers.of(model.config), model_cache)
        cache._batch.origins = [origin or Origin()]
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
