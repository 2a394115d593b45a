"""Chunks between one cache and its store."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import NoReturn

import numpy as np

from .. import _core
from .._core import Array
from .._frameworks import from_dlpack
from . import frames as frames_entry
from . import readers
from .backend import Backend, Chunk, Key
from .envelope import without_header
from .failure import Access, StoreFailure
from .keys import ChunkId, KeyOf, PrefixKeys
from .names import SALT_SEPARATOR, tenant_of
from .store import PrefixStore

# The most that one request carries.
_BATCH_BYTES = 16 << 20
_BATCH_CHUNKS = 256
# A match first asks about only a few chunks: a miss is common, and costs an object store a request
# for each chunk.
_FIRST_BATCH_CHUNKS = 16


def _has_until_miss(keys: list[Key], is_needed: list[bool], backend: Backend) -> Iterator[bool]:
    """Ends before a needed chunk that is absent, which spares a slow store the rest."""
    for is_stored, ends_match in zip(backend.has(keys), is_needed, strict=True):
        if ends_match and not is_stored:
            return
        yield is_stored


@dataclass(eq=False)
class _Fetch:
    """A match that is reading. If its prefixes are deleted meanwhile, it must not keep them."""

    tenant: bytes
    was_deleted: bool = False


class Exchange:
    """Writes a cache's published prefixes to its store, and reads them back for a match."""

    def __init__(self, cache: _core.Cache, store: PrefixStore) -> None:
        self._cache = cache
        self._store = store
        self._model_id = dict(_core.identity(cache))["model_id"]
        # Chunks are written in format 2. Those of format 1 have the cache's former model id.
        self._sources = (self._model_id, 2), (_core.former_model_id(self._model_id), 1)
        self._fetches: set[_Fetch] = set()
        readers.add(self)

    def forget(self, model_id: str | None, salt: bytes | None) -> None:
        """Drop the prefixes in memory of a model and a salt. None stands for any."""
        if model_id is not None and model_id not in dict(self._sources):
            return
        tenant = salt and tenant_of(salt)
        for fetch in self._fetches.copy():
            fetch.was_deleted |= tenant in (None, fetch.tenant)
        _core.forget(self._cache, tenant, SALT_SEPARATOR)

    def publish(self, sequence: _core.Sequence, tokens: Array, salt: bytes) -> None:
        """Write the chunks that the store lacks."""
        frozen = sequence.fork()  # another thread may go on with the sequence
        try:
            if held := _core.held_chunks(frozen, tokens):
                self._warn_on_failure(lambda: self._put(frozen, tokens, salt, held))
        finally:
            frozen.free()  # a failure's traceback would hold it until the next garbage collection

    def fetch(self, tokens: Array, salt: bytes) -> None:
        """Bring into memory the chunks that a match can use."""
        self._fetches.add(fetch := _Fetch(tenant_of(salt)))
        try:
            self._warn_on_failure(lambda: self._get_from_each_source(tokens, salt))
        finally:
            self._fetches.remove(fetch)
            if fetch.was_deleted:
                _core.forget(self._cache, fetch.tenant, SALT_SEPARATOR)

    def _warn_on_failure(self, work: Callable[[], list[Access]]) -> None:
        """`work` returns the accesses that it has seen to work."""
        reporter = self._store._reporter.get()
        try:
            reporter.note_success(work())
            return
        except StoreFailure as failure:
            warning = reporter.note_failure(failure)
        # A filter may turn this into an error, which out here has no failure attached to it.
        if warning is not None:
            # The fifth frame is the caller of match or publish.
            warnings.warn(warning, RuntimeWarning, stacklevel=5)

    def _batches(self, chunks: list[ChunkId]) -> Iterator[list[ChunkId]]:
        batch: list[ChunkId] = []
        batch_bytes = 0
        for chunk in chunks:
            chunk_bytes = _core.chunk_bytes(self._cache, *chunk)
            is_full = batch_bytes + chunk_bytes > _BATCH_BYTES or len(batch) == _BATCH_CHUNKS
            if batch and is_full:
                yield batch
                batch = []
                batch_bytes = 0
            batch.append(chunk)
            batch_bytes += chunk_bytes
        if batch:
            yield batch

    def _find(self, chunks: list[ChunkId], key_of: KeyOf, *, stop_at_miss: bool) -> list[ChunkId]:
        """The chunks that the store has. `stop_at_miss` ends at the first that a match needs."""
        found: list[ChunkId] = []
        start = 0
        count = _FIRST_BATCH_CHUNKS if stop_at_miss else _BATCH_CHUNKS
        while batch := chunks[start : start + count]:
            keys = [key_of(chunk) for chunk in batch]
            is_needed = [stop_at_miss and _core.is_required(self._cache, *chunk) for chunk in batch]
            answers = self._store._ask(partial(_has_until_miss, keys, is_needed), "find")
            found += itertools.compress(batch, answers)
            if len(answers) < len(batch):
                return found
            start += count
            count = _BATCH_CHUNKS
        return found

    def _put(
        self, sequence: _core.Sequence, tokens: Array, salt: bytes, held: list[ChunkId]
    ) -> list[Access]:
        keys = PrefixKeys(self._cache, tokens, salt, self._model_id, version=2)
        frames = _core.frames_of(sequence)
        stored_frames = self._get_frames(keys)
        if stored_frames and stored_frames != frames:
            # Another publisher may have these tokens and more, which these frames would hide.
            others = self._find(held, keys.of_chunks(stored_frames), stop_at_miss=False)
            if others == held:
                return ["find"]
        key_of = keys.of_chunks(frames)
        damaged = self._store._damaged
        stored = self._find(held, key_of, stop_at_miss=False)
        intact = {chunk for chunk in stored if key_of(chunk).name not in damaged}
        batches = list(self._batches([chunk for chunk in held if chunk not in intact]))
        for batch in batches:
            exported = []
            for chunk in batch:
                key = key_of(chunk)
                data = _core.export_chunk(self._cache, sequence, *chunk, key.digest, keys.header)
                exported.append((key, data))
            self._store._ask(methodcaller("put", exported), "write")
            damaged.difference_update([key.name for key, _ in exported])
        if frames and (batches or stored_frames != frames or not self._has_frames(keys)):
            entries = [
                (key, keys.header + frames_entry.pack(key, frames)) for key in keys.of_frames()
            ]
            self._store._ask(methodcaller("put", entries), "write")
            return ["find", "write"]
        return ["find", "write"] if batches else ["find"]

    def _has_frames(self, keys: PrefixKeys) -> bool:
        return all(self._store._ask(methodcaller("has", keys.of_frames()), "find"))

    def _get_frames(self, keys: PrefixKeys) -> bytes | None:
        """The frames of the prefix's longest part in the store. Only kv4 has any bytes of them."""
        size = _core.frames_size(self._cache)
        if size == 0:
            return b""
        candidates = keys.of_frames()
        is_stored = self._store._ask(methodcaller("has", candidates), "find")
        stored = list(itertools.compress(candidates, is_stored))
        for key in stored:
            max_bytes = len(keys.header) + frames_entry.HEADER_BYTES + size + 1
            (entry,) = self._store._ask(methodcaller("get", [key], max_bytes), "read")
            if entry is not None:
                entry = without_header(entry, keys.header)
                return frames_entry.unpack(key, entry, size) or self._remove_and_fail(stored)
        return None

    def _start_reading(
        self, batch: list[ChunkId], key_of: KeyOf, header: bytes
    ) -> Callable[[], list[Chunk | None]]:
        keys = [key_of(chunk) for chunk in batch]
        # One more byte is read than a chunk should have, so that one that is too long shows.
        max_bytes = 1 + len(header) + max(_core.chunk_bytes(self._cache, *chunk) for chunk in batch)
        return self._store._start(lambda backend: backend.get(keys, max_bytes), "read")

    def _get_from_each_source(self, tokens: Array, salt: bytes) -> list[Access]:
        accesses: list[Access] = []
        for model_id, version in self._sources:
            lacking = _core.lacking_chunks(self._cache, tokens, salt, b"")
            if not lacking:
                continue
            keys = PrefixKeys(self._cache, tokens, salt, model_id, version)
            frames = self._get_frames(keys)
            if frames is None:
                accesses.append("find")
                continue
            if frames:  # Only the blocks in memory that have these frames count.
                lacking = _core.lacking_chunks(self._cache, tokens, salt, frames)
            if lacking:
                accesses += self._get(tokens, salt, frames, lacking, keys)
        return accesses

    def _get(
        self, tokens: Array, salt: bytes, frames: bytes, lacking: list[ChunkId], keys: PrefixKeys
    ) -> list[Access]:
        key_of = keys.of_chunks(frames)
        # If asking about chunks renews them, the marks are read first, so that deleted chunks still
        # age. Otherwise they are read only after a hit, which saves a request for each miss.
        asking_renews = self._store._backend.evicts_by_use
        if asking_renews and self._was_deleted(keys):
            return ["find"]
        offered = self._find(lacking, key_of, stop_at_miss=True)
        if offered and not asking_renews and self._was_deleted(keys):
            return ["find"]
        if offered and asking_renews:
            # The start of the prefix is in memory, and is not read. Asking about it counts as a
            # use, without which the store would evict it before what follows it.
            first_lacking_index = lacking[0][0]
            groups = {group for _, group in lacking}
            in_memory = list(itertools.product(range(first_lacking_index), groups))
            self._find(in_memory, key_of, stop_at_miss=False)

        wanted = _core.wanted_chunks(self._cache, tokens, salt, frames, offered)
        batches = list(self._batches(wanted))
        if not batches:
            return ["find"]
        wait_for_batch = self._start_reading(batches[0], key_of, keys.header)
        for batch, next_batch in zip(batches, [*batches[1:], None], strict=True):
            received = zip(batch, wait_for_batch(), strict=True)
            found = {chunk: data for chunk, data in received if data is not None}
            if next_batch is not None:  # it is read while this batch is copied into the cache
                wait_for_batch = self._start_reading(next_batch, key_of, keys.header)
            digests = [key_of(chunk).digest for chunk in found]
            bodies = [without_header(data, keys.header) for data in found.values()]
            contents = [from_dlpack(np.frombuffer(body, np.uint8)) for body in bodies]
            try:
                damaged = _core.import_chunks(
                    self._cache, tokens, salt, frames, list(found), digests, contents
                )
            except _core.CacheFullError:
                break
            if damaged:
                self._remove_and_fail([key_of(chunk) for chunk in damaged])
            if len(found) < len(batch):  # the store has evicted some meanwhile
                break
        return ["find", "read"]

    def _was_deleted(self, keys: PrefixKeys) -> bool:
        marks = keys.of_marks()
        return bool(marks) and any(self._store._ask(methodcaller("has", marks), "find"))

    def _remove_and_fail(self, damaged: list[Key]) -> NoReturn:
        """Damaged chunks are removed, so that the next `publish` replaces them."""
        reason = f"{len(damaged)} of its chunks are damaged"
        try:
            self._store._ask(lambda backend: backend.delete(damaged), "write")
        except StoreFailure as error:
            self._store._damaged.update(key.name for key in damaged)
            raise StoreFailure("write", f"{reason}, and cannot be removed: {error}") from None
        raise StoreFailure("read", f"{reason}, and were removed")
