"""The kvx command. Each subcommand is a module with `add_command` and `run`."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from .. import CacheFullError, DeviceError, SnapshotError, __version__
from .._bench.case import MeasurementError
from . import bench, chat, check, generate, inspect, quality, run, serve, size, store
from .errors import UserError


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvx", description="A fast and compact KV cache.")
    parser.add_argument("--version", action="version", version=f"kvx {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in run, generate, chat, serve, size, quality, inspect, store, check, bench:
        command.add_command(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = build_parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            options.run(options)
    except (UserError, MeasurementError, CacheFullError, DeviceError, SnapshotError) as error:
        print(f"kvx: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has all it wants. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0
