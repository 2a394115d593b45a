"""State that a forked child must not share with its parent, such as locks and connections."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class PerProcess(Generic[_T]):
    """A value that each process makes for itself, on first use."""

    def __init__(self, make: Callable[[], _T]) -> None:
        self._make = make
        # A child keeps its parent's value, as a destructor could end the parent's connection.
        self._by_process: dict[int, _T] = {}

    def get(self) -> _T:
        process = os.getpid()
        if process not in self._by_process:
            self._by_process.setdefault(process, self._make())  # another thread may be first
        return self._by_process[process]

    def __reduce__(self) -> tuple[Any, ...]:
        """The values stay behind when a store is pickled for another process."""
        return PerProcess, (self._make,)
