"""The names of what a store holds. docs/storage-formats.md describes them.

A name in format 1 is a digest alone. In format 2 it also tells the model and the salt.
"""

from __future__ import annotations

import hashlib
import re
from typing import NamedTuple

# An adapter may add to a user's salt after this. The prefix is still that user's.
SALT_SEPARATOR = b"\0kvx:"

_TAG_DIGITS = 32
_DIGEST = "[0-9a-f]{64}"
_TAG = f"[0-9a-f]{{{_TAG_DIGITS}}}"
_MARK_ENDING = "-deleted"
NAME = re.compile(f"{_DIGEST}(?:-{_TAG}-{_TAG}|{_MARK_ENDING})?")
UNFINISHED_NAME = re.compile(rf"({NAME.pattern})\.[0-9a-f]{{16}}\.tmp")


def version_of(name: str) -> int:
    return 2 if "-" in name else 1


def is_mark(name: str) -> bool:
    """Whether the name is one from `Owner.mark_name`."""
    return name.endswith(_MARK_ENDING)


def is_chunk(name: str) -> bool:
    """For a name that is kvx's: whether it is neither a mark nor an unfinished file's."""
    return not name.endswith((_MARK_ENDING, ".tmp"))


def owner_part(chunk_name: str) -> str:
    """What the names of one owner's chunks have in common."""
    return chunk_name[64:]


def tenant_of(salt: bytes) -> bytes:
    return salt.partition(SALT_SEPARATOR)[0]


def _tag(kind: bytes, value: bytes) -> str:
    return hashlib.sha256(kind + value).hexdigest()[:_TAG_DIGITS]


class Owner(NamedTuple):
    """The hashes of a model id and of a salt. None stands for any."""

    model: str | None = None
    salt: str | None = None

    @classmethod
    def of(cls, model_id: str | None, salt: bytes | None) -> Owner:
        return cls(
            None if model_id is None else _tag(b"kvx-model:", model_id.encode()),
            None if salt is None else _tag(b"kvx-salt:", tenant_of(salt)),
        )

    @classmethod
    def in_name(cls, name: str) -> Owner:
        """That of a chunk, or of its unfinished file. Any other name tells none."""
        parts = name.partition(".")[0].split("-")
        return cls(*parts[1:]) if len(parts) == 3 else cls()

    def includes(self, other: Owner) -> bool:
        return self.model in (None, other.model) and self.salt in (None, other.salt)

    def chunk_name(self, digest: bytes) -> str:
        return f"{digest.hex()}-{self.model}-{self.salt}"

    def mark_name(self) -> str:
        """The name of the entry that makes this owner's chunks of format 1 miss."""
        text = f"kvx-deleted:{self.model or ''}-{self.salt or ''}"
        return hashlib.sha256(text.encode()).hexdigest() + _MARK_ENDING
