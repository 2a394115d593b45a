"""kvx run: a ggml program, with the plug-in loaded."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

from .. import get_plugin
from . import launcher
from .errors import UserError, as_user_errors


def add_command(commands: Any) -> None:
    summary = "Run llama.cpp, whisper.cpp or another ggml program with kvx's attention on the CPU."
    usage = "kvx run [--try] [--verbose] -- PROGRAM [ARGUMENT ...]"
    parser = commands.add_parser("run", help=summary, description=summary, usage=usage)
    parser.add_argument(
        "--try",
        dest="tries",
        action="store_true",
        help="also serve a ggml release that kvx was not tested with, if it passes kvx's checks",
    )
    parser.add_argument(
        "--verbose", action="store_true", help="count the attention nodes that kvx served"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        raise UserError("there is no program to run. Try: kvx run -- llama-server -m model.gguf")
    with as_user_errors(FileNotFoundError):
        plugin = get_plugin("ggml")
    if options.tries:
        os.environ["KVX_GGML_TRY"] = "1"
    if options.verbose:
        os.environ["KVX_GGML_VERBOSE"] = "1"
    # A bare interpreter does the waiting. It holds little memory, and has none of numpy's threads,
    # which would take some of the signals.
    os.execv(sys.executable, [sys.executable, "-I", "-S", launcher.__file__, plugin, *command])
