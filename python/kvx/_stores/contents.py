"""Listing a store, and choosing what to remove from it."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from operator import methodcaller
from typing import Any

from .. import _core
from . import envelope
from .backend import Backend, Choice, Key, Stored
from .failure import Access
from .names import Owner, is_chunk, is_mark, owner_part, version_of

# So many chunks of a model may be damaged or gone before its id is given as unknown.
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


class Contents:
    """Any of its methods raises StoreFailure. Those that remove return the bytes that they free."""

    def __init__(
        self, ask: Callable[[Callable[[Backend], Iterable[Any]], Access], list[Any]]
    ) -> None:
        self._ask = ask

    def chunks(self) -> list[Stored]:
        pages = self._ask(methodcaller("scan"), "find")
        # A server may list a key twice.
        return list({x.name: x for page in pages for x in page if is_chunk(x.name)}.values())

    def entries(self) -> list[StoreEntry]:
        groups: dict[str, list[Stored]] = defaultdict(list)
        for chunk in self.chunks():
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

    def _erase(self, is_chosen: Choice) -> int:
        erased = filter(None, self._ask(methodcaller("erase", is_chosen), "write"))
        return sum({x.name: x.size for x in erased if not is_mark(x.name)}.values())

    def delete_all(self) -> int:
        return self._erase(lambda stored: not is_mark(stored.name)) + self._erase_marks()

    def delete_old_format(self) -> int:
        return self._erase(_is_old_chunk) + self._erase_marks()

    def _erase_marks(self) -> int:
        """They go only after the chunks that they hide."""
        return self._erase(lambda stored: is_mark(stored.name))

    def delete(self, model_id: str | None, salt: bytes | None) -> tuple[int, int]:
        """Also returns the bytes of format 1, of which some may be this owner's. Those now miss."""
        owner = Owner.of(model_id, salt)
        old_sizes = {}

        def is_owned(stored: Stored) -> bool:
            if _is_old_chunk(stored):
                old_sizes[stored.name] = stored.size
            return owner.includes(Owner.in_name(stored.name))

        freed = self._erase(is_owned)
        if old_sizes:
            former_owner = Owner.of(model_id and _core.former_model_id(model_id), salt)
            mark = Key(former_owner.mark_name(), time.time_ns())
            self._ask(methodcaller("put_mark", mark), "write")
        return freed, sum(old_sizes.values())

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

        def is_stale(stored: Stored) -> bool:
            if not is_chunk(stored.name):
                return not is_mark(stored.name)
            return stored.last_used_ns is not None and stored.last_used_ns <= expired_until

        return self._erase(is_stale)
