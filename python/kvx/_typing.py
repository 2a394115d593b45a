"""The types that the public functions show to a type checker.

`attend` has one overload for each kind of result. The options that do not change the result's type
are listed here, once, and the overloads take them as `**options`. `Sequence.attend` describes them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, TypedDict, TypeVar

if TYPE_CHECKING:
    from ._queue import Queue
    from ._sparse import Sparse

Tensor = Any
"""A tensor of any framework that has `__dlpack__`."""

Indices = Any
"""A list of integers, or an int32 or int64 tensor."""


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


TensorT = TypeVar("TensorT")
"""The type of an input whose framework the result takes."""

OutT = TypeVar("OutT", bound=SupportsDLPack)
"""The type of `out`. The bound keeps None from matching it."""


class ScoreOptions(TypedDict, total=False):
    """The options of every kind of attention."""

    causal: bool
    scale: float | None
    mask: Tensor
    positions: Indices
    softcap: float | None
    sink_logits: Tensor


class CacheOptions(ScoreOptions, total=False):
    """The options of attention on a cache."""

    k: Tensor
    v: Tensor
    sparse: Sparse | bool | None
    importance: bool
    queue: Queue | None


class SequenceOptions(CacheOptions, total=False):
    blocks: Indices


class BatchOptions(CacheOptions, total=False):
    counts: Indices


class PoolOptions(ScoreOptions, total=False):
    key_scale: Tensor
    value_scale: Tensor
    window: int | None
    sink_tokens: int
