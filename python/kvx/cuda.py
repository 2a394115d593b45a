"""CUDA streams, and plans for CUDA graphs."""

from __future__ import annotations

import contextlib as _contextlib
from collections.abc import Iterator as _Iterator
from typing import Any as _Any
from typing import NamedTuple as _NamedTuple

from . import _core, _streams
from ._batch import Batch as _Batch
from ._typing import TensorT as _TensorT

__all__ = ["Plan", "Support", "stream", "supports", "synchronize", "workspace_bytes"]


@_contextlib.contextmanager
def stream(stream: _Any, device: _Any = None) -> _Iterator[None]:
    """Make this thread's kvx calls work in a stream. torch's current stream needs no such block.

    Args:
        stream: A handle, or the stream object of torch, CuPy or cuda-python.
        device: The stream's GPU; by default the stream's own, if it tells, and else "cuda:0".

    Returns:
        A context manager. At its end, the earlier stream is current again.

    Raises:
        TypeError: `stream` is no CUDA stream.
        ValueError: `device` is no CUDA device.
    """
    handle, index = _streams.resolve("stream", stream, device)
    earlier = _core.choose_stream(index, handle)
    try:
        yield
    finally:
        _core.choose_stream(index, earlier)


def synchronize(device: _Any = "cuda") -> None:
    """Wait for all work on a GPU.

    Args:
        device: A name such as "cuda:1", an index, or torch's device.

    Raises:
        IndexError: A kernel of `kvx.ops` met a bad index since the last such error.
        ValueError: `device` is no CUDA device.
        DeviceError: The GPU is not available, or has failed.
    """
    _core.synchronize(_streams.device_index("synchronize", device))


class Support(_NamedTuple):
    """The answer of `supports`, which is true if there can be such a plan.

    Attributes:
        supported: Whether there can be.
        reason: Why not, or "".
    """

    supported: bool
    reason: str

    def __bool__(self) -> bool:
        return self.supported


def _native(operation: str, batch: _Batch) -> _core.Batch:
    if not isinstance(batch, _Batch):
        raise TypeError(f"{operation}: batch is {batch!r} but must come from cache.batch().")
    return batch._native


def supports(batch: _Batch, *, query_heads: int, max_tokens: int, queries: int = 1) -> Support:
    """Tell whether there can be a `Plan` with these arguments.

    Args:
        batch, query_heads, max_tokens, queries: As `Plan` takes them.

    Returns:
        The answer, with the reason if it is no.

    Raises:
        TypeError: `batch` is no `Batch`.
        ValueError: A count is out of range, or a sequence is in mid-step.
    """
    reason = _core.why_no_plan(_native("supports", batch), query_heads, max_tokens, queries)
    return Support(reason is None, reason or "")


def workspace_bytes(batch: _Batch, *, query_heads: int, max_tokens: int, queries: int = 1) -> int:
    """Tell how much device memory a `Plan` with these arguments needs.

    Args:
        batch, query_heads, max_tokens, queries: As `Plan` takes them.

    Returns:
        The least size of its `workspace`, in bytes.

    Raises:
        TypeError: `batch` is no `Batch`.
        ValueError: There can be no such plan.
    """
    native = _native("workspace_bytes", batch)
    return _core.workspace_bytes(native, query_heads, max_tokens, queries)


class Plan:
    """A batch's decoding step with all its memory fixed, so that a CUDA graph can capture it.

    Args:
        batch: Sequences of a CUDA cache that is not sparse, has no exact tokens and has not
            spilled.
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
        batch: _Batch,
        *,
        query_heads: int,
        max_tokens: int,
        queries: int = 1,
        workspace: _Any = None,
    ) -> None:
        native = _native("plan", batch)
        self._native = _core.Plan(native, query_heads, max_tokens, queries, workspace)
        self._device = _core.device_of(native)

    def _in_stream(self, chosen: _Any) -> _contextlib.AbstractContextManager[None]:
        if chosen is None:
            return _contextlib.nullcontext()
        return stream(chosen, self._device)

    def advance(self, *, stream: _Any = None) -> None:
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
        q: _Any,
        *,
        out: _TensorT,
        k: _Any = None,
        v: _Any = None,
        lse: _Any = None,
        causal: bool = True,
        scale: float | None = None,
        mask: _Any = None,
        softcap: float | None = None,
        sink_logits: _Any = None,
        stream: _Any = None,
    ) -> _TensorT:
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
        options = k, v, causal, scale, mask, None, softcap, sink_logits, False, out
        with self._in_stream(stream):
            self._native.run(layer, q, options, lse)
        return out
