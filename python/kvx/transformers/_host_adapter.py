"""How shared code reads transformers' models and caches."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from .._adapter.adapter import Adapter
from .._adapter.batch import ModelBatch
from .._adapter.layout import ModelLayout, check_states_can_be_kept
from .._adapter.maker import Maker
from .._adapter.model_cache import ModelCache, Options
from .._adapter.origin import Origin
from .._adapter.prefixes import PrefixScope
from .._adapter.shift import Keys
from .._frameworks import dtype_name
from .._sequence import Sequence
from . import _offsets, _shift
from ._cache import Cache, EncoderDecoderCache
from ._config import DecoderLayers, refuse_model
from ._continuing import can_continue
from ._host import HOST
from ._models import why_no_cache
from ._reader import READER
from ._states import OFFSET, dump_states, parse_states, read_states, write_states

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
            check_states_can_be_kept(HOST, operation, _ENCODER_STATES)
        check_states_can_be_kept(HOST, operation, cache._batch.model_cache.layout.other_states)
        return cache._batch

    def dump_states(self, cache: Cache, row: int) -> bytes:
        states = read_states(cache, row)
        offset = cache._batch.position_offset
        if offset is not None and offset.any():
            states[OFFSET] = offset
        return dump_states(states) if states else b""

    def restore_states(self, model: Any, cache: Cache, states: bytes) -> None:
        tensors = parse_states(model, states) if states else {}
        cache._batch.position_offset = tensors.pop(OFFSET, None)
        write_states(cache, tensors, cache._batch.layer_lengths[0])

    def probe_keys(self, operation: str, model: Any, layout: ModelLayout) -> list[Keys]:
        return _shift.probe_keys(operation, model, layout)

    def match_in(
        self, model: Any, model_cache: ModelCache, scope: PrefixScope, maker: Maker
    ) -> Cache:
        cache = super().match_in(model, model_cache, scope, maker)
        held = scope.prompt[: cache._batch.layer_lengths[0]]
        cache._batch.position_offset = _offsets.recall(model_cache, model, held, scope.salt)
        return cache

    def publish(self, cache: Any, tokens: Any) -> None:
        super().publish(cache, tokens)
        batch = cache._batch
        origin = batch.origins[0]
        model = origin.maker.reference()
        if batch.position_offset is not None and model is not None:
            ids = origin.ids.first(batch.layer_lengths[0])
            _offsets.remember(
                batch.model_cache, model, ids, origin.scope.salt, batch.position_offset
            )

    def why_not_resumable(self, model: Any) -> str | None:
        if can_continue(model.config, held=1, length=sys.maxsize):
            return None
        return f"{model.config.model_type} cannot go on with a prompt from a filled cache"


ADAPTER = _TransformersAdapter()
