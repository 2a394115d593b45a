"""kvx serve: mlx-lm's own server, on a pool."""

from __future__ import annotations

import argparse
from typing import Any

from .. import PrefixStore
from . import arguments
from .errors import UserError, as_user_errors

# The server's flags for its own caches, each with kvx's for the same job.
_REPLACED_FLAGS = {
    "--kv-bits": "--format",
    "--prompt-cache-size": "--memory-limit",
    "--prompt-cache-bytes": "--memory-limit",
}


def add_command(commands: Any) -> None:
    summary = "Start mlx-lm's own server, with one kvx pool for all its requests."
    usage = "kvx serve [--format F] [--memory-limit SIZE] [--prefix-store S] -- [ARGUMENT ...]"
    parser = commands.add_parser("serve", help=summary, description=summary, usage=usage)
    parser.add_argument(
        "--format", type=arguments.formats, metavar="F", help="default: the model's dtype"
    )
    arguments.add_memory_limit(parser, "the pool's, as in 2GiB")
    parser.add_argument(
        "--prefix-store", metavar="FOLDER_OR_URL", help="keeps prefixes for other processes"
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="those of mlx_lm.server")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    server_arguments = arguments.after_dashes(options.arguments)
    for argument in server_arguments:
        flag = argument.partition("=")[0]
        if flag in _REPLACED_FLAGS:
            raise UserError(
                f"{flag} is for mlx-lm's caches. Give {_REPLACED_FLAGS[flag]} before --."
            )
    pool_options = {"memory_limit": options.memory_limit}
    if options.format is not None:
        pool_options |= options.format.options
    with as_user_errors(ImportError, ValueError):
        if options.prefix_store is not None:
            pool_options["prefix_store"] = PrefixStore(options.prefix_store)
        from ..mlx_lm._server import serve
    serve(server_arguments, pool_options)
