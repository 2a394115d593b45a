"""What each kind of store provides."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

Chunk = bytes | memoryview


class Key(NamedTuple):
    """A chunk's name in a store."""

    digest: bytes
    # The time of the call in nanoseconds, a little earlier for each chunk further into the prefix.
    # A store that evicts the oldest thus drops a prefix from its end, and what is left can be used.
    recency: int


class Backend(Protocol):
    """A place for chunks. Its calls may raise anything or hang: `PrefixStore` guards them.

    Each call yields as it goes, which restarts the timeout and is where it can be stopped. The
    constructor only checks its arguments, and opens nothing.
    """

    evicts_by_use: bool
    """Whether it evicts the least recently used chunks. `has` then counts as a use."""

    def has(self, keys: list[Key]) -> Iterator[bool]: ...

    def get(self, keys: list[Key], max_bytes: int) -> Iterator[Chunk | None]:
        """Read chunks, with None for an absent one. One longer than `max_bytes` may be cut off."""

    def put(self, chunks: list[tuple[Key, bytes]]) -> Iterator[None]:
        """Write chunks, in place of any that have the same keys."""

    def delete(self, keys: list[Key]) -> Iterator[None]: ...


def missing_extra(error: ModuleNotFoundError, extra: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f'This store needs {error.name}. Install kvx with its extra: pip install ".[{extra}]"',
        name=error.name,
    )
