"""The sequences behind the layers of one mlx-lm prompt cache."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._adapter.batch import ModelBatch
from .._adapter.calls import ModelCall
from .._adapter.model_cache import ModelCache, Options
from .._adapter.origin import Origin
from .._sequence import Sequence
from ._calls import read_call
from ._host import HOST
from ._pending import Graph, PendingSteps
from ._trace import TracedLayout

_FLOAT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}  # Every other dtype has one byte.


class MlxModelCache(ModelCache):
    """A `ModelCache` for MLX.

    Attributes:
        block_bytes: The size of a block in each layer, for mlx-lm's `nbytes`.
        graph: How its steps get into MLX's graph.
    """

    layout: TracedLayout

    def __init__(self, layout: TracedLayout, options: Options) -> None:
        super().__init__(HOST, layout, options)
        self.block_bytes = [self._block_bytes(layer) for layer in range(self.cache.layers)]
        self.graph = Graph(self.cache.device)

    def _block_bytes(self, layer: int) -> int:
        buffers = self.cache.buffers(layer)
        slot_bytes = 0
        for plane in (buffers.keys, buffers.values, buffers.key_scales, buffers.value_scales):
            if plane is not None:
                slot_bytes += math.prod(plane.shape[1:]) * _FLOAT_BYTES.get(plane.dtype, 1)
        return slot_bytes * self.cache.block_size


@dataclass(eq=False)
class _OpenEdit:
    """An edit that mlx-lm has made to some layers, and has yet to make to the others."""

    key: Hashable
    result: MlxBatch
    waiting_layers: set[int]


class MlxBatch(ModelBatch):
    """A batch that stores no padding, so its rows may differ in length.

    mlx-lm edits a cache layer by layer, but kvx edits all layers at once. So an edit leaves this
    batch as it is: the first layer to ask gets a new batch made of forks, and the other layers
    get that same batch when they ask for the same edit.

    Attributes:
        is_ragged: Whether mlx-lm treats it as one of its batches, with an offset for each row.
        deferred_append: Stores the tokens that are waiting for their queries. See `MlxView`.
        pending: The steps that MLX has yet to run. Whatever uses the sequences calls `flush` first.
        read_mask: The latest mask that had to be evaluated, the diagonal, and what it showed there.
    """

    model_cache: MlxModelCache

    def __init__(
        self,
        model_cache: MlxModelCache,
        sequences: list[Sequence],
        origins: list[Origin] | None = None,
        is_ragged: bool = False,
    ) -> None:
        super().__init__(model_cache, sequences, origins)
        self.is_ragged = is_ragged
        self.deferred_append: Callable[[], None] | None = None
        self.pending = PendingSteps(model_cache.graph)
        self.read_mask: tuple[weakref.ref[Any], int, bool] | None = None
        self._open_edits: list[_OpenEdit] = []

    def defer_append(self, append: Callable[[], None]) -> None:
        """Keep an append until attention takes it over, or until anything needs its tokens."""
        self.deferred_append = append
        # The results of earlier edits lack the new tokens.
        self._open_edits.clear()

    def _run_deferred_append(self) -> None:
        append = self.deferred_append
        if append is not None:
            self.deferred_append = None
            append()

    def flush(self) -> None:
        """Bring the sequences up to date, as far as their steps succeed."""
        self._run_deferred_append()
        self.pending.finish()

    def check_no_lost_steps(self, operation: str) -> None:
        """Raise ValueError if the sequences lack tokens that the model was fed."""
        self.pending.notice_failure()
        if not self.pending.failure:
            return
        is_lost = self.model_cache.has_lost_tokens()
        advice = "Make a new prompt cache." if is_lost else HOST.interrupted_advice
        raise ValueError(
            f"{operation}: a forward pass failed when MLX evaluated it, so the cache lacks its "
            f"tokens. {advice} The failure was: {self.pending.failure}"
        )

    def lengths(self, layer: int) -> list[int]:
        self._run_deferred_append()
        return self.pending.lengths(layer) or ModelBatch.lengths(self, layer)

    def fork_rows(self, rows: Iterable[int]) -> list[Sequence]:
        self.flush()
        return super().fork_rows(rows)

    def fed_tokens(self) -> int:
        """How many tokens all layers were fed for the longest row. It finishes what is pending."""
        self.flush()
        last_layer = self.model_cache.cache.layers - 1
        return max(self.pending.lengths(last_layer) or map(len, self.sequences), default=0)

    def prepare_append(self, layer: int, rows: int, k: Any, v: Any) -> None:
        self.check_no_lost_steps(HOST.append_name)
        super().prepare_append(layer, rows, k, v)

    def layer_bytes(self, layer: int) -> int:
        """The size of the rows' blocks in one layer. A shared block counts for each of its rows."""
        self._run_deferred_append()
        self.pending.finish_own()
        blocks = 0
        for sequence in self.sequences:
            table = np.asarray(sequence.block_table(layer))
            blocks += int(np.count_nonzero(table >= 0))
        return blocks * self.model_cache.block_bytes[layer]

    def _can_change_row_count(self) -> bool:
        return not self.is_ragged and super()._can_change_row_count()

    def _start(self, layer: int, k: Any, v: Any) -> None:
        self.flush()
        self.replace_sequences([self.model_cache.cache.sequence() for _ in range(len(k))])

    def _read_call(self, rows: int, start: int, new: int) -> ModelCall | None:
        return read_call(self, rows, start, new)

    # Each edit returns the batch that `layer` has from then on.

    def copied(self, layer: int) -> MlxBatch:
        """A batch with the same tokens."""

        def copy() -> MlxBatch:
            result = self._fork()
            result.pending.copy_failure(self.pending)
            return result

        return self._edit_once(layer, "copy", copy)

    def trimmed(self, layer: int, count: int) -> MlxBatch:
        """A batch without an unfinished step, and without the last `count` tokens of each row."""

        def trim() -> MlxBatch:
            result = self._fork()
            # The count includes the tokens of passes that failed, which were never stored.
            lost = self.fed_tokens() - max(map(len, self.sequences), default=0)
            result.drop_last_tokens(max(count - lost, 0))
            return result

        return self._edit_once(layer, ("trim", count), trim)

    def joined(self, layer: int, parts: tuple[MlxBatch, ...]) -> MlxBatch:
        """A ragged batch with the rows of all the parts, of which this batch is the first."""

        def join() -> MlxBatch:
            forks = [fork for part in parts for fork in part._fork_sequences()]
            for part in parts:
                part.check_no_lost_steps("merge")
            origins = [origin for part in parts for origin in part._all_origins()]
            return MlxBatch(self.model_cache, forks, origins, is_ragged=True)

        return self._edit_once(layer, ("join", parts), join)

    def selected(self, layer: int, rows: tuple[int, ...], is_ragged: bool) -> MlxBatch:
        """A batch with only those rows."""

        def select() -> MlxBatch:
            self.flush()
            self.check_no_lost_steps("filter")
            return MlxBatch(
                self.model_cache, self.fork_rows(rows), self.origins_of(rows), is_ragged
            )

        return self._edit_once(layer, ("select", rows, is_ragged), select)

    def _fork_sequences(self) -> list[Sequence]:
        self.flush()
        return [sequence._fork_in_mid_step() for sequence in self.sequences]

    def _fork(self) -> MlxBatch:
        fork = MlxBatch(self.model_cache, self._fork_sequences(), self.origins, self.is_ragged)
        fork.is_pooled = self.is_pooled
        return fork

    def _all_origins(self) -> list[Origin]:
        return self.origins_of(range(len(self.sequences)))

    def _edit_once(self, layer: int, key: Hashable, make: Callable[[], MlxBatch]) -> MlxBatch:
        """The result of the edit that `key` names. Only the first layer to ask calls `make`."""
        for edit in self._open_edits:
            if edit.key == key and layer in edit.waiting_layers:
                break
        else:
            all_layers = set(range(self.model_cache.cache.layers))
            edit = _OpenEdit(key, make(), all_layers)
            self._open_edits.append(edit)
        edit.waiting_layers.remove(layer)
        if not edit.waiting_layers:
            self._open_edits.remove(edit)
        return edit.result
