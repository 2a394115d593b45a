"""What one file of a store says of itself, for `kvx inspect`."""

from __future__ import annotations

import hashlib

from .. import _core
from . import envelope, frames

_CHUNK_MAGIC = b"kvxchnk1"
MAGICS = envelope.MAGIC, _CHUNK_MAGIC, frames.MAGIC
_KEY = slice(8, 40)
_CHECKSUM = slice(40, 48)


def describe(data: bytes) -> dict[str, str] | None:
    """The fields of bytes that start with one of MAGICS, or None if they are damaged."""
    fields = {"version": "1", "size": f"{len(data):,} bytes"}
    if header := envelope.Envelope.read(data):
        fields |= {"version": "2", "model_id": header.model_id, "salt's hash": header.salt_hash}
        data = data[len(header.pack()) :]
    if data.startswith(frames.MAGIC):
        kind = "the frames of a prefix"
        digest = hashlib.sha256(data[frames.HEADER_BYTES :]).digest()
        is_intact = data[_KEY.stop : frames.HEADER_BYTES] == digest
    else:
        kind = "a chunk of a prefix"
        checksum = _core.checksum(data[_CHECKSUM.stop :]).to_bytes(8, "little")
        is_intact = data.startswith(_CHUNK_MAGIC) and data[_CHECKSUM] == checksum
    return {"kind": kind, **fields, "key": data[_KEY].hex()} if is_intact else None
