"""kvx.Queue: appends and attention that run while Python goes on."""

from __future__ import annotations

from typing import Any

from . import _core, _streams


class Queue:
    """Runs `append` and `attend` in order on a native thread, while Python goes on.

    Pass it as `queue=`. Leave a call's tensors unchanged, and its result unread, until `sync`. A
    call without a queue first waits for what is queued on its cache. A `with` block waits at its
    end. Ctrl-C in such a block, or in a wait, cancels the calls that have not finished.

    Args:
        cuda_stream: For a CPU cache beside a model on a GPU: a stream, as `kvx.cuda.stream` takes
            it. Each call then first waits for the stream's earlier work.
        device: That stream's GPU; by default the stream's own, if it tells, and else "cuda:0".

    Raises:
        TypeError: `cuda_stream` is no CUDA stream.
        ValueError: `device` is no CUDA device, or is given without a stream.
        DeviceError: That GPU is not available.

    Example:
        >>> seq = kvx.Cache(layers=1, kv_heads=2, head_dim=64).sequence()
        >>> q = k = v = np.ones((5, 2, 64), np.float32)
        >>> with kvx.Queue() as queue:
        ...     out = seq.attend(0, q, k=k, v=v, queue=queue)
        >>> np.allclose(out, v)
        True
    """

    __slots__ = ("__weakref__", "_has_stream", "_native")

    def __init__(self, *, cuda_stream: Any = None, device: Any = None) -> None:
        self._has_stream = cuda_stream is not None
        if self._has_stream:
            handle, device_index = _streams.resolve("Queue", cuda_stream, device)
            self._native = _core.Queue(handle, device_index)
        elif device is None:
            self._native = _core.Queue()
        else:
            raise ValueError(f"Queue: device is {device!r}, but only a cuda_stream has one.")

    def sync(self) -> None:
        """Wait for the queued calls. With a `cuda_stream`, the stream waits instead of this thread.

        Raises:
            Exception: The error of the first call that failed; the calls after it were skipped.
                With a `cuda_stream`, a later `sync` or `wait` may be the one to raise it.
        """
        if self._has_stream:
            self._native.sync_stream()
        else:
            self.wait()

    def wait(self) -> None:
        """Make this thread wait for the queued calls, even if the queue has a `cuda_stream`.

        Raises:
            Exception: The error of the first call that failed; the calls after it were skipped.
        """
        try:
            self._native.sync()
        except KeyboardInterrupt:
            self._native.cancel()
            raise

    def __enter__(self) -> Queue:
        return self

    def __exit__(self, kind: object = None, error: object = None, *_: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._native.cancel()
        else:
            self.wait()


def native_queue(operation: str, queue: object) -> _core.Queue:
    if not isinstance(queue, Queue):
        raise TypeError(f"{operation}: queue is {queue!r} but must be a kvx.Queue().")
    return queue._native
