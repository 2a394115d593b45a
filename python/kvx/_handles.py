"""The numbers by which compiled programs name sequences and batches. They keep nothing alive."""

from __future__ import annotations

import secrets
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

_numbers: WeakKeyDictionary[object, int] = WeakKeyDictionary()
_owners: WeakValueDictionary[int, Any] = WeakValueDictionary()


def number_of(owner: object) -> int:
    """It is random, so that a saved program finds no other sequence in a later process."""
    number = _numbers.get(owner)
    if number is None:
        number = _numbers.setdefault(owner, secrets.randbits(63))
        _owners[number] = owner
    return number


def owner_of(operation: str, number: int) -> Any:
    owner = _owners.get(number)
    if owner is None:
        raise ValueError(
            f"{operation}: the sequence, batch or cache that this program was made with is gone. "
            "Keep a reference to it, or export the program again with a new one."
        )
    return owner
