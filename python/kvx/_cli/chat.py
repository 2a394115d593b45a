"""kvx chat: the arguments, and the terminal."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from .. import inspect
from . import arguments
from .errors import UserError, as_user_errors

DEFAULT_WINDOW = 8192
# The options that a saved conversation remembers, under "chat.NAME" in its metadata.
REMEMBERED = "model", "system", "framework", "dtype"


def add_command(commands: Any) -> None:
    summary = "Talk with a model in the terminal, for as long as you like."
    parser = commands.add_parser("chat", help=summary, description=summary)
    parser.add_argument(
        "--model", metavar="NAME_OR_FOLDER", help=f"default: {arguments.DEFAULT_MODEL}"
    )
    parser.add_argument(
        "--system", metavar="TEXT", help="instructions, which the model never loses"
    )
    arguments.add_format(parser)
    arguments.add_memory_limit(parser, "the cache's, as in 200MiB. The window is chosen to fit")
    parser.add_argument(
        "--resume", metavar="FILE", help="go on from this file if it exists, and save to it"
    )
    parser.add_argument(
        "--window",
        type=arguments.count,
        metavar="N",
        help=f"the tokens that the model sees (default: its context, up to {DEFAULT_WINDOW})",
    )
    arguments.add_count(parser, "--max-new-tokens", 1024, "of one answer")
    arguments.add_dtype(parser, None, "float32 on a CPU; on a GPU, the model's own")
    arguments.add_framework(parser, None)
    arguments.add_device(parser, "cpu, but where MLX computes for --framework mlx")
    parser.set_defaults(run=run)


def _take_saved_options(options: argparse.Namespace) -> None:
    with as_user_errors(ValueError):
        metadata = inspect(options.resume, verify=False).metadata
    if "chat.version" not in metadata:
        raise UserError(f"{options.resume} is a snapshot, but of no chat. Name another file.")
    if metadata["chat.version"] != "1":
        raise UserError(f"{options.resume} is from a later kvx. Upgrade kvx.")
    if options.system not in (None, metadata.get("chat.system")):
        raise UserError(f"{options.resume} has another system prompt. Leave out --system.")
    for name in REMEMBERED:
        if getattr(options, name) is None:
            setattr(options, name, metadata.get(f"chat.{name}"))


def _check_options(options: argparse.Namespace) -> None:
    """Fills in those that are not given, before the slow imports."""
    options.is_resumed = options.resume is not None and os.path.lexists(options.resume)
    if options.is_resumed:
        _take_saved_options(options)
    elif options.resume is not None:
        folder = os.path.dirname(options.resume) or "."
        if not options.resume or not os.access(f"{folder}/.", os.W_OK):
            raise UserError(f"cannot save to {options.resume!r}. Name a file in a folder of yours.")
    options.model = options.model or arguments.DEFAULT_MODEL
    if os.path.isdir(options.model):
        options.model = os.path.abspath(options.model)
    options.framework = "mlx" if options.framework == "mlx" else "transformers"
    try:
        f"{options.system}{options.model}".encode()
    except UnicodeEncodeError:
        raise UserError("an argument is not valid UTF-8. Check the terminal's encoding.") from None


def _messages() -> Iterator[str]:
    """Each line of the standard input that is not blank."""
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # With it, `input` edits lines.
        print("Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        try:
            line = input("> " if is_terminal else "").strip()
        except EOFError:
            return
        if line:
            yield line


@contextlib.contextmanager
def _noting_ctrl_c() -> Iterator[threading.Event]:
    """Ctrl-C only sets the event, so that it never cuts a forward pass or a save short."""
    pressed = threading.Event()
    former = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, former)


def run(options: argparse.Namespace) -> None:
    _check_options(options)
    with as_user_errors(ImportError, ValueError):
        runner = importlib.import_module(f"{__package__}.run_{options.framework}")
        from .conversation import Conversation

        conversation = Conversation(runner.load_for_chat(options), options)
    # A terminal's encoding may lack a character of the answer.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    for message in _messages():
        with _noting_ctrl_c() as pressed:
            for text in conversation.answer(message, pressed):
                print(text, end="", flush=True)
            if options.resume is not None:
                conversation.save()
        print(flush=True)
