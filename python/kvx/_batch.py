"""kvx.Batch, sequences that step together, and kvx.cuda.Plan, such a step with fixed memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, overload

from . import _core, _streams
from ._frameworks import attention_results, converter
from ._queue import Queue, native_queue
from ._sequence import Sequence, Shared, StepOptions
from ._sparse import Sparse, native_override
from ._tracing import graph_input, is_tracing, leave_graph, torch_handle
from ._typing import Indices, OutT, Tensor, TensorT

if TYPE_CHECKING:
    from typing_extensions import Unpack


class BatchOptions(StepOptions, total=False):
    counts: Indices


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

    __slots__ = ("__weakref__", "_sequences", "_shared", "_target")
    _target: _core.Batch
    _sequences: tuple[Sequence, ...]
    _shared: Shared
    _handle = graph_input(torch_handle)

    def __init__(self) -> None:
        raise TypeError("A Batch comes from cache.batch(sequences).")

    @classmethod
    def _wrap(cls, native: _core.Batch, sequences: tuple[Sequence, ...], shared: Shared) -> Batch:
        batch = object.__new__(cls)
        batch._target = native
        batch._sequences = sequences
        batch._shared = shared
        return batch

    @property
    def _native(self) -> _core.Batch:
        """What the calls that are no operators of torch's work on."""
        leave_graph()
        return self._target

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
        if is_tracing():
            from .torch import _steps

            _steps.append(self, layer, k, v, counts=counts, queue=queue)
            return
        self._target.append(
            layer, k, v, counts, None if queue is None else native_queue("append", queue)
        )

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
        alibi: float | None = None,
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
        if is_tracing():
            from .torch import _steps

            return _steps.attend(
                self,
                layer,
                q,
                k=k,
                v=v,
                counts=counts,
                causal=causal,
                scale=scale,
                mask=mask,
                positions=positions,
                softcap=softcap,
                alibi=alibi,
                sink_logits=sink_logits,
                return_lse=return_lse,
                out=out,
                sparse=sparse,
                importance=importance,
                queue=queue,
            )
        result, lse = self._target.attend(
            layer,
            q,
            counts,
            None if queue is None else native_queue("attend", queue),
            k=k,
            v=v,
            causal=causal,
            scale=scale,
            mask=mask,
            positions=positions,
            softcap=softcap,
            alibi=alibi,
            sink_logits=sink_logits,
            return_lse=return_lse,
            out=out,
            sparse=None if sparse is None else native_override(self._shared.sparse, sparse),
            importance=importance,
        )
        return attention_results(converter(q, pending=queue is not None), out, result, lse)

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


def native_batch(operation: str, batch: Batch) -> _core.Batch:
    if not isinstance(batch, Batch):
        raise TypeError(f"{operation}: batch is {batch!r} but must come from cache.batch().")
    return batch._native


class Plan:
    """A batch's decoding step with all its memory fixed, so that a CUDA graph can capture it.

    Args:
        batch: Sequences of a CUDA cache that is not sparse and has not spilled. With kv4, each
            must hold 32 tokens or more.
        query_heads: The heads of the queries.
        max_tokens: The most that any sequence will hold. The plan reserves that room.
        queries: The tokens that each sequence gains in a step.
        workspace: A 1-D CUDA tensor of `workspace_bytes`. By default, the plan makes its own.

    Raises:
        TypeError: `batch` is no `Batch`.
        ValueError: There can be no such plan, or the workspace does not fit.
        CacheFullError: There is no room for `max_tokens`.
    """

    __slots__ = ("__weakref__", "_device", "_native")

    def __init__(
        self,
        batch: Batch,
        *,
        query_heads: int,
        max_tokens: int,
        queries: int = _core.DEFAULT_PLAN_QUERIES,
        workspace: Tensor = None,
    ) -> None:
        native = native_batch("plan", batch)
        self._native = _core.Plan(native, query_heads, max_tokens, queries, workspace)
        self._device = _core.device_of(native)

    def _in_stream(self, chosen: Any) -> AbstractContextManager[None]:
        if chosen is None:
            return nullcontext()
        return _streams.working_in(chosen, self._device)

    def advance(self, *, stream: Any = None) -> None:
        """Give each sequence its next tokens, which `run` must then store in every layer.

        Call it outside capture.

        Args:
            stream: The stream that the step or its graph will run in; by default the current one.

        Raises:
            ValueError: A sequence would pass `max_tokens` or is in mid-step, or the cache's memory
                has moved since the plan was made.
            CacheFullError: There is no room for the tokens.
        """
        with self._in_stream(stream):
            self._native.advance()

    def run(
        self,
        layer: int,
        q: Tensor,
        *,
        out: TensorT,
        k: Tensor = None,
        v: Tensor = None,
        lse: Tensor = None,
        causal: bool = True,
        scale: float | None = None,
        mask: Tensor = None,
        softcap: float | None = None,
        alibi: float | None = None,
        sink_logits: Tensor = None,
        stream: Any = None,
    ) -> TensorT:
        """Compute one layer's attention. It only launches kernels, and never allocates or waits.

        All tensors are on the GPU. `Sequence.attend` describes the other options.

        Args:
            layer: The layer's index.
            q: [batch, queries, query_heads, head_dim].
            out: Where to write the output, [batch, queries, query_heads, value_dim].
            k, v: The step's tokens, [batch, queries, kv_heads, dim], to store first.
            lse: Where to write the log-sum-exp, float32 [batch, queries, query_heads].
            mask: As `Batch.attend` takes it.
            stream: The stream to launch in; by default the current one.

        Returns:
            `out`.

        Raises:
            ValueError: A shape is not the plan's, `out` or `lse` overlaps another tensor, or the
                cache's memory has moved since the plan was made.
            IndexError: There is no such layer.
            DeviceError: A tensor is not on the cache's GPU.
        """
        with self._in_stream(stream):
            self._native.run(
                layer,
                q,
                k=k,
                v=v,
                causal=causal,
                scale=scale,
                mask=mask,
                softcap=softcap,
                alibi=alibi,
                sink_logits=sink_logits,
                out=out,
                lse=lse,
            )
        return out
