"""The caches of this process that use each store, so that a deletion reaches their memory."""

from __future__ import annotations

import weakref
from typing import Protocol


class Reader(Protocol):
    def forget(self, model_id: str | None, salt: bytes | None) -> None: ...


# Unlike a WeakSet, a plain dict can be copied while other threads add to it.
_places: dict[weakref.ref[Reader], str] = {}


def add(place: str, reader: Reader) -> None:
    _places[weakref.ref(reader, _places.pop)] = place


def forget(place: str, model_id: str | None, salt: bytes | None) -> None:
    for reference, own_place in _places.copy().items():
        if own_place == place and (reader := reference()) is not None:
            reader.forget(model_id, salt)
