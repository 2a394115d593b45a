"""kvx.inspect."""

from __future__ import annotations

from dataclasses import dataclass, field

from . import _core
from ._arguments import Path, path_bytes


@dataclass(frozen=True, slots=True)
class Snapshot:
    """What a snapshot says of itself."""

    length: int
    model_id: str | None
    tokens: list[int] | None = field(repr=False)
    """The token ids, if `save` was given them."""
    file_bytes: int
    metadata: dict[str, str] = field(repr=False)
    """The version, the geometry and the formats."""


def inspect(path: Path, *, verify: bool = True) -> Snapshot:
    """Describe a snapshot without loading it. `verify` reads all of it, for its checksums."""
    size, metadata, tokens = _core.inspect(path_bytes("inspect", "path", path), bool(verify))
    return Snapshot(
        int(metadata["length"]), metadata.get("model_id") or None, tokens, size, metadata
    )
