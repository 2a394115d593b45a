"""The names of a prefix's entries in a store. docs/storage-formats.md describes them."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable

import numpy as np

from .. import _core
from .._core import Array
from .backend import Key
from .envelope import Envelope
from .names import Owner

ChunkId = tuple[int, int]  # the chunk's index in the prefix, and its group of layers
KeyOf = Callable[[ChunkId], Key]


class PrefixKeys:
    """A chain of hashes, so that a chunk's key depends on all the tokens up to its end.

    Attributes:
        header: What each entry starts with, in that version of the format.
    """

    def __init__(
        self, cache: _core.Cache, tokens: Array, salt: bytes, model_id: str, version: int
    ) -> None:
        self._owner = Owner.of(model_id, salt)
        self._version = version
        self.header = Envelope.now(model_id, str(self._owner.salt)).pack() if version == 2 else b""
        size = _core.chunk_tokens(cache)
        identity = dict(_core.identity(cache)) | {"model_id": model_id}
        root = json.dumps(["kvx-chunks-1", size, salt.hex(), list(identity.items())])
        ids = np.asarray(tokens)
        self._chain = [hashlib.sha256(root.encode()).digest()]
        for start in range(0, len(ids) - size + 1, size):
            link = self._chain[-1] + ids[start : start + size].tobytes()
            self._chain.append(hashlib.sha256(link).digest())
        self._now = time.time_ns()

    def of_chunks(self, frames: bytes) -> KeyOf:
        """Chunks that were encoded with other frames have other keys, and so never join these."""
        suffix = hashlib.sha256(frames).digest() if frames else b""
        return lambda chunk: self._key(chunk[0], chunk[1].to_bytes(4, "little") + suffix)

    def of_frames(self) -> list[Key]:
        """The frames are filed at each power of 2 of chunks. The deepest comes first."""
        chunks = len(self._chain) - 1
        return [self._key(2**bit - 1, b"frames") for bit in reversed(range(chunks.bit_length()))]

    def of_marks(self) -> list[Key]:
        """If any of these exists, the prefix was deleted, though its chunks are there."""
        if self._version == 2:
            return []
        model, salt = self._owner
        owners = Owner(model, salt), Owner(model, None), Owner(None, salt)
        return [Key(owner.mark_name(), self._now) for owner in owners]

    def _key(self, index: int, suffix: bytes) -> Key:
        digest = hashlib.sha256(self._chain[index + 1] + suffix).digest()
        name = self._owner.chunk_name(digest) if self._version == 2 else digest.hex()
        return Key(name, recency=self._now - 1000 * index)
