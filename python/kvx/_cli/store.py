"""kvx store: list, remove and prune what a prefix store holds."""

from __future__ import annotations

import argparse
import os
import warnings
from typing import Any

from .. import PrefixStore, StoreEntry, _options
from .._bench.tables import print_table
from .._stores.folder import Folder
from .._stores.names import Owner
from . import arguments
from .errors import UserError, as_user_errors
from .text import printable

_SHOWN_HASH_DIGITS = 12


def add_command(commands: Any) -> None:
    summary = "List, remove or prune the prefixes in a store."
    parser = commands.add_parser("store", help=summary, description=summary)
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def add_action(name: str, act: Any, summary: str) -> Any:
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("location", metavar="FOLDER_OR_URL")
        action.add_argument(
            "--timeout", type=_duration, default=60.0, metavar="TIME", help="for each answer (60s)"
        )
        action.set_defaults(run=run, act=act, ttl=None, size_limit=None)
        return action

    listing = add_action("ls", _list, "Show what each model has under each salt.")
    removal = add_action("rm", _remove, "Remove the prefixes of a model, of a salt, or of both.")
    for action in listing, removal:
        action.add_argument("--model-id", metavar="ID", help="as ls shows it")
        action.add_argument("--salt", metavar="TEXT", help='"" stands for no salt')
    whole = removal.add_mutually_exclusive_group()
    whole.add_argument(
        "--format-1",
        action="store_true",
        help="what kvx 0.1.0 stored, which names no model or salt",
    )
    whole.add_argument("--all", action="store_true", help="everything")
    pruning = add_action("prune", _prune, "Remove unfinished files, and prefixes that are too old.")
    pruning.add_argument(
        "--ttl",
        type=_duration,
        metavar="TIME",
        help="remove prefixes that were not used for this long, such as 30d",
    )
    pruning.add_argument(
        "--size-limit",
        type=arguments.byte_count,
        metavar="SIZE",
        help="for a folder: the least recently used beyond this, as in 2GiB",
    )


def _duration(text: str) -> float:
    try:
        return _options.seconds("it", text, "")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix(": ")) from None


def open_store(location: str, **options: Any) -> PrefixStore:
    """Unlike a cache, a command takes a missing folder for a mistake."""
    with as_user_errors(ImportError, ValueError):
        store = PrefixStore(location, **options)
    if isinstance(store._backend, Folder) and not os.path.isdir(store._backend.path):
        raise UserError(f"{printable(location)} is no folder. Name that of a prefix store.")
    return store


def run(options: argparse.Namespace) -> None:
    store = open_store(
        options.location, timeout=options.timeout, ttl=options.ttl, size_limit=options.size_limit
    )
    options.act(store, options)


def _row(entry: StoreEntry) -> list[str]:
    last_used = f"{entry.last_used.astimezone():%Y-%m-%d %H:%M}" if entry.last_used else "unknown"
    if entry.version == 1:
        owner = ["unknown (format 1)", "unknown"]
    elif entry.salt_hash == Owner.of(None, b"").salt:
        owner = [printable(entry.model_id or "unknown"), "none"]
    else:
        owner = [printable(entry.model_id or "unknown"), str(entry.salt_hash)[:_SHOWN_HASH_DIGITS]]
    return [*owner, f"{entry.chunks:,}", f"{entry.bytes:,}", last_used]


def print_entries(store: PrefixStore, model_id: str | None = None, salt: str | None = None) -> None:
    with as_user_errors(OSError):
        entries = store.entries()
    if model_id is not None:
        entries = [entry for entry in entries if entry.model_id == model_id]
    if salt is not None:
        salt_hash = Owner.of(None, os.fsencode(salt)).salt
        entries = [entry for entry in entries if entry.salt_hash == salt_hash]
    chunks = sum(entry.chunks for entry in entries)
    title = f"{chunks:,} chunks, {sum(entry.bytes for entry in entries):,} bytes"
    if entries:
        headings = "model id", "salt's hash", "chunks", "bytes", "last used"
        print_table(title, headings, [_row(entry) for entry in entries])
    else:
        print(title)


def _list(store: PrefixStore, options: argparse.Namespace) -> None:
    print_entries(store, options.model_id, options.salt)


def _remove(store: PrefixStore, options: argparse.Namespace) -> None:
    chosen: dict[str, Any] = {}
    if options.model_id is not None:
        chosen["model_id"] = options.model_id
    if options.salt is not None:
        chosen["salt"] = os.fsencode(options.salt)
    if bool(chosen) == (options.all or options.format_1):
        raise UserError("give --model-id, --salt or both, or else one of --format-1 and --all.")
    if options.format_1:
        chosen["model_id"] = None
    with as_user_errors(OSError):
        freed = store.delete(**chosen)
    print(f"freed {freed:,} bytes")


def _prune(store: PrefixStore, options: argparse.Namespace) -> None:
    with as_user_errors(OSError), store._contents("prune") as contents:
        freed = contents.prune(store._ttl_ns, options.size_limit)
        undated = options.ttl and sum(x.last_used_ns is None for x in contents.chunks())
    if undated:
        message = f"{undated:,} chunks stay, as the store cannot tell how old they are."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    print(f"freed {freed:,} bytes")
