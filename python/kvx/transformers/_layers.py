"""The cache layers that transformers sees."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from transformers import cache_utils

from ._handle import KEYS, VALUES, make_handles
from ._moment import Moment
from ._store import Store


class Layer(cache_utils.CacheLayerMixin):  # type: ignore[no-untyped-call]
    """One attention layer. Edits concern all layers at once, so they are the cache's to make."""

    is_croppable = True
    is_compileable = False
    supports_early_init = False

    def __init__(self, store: Store, index: int) -> None:
        self._store = store
        self._index = index
        self.sliding_window = store.windows[index]
        self.is_sliding = self.sliding_window is not None

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        return self._store.started

    def _held(self, side: int) -> torch.Tensor | None:
        store = self._store
        return make_handles(Moment(store, self._index, 0))[side] if store.started else None

    @property
    def keys(self) -> torch.Tensor | None:  # type: ignore[override]
        return self._held(KEYS)

    @property
    def values(self) -> torch.Tensor | None:  # type: ignore[override]
        return self._held(VALUES)

    @property
    def record_past(self) -> bool:
        return self._store.recording

    @record_past.setter
    def record_past(self, on: bool) -> None:
        if on != self._store.recording:
            self._store.record(on)

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        new = self._store.append(self._index, key_states, value_states)
        return make_handles(Moment(self._store, self._index, new, key_states, value_states))

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        past = Moment(self._store, self._index, 0)
        return past.stop - past.start + query_length, past.start

    def get_seq_length(self) -> int:
        return self._store.lengths[self._index]

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("A kvx cache changes all its layers at once: call this on the cache.")

    lazy_initialization = crop = reset = reorder_cache = _refuse
    batch_repeat_interleave = batch_select_indices = _refuse


class HybridLayer(Layer, cache_utils.LinearAttentionLayer):  # type: ignore[no-untyped-call]
    """Attention in kvx beside a recurrent state, which stays transformers'."""

    def __init__(self, store: Store, index: int, number_of_states: int) -> None:
        Layer.__init__(self, store, index)
        cache_utils.LinearAttentionLayer.__init__(self, number_of_states=number_of_states)

    lazy_initialization = cache_utils.LinearAttentionLayer.lazy_initialization  # type: ignore[assignment]
    activate_past_recording = cache_utils.LinearAttentionLayer.activate_past_recording  # type: ignore[assignment]
