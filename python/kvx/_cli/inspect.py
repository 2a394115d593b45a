"""kvx inspect: what a snapshot, a chunk or a store holds."""

from __future__ import annotations

import argparse
import os
from typing import Any

from .. import inspect
from .._stores import description
from .errors import UserError, as_user_errors
from .store import open_store, print_entries
from .text import printable


def add_command(commands: Any) -> None:
    summary = "Describe a snapshot or a chunk, and verify its checksums. Or list a prefix store."
    parser = commands.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("file", metavar="FILE_OR_STORE")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    if _is_store(options.file):
        print_entries(open_store(options.file, timeout=60))
        return
    fields = _chunk_fields(options.file) or _snapshot_fields(options.file)
    for name, value in [*fields, ("checksums", "all match")]:
        print(printable(f"{name + ':':<14} {value}"))


def _is_store(name: str) -> bool:
    has_chunks = any(os.path.isdir(f"{name}/kvx-chunks-{version}") for version in (1, 2))
    return has_chunks or ("://" in name and not os.path.exists(name))


def _chunk_fields(name: str) -> list[tuple[str, str]] | None:
    """None for any other file. What cannot be read is left for `inspect` to explain."""
    if not os.path.isfile(name) or not os.access(name, os.R_OK):
        return None
    with as_user_errors(OSError), open(name, "rb") as file:
        magic = file.read(8)
        if magic not in description.MAGICS:
            return None
        fields = description.describe(magic + file.read())
    if fields is None:
        raise UserError(f"{printable(name)} is a damaged chunk. A match that needs it removes it.")
    return list(fields.items())


def _snapshot_fields(name: str) -> list[tuple[str, str]]:
    with as_user_errors(ValueError):
        snapshot = inspect(name)
    with_ids = "without" if snapshot.tokens is None else "with"
    shown_already = "kvx_snapshot", "length", "model_id"
    return [
        ("version", snapshot.metadata["kvx_snapshot"]),
        ("size", f"{snapshot.file_bytes:,} bytes"),
        ("tokens", f"{snapshot.length:,}, {with_ids} ids"),
        ("model_id", snapshot.model_id or "none"),
        *(field for field in snapshot.metadata.items() if field[0] not in shown_already),
    ]
