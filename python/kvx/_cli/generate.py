"""kvx generate: the arguments. They are checked before the slow imports."""

from __future__ import annotations

import argparse
import importlib
from typing import Any

from .. import PrefixStore
from . import arguments
from .errors import UserError, as_user_errors
from .text import read_text


def add_command(commands: Any) -> None:
    summary = "Answer a prompt with a model whose cache is kvx."
    parser = commands.add_parser("generate", help=summary, description=summary)
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="what to ask the model")
    parser.add_argument(
        "--model",
        default=arguments.DEFAULT_MODEL,
        metavar="NAME_OR_FOLDER",
        help="default: %(default)s",
    )
    arguments.add_format(parser)
    parser.add_argument(
        "--sparse",
        type=arguments.sparse,
        metavar="sketch|ANCHOR:BUDGET",
        help="read only the tokens that matter (sketch), or a fixed number, as in quest:4096",
    )
    arguments.add_block_options(parser)
    arguments.add_precision(parser)
    parser.add_argument(
        "--prompt-file", metavar="FILE", help="text that goes before PROMPT; - is standard input"
    )
    arguments.add_count(parser, "--max-new-tokens", 128)
    arguments.add_dtype(
        parser, None, "float32, the fastest on most CPUs; on a GPU, the model's own"
    )
    arguments.add_framework(parser, "transformers")
    parser.add_argument(
        "--prefix-store",
        metavar="FOLDER_OR_URL",
        help="reuse the start of a prompt from here, and keep this one there",
    )
    arguments.add_memory_limit(parser, "the cache's, as in 2GiB")
    parser.add_argument("--spill-dir", metavar="FOLDER", help="for a cache past its memory limit")
    arguments.add_device(parser, "cpu, but where MLX computes for --framework mlx")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    prompt = _prompt(options)
    options.cache = _cache_options(options)
    with as_user_errors(ImportError, ValueError):
        if options.prefix_store is not None:
            options.prefix_store = PrefixStore(options.prefix_store)
        runner = importlib.import_module(f"{__package__}.run_{options.framework}")
    runner.answer(prompt, options)


def _prompt(options: argparse.Namespace) -> str:
    parts = [options.prompt]
    if options.prompt_file is not None:
        parts.insert(0, read_text(options.prompt_file).rstrip("\n"))
    prompt = "\n\n".join(part for part in parts if part)
    if not prompt.strip():
        raise UserError("the prompt is empty. Give PROMPT, --prompt-file FILE, or both.")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise UserError("PROMPT is not valid UTF-8. Check the terminal's encoding.") from None
    return prompt


def _cache_options(options: argparse.Namespace) -> dict[str, Any]:
    names = "device", "memory_limit", "spill_dir", "exact_tokens", "block_size", "precision"
    cache_options = {name: getattr(options, name) for name in names}
    if options.format and options.sparse and "key_format" in options.sparse.options:
        raise UserError(
            f"--format is given, and --sparse {options.sparse.name} has one too. Drop one."
        )
    for setting in options.format, options.sparse:
        if setting is not None:
            cache_options |= setting.options
    return cache_options
