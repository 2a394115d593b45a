"""What each kind of store provides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

Chunks = Sequence[bytes | memoryview | None]  # None for one that is absent


class Key(NamedTuple):
    """A chunk's name in a store."""

    digest: bytes
    # The time of the call in nanoseconds, a little earlier for each chunk further into the prefix.
    # A store that evicts the oldest thus drops a prefix from its end, and what is left can be used.
    recency: int


class Backend(Protocol):
    """A place for chunks. Its calls may raise anything or hang: `PrefixStore` guards them."""

    evicts_by_use: bool
    """Whether it evicts the least recently used chunks. `has` then counts as a use."""

    def has(self, keys: list[Key]) -> list[bool]: ...

    def get(self, keys: list[Key], max_bytes: int) -> Chunks:
        """Read chunks. One that is longer than `max_bytes` may be cut off."""

    def put(self, chunks: list[tuple[Key, bytes]]) -> None: ...

    def delete(self, keys: list[Key]) -> None: ...


def missing_extra(error: ModuleNotFoundError, extra: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f'This store needs {error.name}. Install kvx with its extra: pip install ".[{extra}]"',
        name=error.name,
    )
