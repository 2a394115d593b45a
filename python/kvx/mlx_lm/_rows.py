"""The kvx sequences behind the layers of one prompt cache."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import mlx.core as mx

from .._cache import Cache
from .._core import devices, exact_tokens
from .._reuse import Lineage, options_key
from .._sequence import Sequence
from ._survey import Survey

_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


class Pool:
    """The kvx cache of all prompt caches with one model and options, so that they batch."""

    _all: ClassVar[weakref.WeakValueDictionary[Hashable, Pool]] = weakref.WeakValueDictionary()

    @classmethod
    def find(cls, model: Any, survey: Survey, options: dict[str, Any]) -> Pool:
        key = id(model), survey, options_key(options)
        pool = cls._all.get(key)
        if pool is None:
            pool = cls._all[key] = cls(survey, options)
            pool.model = model  # keeps its id its own
        return pool

    def __init__(self, survey: Survey, options: dict[str, Any]) -> None:
        self.model: Any = None
        self.is_named = bool(options.get("model_id"))
        self.layers, self.fused = survey
        _, heads, key_dims, value_dims, dtypes, windows = zip(*self.layers, strict=True)
        # A window that the user adds. The model knows nothing of it.
        self.imposed_window = options.get("window") is not None
        if any(windows) and (self.imposed_window or options.get("sink_tokens")):
            raise ValueError(
                "make_prompt_cache: this model has sliding windows of its own, and kvx follows "
                "them. Leave out window and sink_tokens."
            )
        on_gpu = "metal" in devices() and mx.default_device() == mx.gpu
        followed = {
            "format": dtypes,
            "value_dim": value_dims,
            "window": windows,
            "device": "metal" if on_gpu else "cpu",
        }
        given = {name: x for name, x in options.items() if x is not None or name not in followed}
        settings: dict[str, Any] = followed | given
        self.cache = Cache(len(heads), heads, key_dims, **settings)
        self.has_exact_tokens = exact_tokens(self.cache._native)[1] > 0
        self.slot_bytes = [self._slot_bytes(layer) for layer in range(len(heads))]

    def _slot_bytes(self, layer: int) -> int:
        buffers = self.cache.buffers(layer)
        planes = buffers.keys, buffers.values, buffers.key_scales, buffers.value_scales
        return sum(math.prod(x.shape[1:]) * _BYTES.get(x.dtype, 1) for x in planes if x is not None)


class Rows:
    """One sequence for each row of the model's batch. They hold no padding.

    mlx-lm edits a cache layer by layer, and kvx all layers at once. So an edit changes nothing
    here: the first layer makes new rows from forks, and the others pick those up.
    """

    def __init__(
        self, pool: Pool, sequences: list[Sequence], ragged: bool, lineage: Lineage | None = None
    ) -> None:
        self.pool = pool
        self.lineage = lineage
        self.ragged = ragged  # whether it has an offset for each row, as mlx-lm's batches do
        self.set(sequences)
        # The one append that is waiting for its attention.
        self.unstored: Callable[[], None] | None = None
        self._edits: list[tuple[Hashable, Rows, set[int]]] = []

    def set(self, sequences: list[Sequence]) -> None:
        self.sequences = sequences
        self.batch = self.pool.cache.batch(sequences)

    def settle(self) -> None:
        store, self.unstored = self.unstored, None
        if store is not None:
            store()

    def lengths(self, layer: int) -> list[int]:
        self.settle()
        return [sequence.length(layer) for sequence in self.sequences]

    def note_append(self) -> None:
        self._edits.clear()

    def forks(self) -> list[Sequence]:
        self.settle()
        return [own._fork_in_mid_step() for own in self.sequences]

    def edited(
        self, layer: int, edit: Hashable, make: Callable[[], list[Sequence]], ragged: bool
    ) -> Rows:
        entry = next((x for x in self._edits if x[0] == edit and layer in x[2]), None)
        if entry is None:
            # In a batch, a row could get another's salt.
            rows = Rows(self.pool, make(), ragged, None if ragged else self.lineage)
            entry = edit, rows, set(range(len(self.pool.layers)))
            self._edits.append(entry)
        entry[2].remove(layer)
        if not entry[2]:
            self._edits.remove(entry)
        return entry[1]
