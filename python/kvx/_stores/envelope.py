"""The header that format 2 puts before a chunk of format 1, or before an entry of frames."""

from __future__ import annotations

import struct
import time
from typing import NamedTuple

from .backend import Chunk

MAGIC = b"kvxchnk2"
_FIXED = struct.Struct("<8sQ16sQ")  # the magic, the time, the salt's hash, the model id's length
TIME_END = 16
MOST_BYTES = _FIXED.size + 4096


class Envelope(NamedTuple):
    model_id: str
    salt_hash: str
    written_ns: int

    @classmethod
    def now(cls, model_id: str, salt_hash: str) -> Envelope:
        return cls(model_id, salt_hash, time.time_ns())

    @classmethod
    def read(cls, chunk: Chunk) -> Envelope | None:
        """That at the start of these bytes, or None if they have none."""
        try:
            magic, written_ns, salt_hash, length = _FIXED.unpack_from(chunk)
            model_id = bytes(chunk[_FIXED.size : _FIXED.size + length])
            is_whole = magic == MAGIC and len(model_id) == length
            return cls(model_id.decode(), salt_hash.hex(), written_ns) if is_whole else None
        except (struct.error, UnicodeDecodeError):
            return None

    def pack(self) -> bytes:
        """Zeros pad it, so that the chunk after it is aligned."""
        model_id = self.model_id.encode()
        fixed = _FIXED.pack(MAGIC, self.written_ns, bytes.fromhex(self.salt_hash), len(model_id))
        return fixed + model_id + bytes(-len(model_id) % 8)


def written_ns(start: bytes) -> int | None:
    """The time in a chunk's first TIME_END bytes, if it is of format 2."""
    return (
        int.from_bytes(start[len(MAGIC) : TIME_END], "little") if start.startswith(MAGIC) else None
    )


def without_header(chunk: Chunk, header: bytes) -> memoryview:
    """What follows a header that is this one but for its time. After any other, nothing does."""
    view = memoryview(chunk)
    if not header:
        return view
    is_intact = view[: len(MAGIC)] == MAGIC and view[TIME_END : len(header)] == header[TIME_END:]
    return view[len(header) :] if is_intact else view[:0]
