"""Listing a store, and choosing what to remove from it."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from operator import methodcaller
from typing import Any, NamedTuple

from .. import _core
from . import envelope
from .backend import Backend, Choice, Key, Progress, Stored
from .failure import Access
from .names import Owner, is_chunk, is_mark, owner_part, version_of

# A model's id is read from a chunk's header. If this many are damaged or gone, it is unknown.
_TRIES_FOR_MODEL_ID = 8


@dataclass(frozen=True, slots=True)
class StoreEntry:
    """The chunks in a prefix store that one model has under one salt.

    Attributes:
        model_id: The model's id. It is None for format 1, and empty if the chunks are damaged.
        salt_hash: Tells salts apart, as a store holds none in the clear. It is None for format 1.
        chunks: Their number.
        bytes: Their size.
        last_used: The latest use of any of them, if the store can tell.
        version: The chunk format. All chunks of format 1 are one entry, as they tell no owner.
    """

    model_id: str | None
    salt_hash: str | None
    chunks: int
    bytes: int
    last_used: datetime | None
    version: int


def _last_use(chunks: list[Stored]) -> datetime | None:
    latest = max(chunk.last_used_ns or 0 for chunk in chunks)
    return datetime.fromtimestamp(latest / 1e9, timezone.utc) if latest else None


def _is_old_chunk(stored: Stored) -> bool:
    return version_of(stored.name) == 1


def _distinct(listed: Iterable[Stored]) -> list[Stored]:
    """Each name once, as a server may list a key twice."""
    return list({stored.name: stored for stored in listed}.values())


class _Erased(NamedTuple):
    freed_bytes: int
    kept: list[Stored]


class Contents:
    """Any of its methods raises StoreFailure. Those that remove return the bytes that they free."""

    def __init__(
        self, ask: Callable[[Callable[[Backend], Iterable[Any]], Access], list[Any]]
    ) -> None:
        self._ask = ask

    def chunks(self, ttl_ns: int | None = None) -> list[Stored]:
        """List the chunks. With a ttl, the same listing removes those that have expired."""
        if ttl_ns is None:
            pages = self._ask(methodcaller("scan"), "find")
            listed = _distinct(stored for page in pages for stored in page)
        else:
            listed = self._erase_stale(time.time_ns() - ttl_ns).kept
        return [stored for stored in listed if is_chunk(stored.name)]

    def entries(self, ttl_ns: int | None) -> list[StoreEntry]:
        """Group the result of `chunks` by its owners."""
        groups: dict[str, list[Stored]] = defaultdict(list)
        for chunk in self.chunks(ttl_ns):
            groups[owner_part(chunk.name)].append(chunk)
        by_owner = {Owner.in_name(chunks[0].name): chunks for chunks in groups.values()}
        model_ids: dict[str | None, str | None] = {None: None}
        for owner, chunks in by_owner.items():
            if owner.model is not None and not model_ids.get(owner.model):
                model_ids[owner.model] = self._model_id_in(chunks, owner)
        entries = [
            StoreEntry(
                model_id=model_ids[owner.model],
                salt_hash=owner.salt,
                chunks=len(chunks),
                bytes=sum(chunk.size for chunk in chunks),
                last_used=_last_use(chunks),
                version=version_of(chunks[0].name),
            )
            for owner, chunks in by_owner.items()
        ]
        return sorted(entries, key=lambda x: (-x.version, x.model_id or "", x.salt_hash or ""))

    def _model_id_in(self, chunks: list[Stored], owner: Owner) -> str:
        for chunk in chunks[:_TRIES_FOR_MODEL_ID]:
            (start,) = self._ask(methodcaller("peek", Key(chunk.name), envelope.MOST_BYTES), "read")
            header = envelope.Envelope.read(start or b"")
            if header and Owner.of(header.model_id, None).includes(owner):
                return header.model_id
        return ""

    def _erase(self, is_chosen: Choice) -> _Erased:
        steps: list[Progress] = self._ask(methodcaller("erase", is_chosen), "write")
        removed = _distinct(stored for step in steps for stored in step.removed)
        kept = _distinct(stored for step in steps for stored in step.kept)
        return _Erased(sum(stored.size for stored in removed if not is_mark(stored.name)), kept)

    def delete_all(self) -> int:
        return self._erase_with_marks(lambda stored: not is_mark(stored.name))

    def delete_old_format(self) -> int:
        return self._erase_with_marks(_is_old_chunk)

    def _erase_with_marks(self, is_chosen: Choice) -> int:
        """Marks go in a second pass, so that a failure never uncovers the chunks that they hide."""
        erased = self._erase(is_chosen)
        if any(is_mark(stored.name) for stored in erased.kept):
            self._erase(lambda stored: is_mark(stored.name))
        return erased.freed_bytes

    def delete(self, model_id: str | None, salt: bytes | None) -> tuple[int, int]:
        """Remove an owner's chunks, and hide those of format 1 that may be its own behind a mark.

        Returns:
            The bytes that were freed, and those of all chunks of format 1, which remain.
        """
        owner = Owner.of(model_id, salt)
        erased = self._erase(lambda stored: owner.includes(Owner.in_name(stored.name)))
        old_chunks = [stored for stored in erased.kept if _is_old_chunk(stored)]
        if old_chunks:
            former_owner = Owner.of(model_id and _core.former_model_id(model_id), salt)
            mark = Key(former_owner.mark_name(), time.time_ns())
            self._ask(methodcaller("put_mark", mark), "write")
        return erased.freed_bytes, sum(chunk.size for chunk in old_chunks)

    def prune(self, ttl_ns: int | None, size_limit: int | None = None) -> int:
        """Remove unfinished files, what has expired, and then the oldest beyond a size."""
        expired_until = -1 if ttl_ns is None else time.time_ns() - ttl_ns
        if size_limit is not None:
            chunks = sorted(self.chunks(), key=lambda x: x.last_used_ns or 0, reverse=True)
            for chunk in chunks:
                size_limit -= chunk.size
                if size_limit < 0:
                    expired_until = max(expired_until, chunk.last_used_ns or 0)
                    break
        return self._erase_stale(expired_until).freed_bytes

    def _erase_stale(self, expired_until: int) -> _Erased:
        """Remove unfinished files, and the chunks that were last used at that time or before."""

        def is_stale(stored: Stored) -> bool:
            if not is_chunk(stored.name):
                return not is_mark(stored.name)
            return stored.last_used_ns is not None and stored.last_used_ns <= expired_until

        return self._erase(is_stale)
