"""The entry that tells a match which frames a prefix's kv4 chunks were encoded with."""

from __future__ import annotations

import hashlib

from .backend import Chunk, Key

MAGIC = b"kvxfram1"
HEADER_BYTES = len(MAGIC) + 2 * hashlib.sha256().digest_size


def pack(key: Key, frames: bytes) -> bytes:
    return MAGIC + key.digest + hashlib.sha256(frames).digest() + frames


def unpack(key: Key, entry: Chunk, size: int) -> bytes | None:
    """The frames, or None if the entry is damaged."""
    frames = bytes(entry[HEADER_BYTES:])
    return frames if len(frames) == size and pack(key, frames) == entry else None
