"""The file that holds a folder's total size. Writers take turns by its lock."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator

_TOTAL = re.compile(rb"\d{20}\n")
_open_descriptors: set[int] = set()


def _close_in_child() -> None:
    """A child that kept a writer's file open would keep its lock, if the parent ended first."""
    while _open_descriptors:
        os.close(_open_descriptors.pop())


os.register_at_fork(after_in_child=_close_in_child)


class Ledger:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self) -> int | None:
        """The total, or None if the file is new or damaged."""
        line = os.pread(self._descriptor, 21, 0)
        return int(line) if _TOTAL.fullmatch(line) else None

    def write(self, total: int) -> None:
        os.pwrite(self._descriptor, b"%020d\n" % total, 0)


@contextlib.contextmanager
def locked_ledger(folder: str) -> Iterator[Ledger]:
    descriptor = os.open(f"{folder}/size", os.O_RDWR | os.O_CREAT, 0o666)
    _open_descriptors.add(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield Ledger(descriptor)
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked by C code still has the file
        _open_descriptors.discard(descriptor)
        os.close(descriptor)
