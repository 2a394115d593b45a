"""kvx.Batch: sequences that step together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, overload

from . import _core
from ._queue import Queue
from ._sequence import Sequence
from ._sparse import Sparse
from ._step import Shared, run_append, run_attend
from ._typing import BatchOptions, Indices, OutT, Tensor, TensorT

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _is_one_number(value: Any) -> bool:
    if hasattr(value, "shape"):
        return not value.shape
    return not hasattr(value, "__len__")


class Batch:
    """Sequences that step together, in one launch. It comes from `Cache.batch`.

    Tensors are [batch, tokens, heads, dim]. With `counts`, they are packed as [tokens, heads, dim]:
    the first counts[0] tokens belong to the first sequence, and so on. The sequences may have any
    lengths. A call changes all of them or none, and may raise the errors that `Sequence` lists.

    `len`, indexing and iteration give the sequences.

    Example:
        >>> cache = kvx.Cache(layers=1, kv_heads=2, head_dim=64)
        >>> batch = cache.batch([cache.sequence(), cache.sequence()])
        >>> k = v = np.ones((5, 2, 64), np.float32)
        >>> batch.append(0, k, v, counts=[2, 3])
        >>> [len(seq) for seq in batch]
        [2, 3]
        >>> batch.attend(0, np.ones((2, 1, 8, 64), np.float32)).shape
        (2, 1, 8, 64)
    """

    __slots__ = ("_native", "_sequences", "_shared")
    _native: _core.Batch
    _sequences: tuple[Sequence, ...]
    _shared: Shared

    def __init__(self) -> None:
        raise TypeError("A Batch comes from cache.batch(sequences).")

    @classmethod
    def _wrap(cls, native: _core.Batch, sequences: tuple[Sequence, ...], shared: Shared) -> Batch:
        batch = object.__new__(cls)
        batch._native = native
        batch._sequences = sequences
        batch._shared = shared
        return batch

    def append(
        self,
        layer: int,
        k: Tensor,
        v: Tensor,
        *,
        counts: Indices = None,
        queue: Queue | None = None,
    ) -> None:
        """Store new tokens in one layer of every sequence.

        Args:
            layer: The layer's index.
            k: The keys, [batch, tokens, kv_heads, head_dim], with RoPE applied.
            v: The values, [batch, tokens, kv_heads, value_dim].
            counts: [batch], each sequence's share of the tokens if `k` and `v` are packed.
            queue: Return at once, and store the tokens on this queue's thread.

        Raises:
            ValueError: A shape does not fit the layer, the batch or `counts`.
            IndexError: There is no such layer.
            CacheFullError: There is no room. The first layer of a step gets the room for all.
        """
        run_append(self._native, layer, k, v, counts, queue)

    @overload
    def attend(
        self,
        layer: int,
        q: TensorT,
        *,
        return_lse: Literal[False] = False,
        out: None = None,
        **options: Unpack[BatchOptions],
    ) -> TensorT: ...
    @overload
    def attend(
        self,
        layer: int,
        q: TensorT,
        *,
        return_lse: Literal[True],
        out: None = None,
        **options: Unpack[BatchOptions],
    ) -> tuple[TensorT, TensorT]: ...
    @overload
    def attend(
        self,
        layer: int,
        q: TensorT,
        *,
        return_lse: Literal[False] = False,
        out: OutT,
        **options: Unpack[BatchOptions],
    ) -> OutT: ...
    @overload
    def attend(
        self,
        layer: int,
        q: TensorT,
        *,
        return_lse: Literal[True],
        out: OutT,
        **options: Unpack[BatchOptions],
    ) -> tuple[OutT, TensorT]: ...
    @overload
    def attend(
        self,
        layer: int,
        q: TensorT,
        *,
        return_lse: bool = False,
        out: Any = None,
        **options: Unpack[BatchOptions],
    ) -> Any: ...
    def attend(
        self,
        layer: int,
        q: Tensor,
        *,
        k: Tensor = None,
        v: Tensor = None,
        counts: Indices = None,
        causal: bool = True,
        scale: float | None = None,
        mask: Tensor = None,
        positions: Indices = None,
        softcap: float | None = None,
        sink_logits: Tensor = None,
        return_lse: bool = False,
        out: Tensor = None,
        sparse: Sparse | bool | None = None,
        importance: bool = False,
        queue: Queue | None = None,
    ) -> Any:
        """Compute attention for every sequence. `Sequence.attend` describes the other options.

        Args:
            layer: The layer's index.
            q: [batch, queries, query_heads, head_dim].
            k, v: Tokens to store first, as `Batch.append` takes them.
            counts: [batch], each sequence's share of the tokens if `q`, `k` and `v` are packed.
            mask: [batch, query_heads, queries, tokens], and any axis but the last may be 1. Its
                last column is each sequence's last token, and its last row the last query.
            positions: [batch, newest tokens] or [newest tokens], or packed as the queries are.

        Returns:
            The output, shaped like `q` with `value_dim` as its last axis. With `return_lse`, the
            pair of it and the float32 log-sum-exp, shaped like `q` without its last axis.

        Raises:
            ValueError: A shape or an option does not fit, as for `Sequence.attend`.
            IndexError: There is no such layer.
            CacheFullError: There is no room for `k` and `v`.
        """
        options: tuple[Any, ...]
        options = k, v, causal, scale, mask, positions, softcap, sink_logits, return_lse, out
        if sparse is not None or importance is not False:
            options += self._shared.block_options(sparse, None, importance)
        return run_attend(self._native, layer, q, options, counts, queue)

    def reorder(self, indices: Indices) -> None:
        """Give the sequences each other's tokens, as beam search does. No data moves.

        Args:
            indices: [batch]. Sequence i gets what sequence indices[i] held. Entries may repeat.

        Raises:
            ValueError: There is not one index for each sequence, or a sequence is in mid-step.
            IndexError: An index names no sequence of the batch.
        """
        self._native.reorder(indices)

    def accept(self, drafted: int | Indices, indices: Indices) -> None:
        """Keep the accepted draft tokens of every sequence, as `Sequence.accept` does for one.

        Args:
            drafted: How many of the last tokens are drafts: one count, or one for each sequence.
            indices: For each sequence, an increasing list, counted from its first draft.

        Raises:
            ValueError: There is not one list for each sequence, or `Sequence.accept` refuses one.
            IndexError: An index names no draft.
            CacheFullError: There is no room to copy a shared block.
        """
        if _is_one_number(drafted):
            drafted = [drafted] * len(self)
        self._native.accept(drafted, indices)

    def keep(self, indices: Indices) -> None:
        """Evict all tokens but some from every sequence, as `Sequence.keep` does for one.

        Args:
            indices: For each sequence, an increasing list of the tokens to keep.

        Raises:
            ValueError: There is not one list for each sequence, or `Sequence.keep` refuses one.
            IndexError: A sequence does not hold a token, or a window has freed it.
            CacheFullError: There is no room to copy a shared block.
        """
        self._native.keep(indices)

    def __len__(self) -> int:
        return len(self._sequences)

    def __getitem__(self, index: int) -> Sequence:
        return self._sequences[index]

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def __repr__(self) -> str:
        return f"<kvx.Batch: {len(self)} sequences>"
