"""The kvx command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from .. import CacheFullError, DeviceError, __version__
from . import bench, check, generate
from .errors import UserError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="kvx", description="A fast and compact KV cache.")
    parser.add_argument("--version", action="version", version=f"kvx {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in generate, check, bench:
        command.add_command(commands)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (UserError, CacheFullError, DeviceError) as error:
        print(f"kvx: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has all it wants. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
