"""What each kind of store provides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

Chunks = Sequence[bytes | memoryview | None]  # None for one that is absent


class Key(NamedTuple):
    digest: bytes
    # In nanoseconds: the time of the call, less the chunk's depth. A store that evicts by it drops
    # a prefix from its end, so that what is left can be used.
    recency: int


class Backend(Protocol):
    """Its calls may raise anything, and may hang."""

    evicts_by_use: bool  # and `has` counts as a use

    def has(self, keys: list[Key]) -> list[bool]: ...

    def get(self, keys: list[Key], most_bytes: int) -> Chunks:
        """It may cut off a chunk that is longer than `most_bytes`."""

    def put(self, chunks: list[tuple[Key, bytes]]) -> None: ...

    def delete(self, keys: list[Key]) -> None: ...


def missing_extra(error: ModuleNotFoundError, extra: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f'This store needs {error.name}. Install kvx with its extra: pip install ".[{extra}]"',
        name=error.name,
    )
