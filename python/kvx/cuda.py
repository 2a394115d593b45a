"""CUDA streams, and plans for CUDA graphs."""

from __future__ import annotations

import contextlib as _contextlib
from collections.abc import Iterator as _Iterator
from typing import Any as _Any
from typing import NamedTuple as _NamedTuple

from . import _core, _streams
from ._batch import Batch as _Batch
from ._batch import Plan
from ._batch import native_batch as _native_batch

__all__ = ["Plan", "Support", "stream", "supports", "synchronize", "workspace_bytes"]

# Tracebacks name the class as users import it.
Plan.__module__ = __name__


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
    with _streams.working_in(stream, device):
        yield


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


def supports(
    batch: _Batch, *, query_heads: int, max_tokens: int, queries: int = _core.DEFAULT_PLAN_QUERIES
) -> Support:
    """Tell whether there can be a `Plan` with these arguments.

    Args:
        batch, query_heads, max_tokens, queries: As `Plan` takes them.

    Returns:
        The answer, with the reason if it is no.

    Raises:
        TypeError: `batch` is no `Batch`.
        ValueError: A count is out of range, or a sequence is in mid-step.
    """
    reason = _core.why_no_plan(_native_batch("supports", batch), query_heads, max_tokens, queries)
    return Support(reason is None, reason or "")


def workspace_bytes(
    batch: _Batch, *, query_heads: int, max_tokens: int, queries: int = _core.DEFAULT_PLAN_QUERIES
) -> int:
    """Tell how much device memory a `Plan` with these arguments needs.

    Args:
        batch, query_heads, max_tokens, queries: As `Plan` takes them.

    Returns:
        The least size of its `workspace`, in bytes.

    Raises:
        TypeError: `batch` is no `Batch`.
        ValueError: There can be no such plan.
    """
    native = _native_batch("workspace_bytes", batch)
    return _core.workspace_bytes(native, query_heads, max_tokens, queries)
