"""The way from `Sequence` and `Batch` into the C++ library's `append` and `attend`."""

from __future__ import annotations

from typing import Any, NamedTuple

from . import _core
from ._frameworks import attention_results, converter
from ._queue import native_queue
from ._sparse import Sparse, native_override
from ._stores.exchange import Exchange
from ._typing import Tensor


class Shared(NamedTuple):
    """What a cache's sequences need of it, beside what C++ holds."""

    exchange: Exchange | None
    sparse: Sparse | None

    def block_options(self, sparse: Any, blocks: Any, importance: Any) -> tuple[Any, ...]:
        return None if sparse is None else native_override(self.sparse, sparse), blocks, importance


def run_append(
    target: _core.Sequence | _core.Batch, layer: int, k: Tensor, v: Tensor, counts: Any, queue: Any
) -> None:
    target.append(layer, k, v, counts, queue if queue is None else native_queue("append", queue))


def run_attend(
    target: _core.Sequence | _core.Batch,
    layer: int,
    q: Tensor,
    options: tuple[Any, ...],
    counts: Any,
    queue: Any,
) -> Any:
    native = queue if queue is None else native_queue("attend", queue)
    results = target.attend(layer, q, options, counts, native)
    return attention_results(converter(q, pending=queue is not None), options[9], *results)
