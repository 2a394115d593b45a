"""What each kind of store provides."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

Chunk = bytes | memoryview

MARK_BYTES = b"kvxdele2"  # Only a mark's name is ever read.
_ERASED_AT_ONCE = 1024


class Key(NamedTuple):
    """A chunk's name in a store."""

    name: str
    # The time of the call in nanoseconds, a little earlier for each chunk further into the prefix.
    # A store that evicts the oldest thus drops a prefix from its end, and what is left can be used.
    recency: int = 0

    @property
    def digest(self) -> bytes:
        return bytes.fromhex(self.name[:64])


class Stored(NamedTuple):
    """Something that a store holds."""

    name: str
    size: int
    last_used_ns: int | None


Choice = Callable[[Stored], bool]


class Progress(NamedTuple):
    """What `erase` has removed, and what it has listed and kept, since it last yielded."""

    removed: Sequence[Stored] = ()
    kept: Sequence[Stored] = ()


class Backend(Protocol):
    """A place for chunks. Its calls may raise anything or hang: `PrefixStore` guards them.

    Each call yields as it goes, which restarts the timeout and is where it can be stopped. The
    constructor only checks its arguments, and opens nothing. With a ttl, `has` denies a chunk that
    has expired.
    """

    evicts_by_use: bool
    """Whether it evicts the least recently used chunks. `has` then counts as a use."""

    def has(self, keys: list[Key]) -> Iterator[bool]: ...

    def get(self, keys: list[Key], max_bytes: int) -> Iterator[Chunk | None]:
        """Read chunks, with None for an absent one. One longer than `max_bytes` may be cut off."""

    def peek(self, key: Key, max_bytes: int) -> Iterator[Chunk | None]:
        """Like `get` for one chunk, but it does not count as a use of the chunk."""

    def put(self, chunks: list[tuple[Key, bytes]]) -> Iterator[None]:
        """Write chunks, in place of any that have the same keys."""

    def put_mark(self, key: Key) -> Iterator[None]:
        """Write the mark that hides an owner's chunks of format 1. It has no ttl."""

    def delete(self, keys: list[Key]) -> Iterator[None]: ...

    def scan(self) -> Iterator[list[Stored]]:
        """List all that is kvx's, in both formats, a page at a time. It renews no chunk."""

    def erase(self, is_chosen: Choice) -> Iterator[Progress]:
        """List the store once, as `scan` does, and remove what is chosen."""


def erase_by_name(backend: Backend, is_chosen: Choice) -> Iterator[Progress]:
    """`erase` for a store that needs no lock."""
    chosen: list[Stored] = []
    for page in backend.scan():
        kept: list[Stored] = []
        for stored in page:
            if is_chosen(stored):
                chosen.append(stored)
            else:
                kept.append(stored)
        yield Progress(kept=kept)
    for start in range(0, len(chosen), _ERASED_AT_ONCE):
        some = chosen[start : start + _ERASED_AT_ONCE]
        for _ in backend.delete([Key(stored.name) for stored in some]):
            yield Progress()
        yield Progress(removed=some)


def missing_extra(error: ModuleNotFoundError, extra: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f'This store needs {error.name}. Install kvx with its extra: pip install ".[{extra}]"',
        name=error.name,
    )
