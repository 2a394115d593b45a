"""kvx.Queue: appends and attention that run while Python goes on."""

from __future__ import annotations

from . import _core


class Queue:
    """Pass it as `queue=`: the call returns at once, and runs in order on a native thread.

    Leave a call's tensors unchanged, and its result unread, until `sync`. A call without a queue
    first waits for what is queued on its cache. A `with` block syncs at its end.
    """

    __slots__ = ("__weakref__", "_native")

    def __init__(self) -> None:
        self._native = _core.Queue()

    def sync(self) -> None:
        """Wait for the queued calls. If one failed, raise its error; later ones were skipped."""
        self._native.sync()

    def __enter__(self) -> Queue:
        return self

    def __exit__(self, *_: object) -> None:
        self.sync()


def native_queue(operation: str, queue: object) -> _core.Queue:
    if not isinstance(queue, Queue):
        raise TypeError(f"{operation}: queue is {queue!r} but must be a kvx.Queue().")
    return queue._native
