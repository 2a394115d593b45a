"""kvx inspect: what a snapshot holds."""

from __future__ import annotations

import argparse
from typing import Any

from .. import inspect
from .errors import as_user_errors


def add_command(commands: Any) -> None:
    summary = "Describe a snapshot, and verify its checksums."
    parser = commands.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("file", metavar="FILE")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    with as_user_errors(ValueError):
        snapshot = inspect(options.file)
    with_ids = "without" if snapshot.tokens is None else "with"
    shown_already = "kvx_snapshot", "length", "model_id"
    lines = {
        "version": snapshot.metadata["kvx_snapshot"],
        "size": f"{snapshot.file_bytes:,} bytes",
        "tokens": f"{snapshot.length:,}, {with_ids} ids",
        "model_id": snapshot.model_id or "none",
        **{name: value for name, value in snapshot.metadata.items() if name not in shown_already},
        "checksums": "all match",
    }
    for name, value in lines.items():
        print(_printable(f"{name + ':':<14} {value}"))


def _printable(line: str) -> str:
    """Escape a line that has control characters, so that a file cannot steer the terminal."""
    return line if line.isprintable() else ascii(line)[1:-1]
