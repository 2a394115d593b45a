"""The caches of this process that have a store, so that a deletion reaches their memory.

A store has many names, as through links or a cluster's nodes. So a deletion reaches all of these
caches, and one with another store only has to read its prefixes again.
"""

from __future__ import annotations

import weakref
from typing import Protocol


class Reader(Protocol):
    def forget(self, model_id: str | None, salt: bytes | None) -> None: ...


# Unlike a WeakSet, a plain set can be copied while other threads add to it.
_readers: set[weakref.ref[Reader]] = set()


def add(reader: Reader) -> None:
    _readers.add(weakref.ref(reader, _readers.discard))


def forget(model_id: str | None, salt: bytes | None) -> None:
    for reference in _readers.copy():
        if (reader := reference()) is not None:
            reader.forget(model_id, salt)
