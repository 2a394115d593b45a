"""kvx inspect."""

from __future__ import annotations

import argparse
from typing import Any

from .. import inspect
from .answering import refusals
from .text import size_text


def add_command(commands: Any) -> None:
    summary = "Describe a snapshot, and verify its checksums."
    parser = commands.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("file", metavar="FILE")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    with refusals():
        snapshot = inspect(options.file)
    fields = dict(snapshot.metadata)
    lines = {
        "version": fields.pop("kvx_snapshot"),
        "size": size_text(snapshot.file_bytes),
        "tokens": f"{snapshot.length:,}, {'without' if snapshot.tokens is None else 'with'} ids",
        "model_id": snapshot.model_id or "none",
        **{name: value for name, value in fields.items() if name not in ("length", "model_id")},
        "checksums": "all match",
    }
    for name, value in lines.items():
        line = f"{name + ':':<14} {value}"
        print(line if line.isprintable() else ascii(line)[1:-1])  # a file must not steer a terminal
