"""kvx run: a ggml program, with the plug-in loaded."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from .. import get_plugin
from . import arguments, watcher
from .errors import UserError, as_user_errors

PRELOAD = "DYLD_INSERT_LIBRARIES" if sys.platform == "darwin" else "LD_PRELOAD"


def add_command(commands: Any) -> None:
    summary = "Run llama.cpp, whisper.cpp or another ggml program with kvx's attention on the CPU."
    usage = "kvx run [--try] [--verbose] [--precision P] -- PROGRAM [ARGUMENT ...]"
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
    arguments.add_precision(parser, "fast")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    parser.set_defaults(run=run)


def environment_with(plugin: str, folder: Path) -> dict[str, str]:
    """The environment in which ggml loads the plug-in, which reports to a file in `folder`."""
    environment = dict(os.environ)
    # The loader splits its list at spaces and colons, and has no way to quote them.
    if " " in plugin or ":" in plugin:
        link = folder / Path(plugin).name
        link.symlink_to(plugin)
        plugin = str(link)
    environment[PRELOAD] = ":".join(filter(None, [environment.get(PRELOAD), plugin]))
    if own_backend := environment.get("GGML_BACKEND_PATH"):
        environment.setdefault("KVX_GGML_NEXT_BACKEND", own_backend)
    environment["GGML_BACKEND_PATH"] = plugin
    environment["KVX_GGML_REPORT"] = str(folder / watcher.REPORT)
    return environment


def start_watcher(folder: Path) -> int:
    """Return the descriptor whose closing tells the watcher that the program has ended."""
    (folder / watcher.REPORT).touch()
    watched, held = os.pipe()
    # In a session of its own, it outlives the signals that end the program's group.
    command = [sys.executable, "-I", "-S", watcher.__file__, str(folder)]
    subprocess.run(command, stdin=watched, stdout=subprocess.DEVNULL, start_new_session=True)
    os.set_inheritable(held, True)
    return held


def run(options: argparse.Namespace) -> None:
    command = arguments.after_dashes(options.command)
    if not command or not command[0]:
        raise UserError("there is no program to run. Try: kvx run -- llama-server -m model.gguf")
    with as_user_errors(FileNotFoundError):
        plugin = get_plugin("ggml")
    folder = Path(tempfile.mkdtemp(prefix="kvx-run-"))
    environment = environment_with(plugin, folder)
    if options.tries:
        environment["KVX_GGML_TRY"] = "1"
    if options.verbose:
        environment["KVX_GGML_VERBOSE"] = "1"
    if options.precision:
        environment["KVX_PRECISION"] = options.precision
    held = start_watcher(folder)

    # The program takes this process's place. A parent that passed signals on would double those
    # that are sent to the whole group, and a second one makes llama.cpp stop at once.
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        os.write(held, b"!")
        print(f"kvx: cannot run {command[0]!r}: {error.strerror}.", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # as shells do
