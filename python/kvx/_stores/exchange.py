"""Chunks between one cache and its store. docs/storage-formats.md describes the keys."""

from __future__ import annotations

import hashlib
import itertools
import json
import time
from collections.abc import Callable, Iterator

import numpy as np

from .. import _core
from .._core import Array
from .._frameworks import from_dlpack
from .backend import Chunks, Key
from .store import PrefixStore, StoreFailure

ChunkId = tuple[int, int]  # its index, and its group of layers

_BATCH_BYTES = 16 << 20
_BATCH_CHUNKS = 256
_FIRST_QUESTIONS = 16  # few, as a miss is common, and costs an object store a request for each


class Exchange:
    def __init__(self, cache: _core.Cache, store: PrefixStore) -> None:
        self._cache = cache
        self._store = store

    def _keys(self, tokens: Array, salt: bytes) -> Callable[[ChunkId], Key]:
        size = _core.chunk_tokens(self._cache)
        root = json.dumps(["kvx-chunks-1", size, salt.hex(), _core.identity(self._cache)])
        chain, ids = [hashlib.sha256(root.encode()).digest()], np.asarray(tokens)
        for start in range(0, len(ids) - size + 1, size):
            chain.append(hashlib.sha256(chain[-1] + ids[start : start + size].tobytes()).digest())
        now = time.time_ns()

        def key(chunk: ChunkId) -> Key:
            index, group = chunk
            digest = hashlib.sha256(chain[index + 1] + group.to_bytes(4, "little")).digest()
            return Key(digest, now - 1000 * index)

        return key

    def _batches(self, chunks: list[ChunkId]) -> Iterator[list[ChunkId]]:
        batch: list[ChunkId] = []
        size = 0
        for chunk in chunks:
            own = _core.chunk_bytes(self._cache, *chunk)
            if batch and (size + own > _BATCH_BYTES or len(batch) == _BATCH_CHUNKS):
                yield batch
                batch, size = [], 0
            batch.append(chunk)
            size += own
        if batch:
            yield batch

    def _stored(
        self, chunks: list[ChunkId], key: Callable[[ChunkId], Key], *, past_a_miss: bool
    ) -> list[ChunkId]:
        stored: list[ChunkId] = []
        start, count = 0, _BATCH_CHUNKS if past_a_miss else _FIRST_QUESTIONS
        while asked := chunks[start : start + count]:
            answers = self._store._start(lambda store: store.has([key(x) for x in asked]))()
            for chunk, found in zip(asked, answers, strict=True):
                if found:
                    stored.append(chunk)
                elif not past_a_miss and _core.is_required(self._cache, *chunk):
                    return stored
            start, count = start + count, _BATCH_CHUNKS
        return stored

    def _guarded(self, operation: str, exchange: Callable[[], None]) -> None:
        try:
            exchange()
            failure = None
        except StoreFailure as error:
            failure = str(error)
        self._store._report(operation, failure)

    def publish(self, sequence: _core.Sequence, tokens: Array, salt: bytes) -> None:
        frozen = sequence.fork()  # another thread may go on with the sequence
        try:
            if held := _core.held_chunks(frozen, tokens):
                self._guarded("publish", lambda: self._put(frozen, held, self._keys(tokens, salt)))
        finally:
            frozen.free()  # a failure's traceback would hold it until the next garbage collection

    def _put(
        self, sequence: _core.Sequence, held: list[ChunkId], key: Callable[[ChunkId], Key]
    ) -> None:
        stored = set(self._stored(held, key, past_a_miss=True))
        for batch in self._batches([chunk for chunk in held if chunk not in stored]):
            chunks = [
                (own := key(x), _core.export_chunk(self._cache, sequence, *x, own.digest))
                for x in batch
            ]
            self._store._start(lambda store, chunks=chunks: store.put(chunks))()  # type: ignore[misc]

    def fetch(self, tokens: Array, salt: bytes) -> None:
        """Brings into memory what a match can use."""
        if lacking := _core.lacking_chunks(self._cache, tokens, salt):
            self._guarded("match", lambda: self._get(tokens, salt, lacking))

    def _request(self, batch: list[ChunkId], keys: list[Key]) -> Callable[[], Chunks]:
        most = 1 + max(_core.chunk_bytes(self._cache, *chunk) for chunk in batch)
        return self._store._start(lambda store: store.get(keys, most))

    def _get(self, tokens: Array, salt: bytes, lacking: list[ChunkId]) -> None:
        key = self._keys(tokens, salt)
        offered = self._stored(lacking, key, past_a_miss=False)
        if offered and self._store._backend.evicts_by_use:
            # Or the start, which is in memory, would be evicted before what follows it.
            start = itertools.product(range(lacking[0][0]), {group for _, group in lacking})
            self._stored(list(start), key, past_a_miss=True)
        batches = list(self._batches(_core.wanted_chunks(self._cache, tokens, salt, offered)))
        requests = (self._request(batch, [key(x) for x in batch]) for batch in batches)
        pending = next(requests, None)
        for batch in batches:
            assert pending is not None
            found = {
                x: chunk for x, chunk in zip(batch, pending(), strict=True) if chunk is not None
            }
            pending = next(requests, None)  # it runs while this batch is copied
            digests = [key(chunk).digest for chunk in found]
            contents = [from_dlpack(np.frombuffer(chunk, np.uint8)) for chunk in found.values()]
            try:
                damaged = _core.import_chunks(
                    self._cache, tokens, salt, list(found), digests, contents
                )
            except _core.CacheFullError:
                return
            if damaged:
                self._drop([key(chunk) for chunk in damaged])
            if len(found) < len(batch):  # evicted meanwhile
                return

    def _drop(self, damaged: list[Key]) -> None:
        """So that the next `publish` replaces them."""
        try:
            self._store._start(lambda store: store.delete(damaged))()
            outcome = "were removed"
        except StoreFailure as error:
            outcome = f"cannot be removed: {error}"
        raise StoreFailure(f"{len(damaged)} of its chunks are damaged, and {outcome}")
