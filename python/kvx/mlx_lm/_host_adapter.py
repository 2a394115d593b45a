"""How shared code reads mlx-lm's models and prompt caches."""

from __future__ import annotations

from typing import Any

import mlx.nn as nn

from .._adapter.adapter import Adapter
from .._adapter.layout import check_states_can_be_kept
from .._adapter.model_cache import Options
from .._adapter.origin import Origin
from .._adapter.shift import Keys
from .._arguments import Path
from .._sequence import Sequence
from . import _shift, _states, _stock
from ._batch import MlxBatch, MlxModelCache
from ._host import HOST
from ._layers import Layer
from ._reader import READER
from ._trace import TracedLayout, trace_layout


def _entries(cache: Any) -> list[Any]:
    return _stock.flatten(cache) if isinstance(cache, list | tuple) else []


class _MlxAdapter(Adapter[TracedLayout, MlxModelCache, list[Any]]):
    host = HOST
    reader = READER

    def is_model(self, model: Any) -> bool:
        return isinstance(model, nn.Module)

    def layout(self, operation: str, model: Any) -> TracedLayout:
        return trace_layout(operation, model)

    def make_cache(self, layout: TracedLayout, options: Options) -> MlxModelCache:
        return MlxModelCache(layout, options)

    def cache_for_request(
        self, model: Any, layout: TracedLayout, options: Options
    ) -> MlxModelCache:
        # mlx-lm joins prompt caches into batches, and a kvx batch needs sequences of one cache.
        return self.shared_caches.for_batching(model, layout, options)

    def wrap(
        self, model: Any, model_cache: MlxModelCache, sequence: Sequence, origin: Origin | None
    ) -> list[Any]:
        batch = MlxBatch(model_cache, [sequence], [origin or Origin()])
        specs = model_cache.layout.layers
        layers = {spec.model_index: Layer(batch, index) for index, spec in enumerate(specs)}
        return _stock.replace(_stock.stock_caches(model), layers)

    def save(self, model: Any, cache: Any, path: Path, tokens: Any, metadata: Any) -> None:
        # If make_prompt_cache has left this model to mlx-lm, its layout raises and says why.
        if self.is_model(model) and not any(isinstance(x, Layer) for x in _entries(cache)):
            self.layout("save", model)
        super().save(model, cache, path, tokens, metadata)

    def probe_keys(self, operation: str, model: Any, layout: TracedLayout) -> list[Keys]:
        return _shift.probe_keys(operation, model, layout)

    def unwrap(self, operation: str, cache: Any) -> MlxBatch:
        cache = _entries(cache)
        if not any(isinstance(x, Layer) for x in cache):
            raise TypeError(f"{operation}: cache must be a prompt cache from kvx.mlx_lm.")
        layers = [x for x in cache if isinstance(x, Layer)]
        other_states = {_states.kind_of(x) for x in cache if not isinstance(x, Layer)}
        check_states_can_be_kept(HOST, operation, other_states)
        batch: MlxBatch = layers[0]._batch
        if any(layer._batch is not batch for layer in layers):
            raise ValueError(f"{operation}: cache joins two models' caches. Pass one model's part.")
        batch.flush()
        batch.check_no_lost_steps(operation)
        return batch

    def dump_states(self, cache: list[Any], row: int) -> bytes:
        return _states.dump_states(cache, row)

    def restore_states(self, model: Any, cache: list[Any], states: bytes) -> None:
        _states.restore_states(cache, states)


ADAPTER = _MlxAdapter()
