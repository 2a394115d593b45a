"""Calls on Apple's GPU that do not wait for their results."""

from __future__ import annotations

import contextlib as _contextlib
from collections.abc import Iterator as _Iterator

from . import _core, _mps

__all__ = ["no_wait", "synchronize"]


@_contextlib.contextmanager
def no_wait() -> _Iterator[None]:
    """Make this thread's calls on Metal tensors return as soon as their work is on its way.

    If all of a call's tensors are torch's, its work joins torch's stream, and nothing more needs
    care. Otherwise it goes to kvx's own queue. A `kvx.Array` is then waited for when it is read,
    but call `synchronize` before you read or change any other tensor that such a call was given.
    If kvx cannot join torch's stream, it warns once, and calls on torch's tensors wait.

    Returns:
        A context manager. Its end does not wait.
    """
    _mps.connect_once()
    earlier = _core.set_no_wait(True)
    try:
        yield
    finally:
        _core.set_no_wait(earlier)


def synchronize() -> None:
    """Wait for all calls that `no_wait` has sent to kvx's own queue, from any thread.

    Raises:
        DeviceError: The GPU failed in one of them.
    """
    _core.finish_unawaited_calls()
