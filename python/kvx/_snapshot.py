"""kvx.inspect."""

from __future__ import annotations

from dataclasses import dataclass, field

from . import _core
from ._arguments import Path, path_bytes


@dataclass(frozen=True, slots=True)
class Snapshot:
    """What a snapshot says of itself.

    Attributes:
        length: The number of tokens.
        model_id: Whose keys and values these are, if the cache was told.
        tokens: The token ids, if `save` was given them.
        file_bytes: The size of the file.
        metadata: The version, the geometry and the formats, and any that `save` was given.
    """

    length: int
    model_id: str | None
    tokens: list[int] | None = field(repr=False)
    file_bytes: int
    metadata: dict[str, str] = field(repr=False)


def inspect(path: Path, *, verify: bool = True) -> Snapshot:
    """Describe a snapshot without loading it.

    Args:
        path: The snapshot's file.
        verify: Read all of it, and compare it with its checksums.

    Returns:
        The description.

    Raises:
        SnapshotError: The file cannot be read, is no snapshot or is damaged.
    """
    size, metadata, tokens = _core.inspect(path_bytes("inspect", "path", path), bool(verify))
    return Snapshot(
        length=int(metadata["length"]),
        model_id=metadata.get("model_id") or None,
        tokens=tokens,
        file_bytes=size,
        metadata=metadata,
    )
