"""kvx generate: the arguments. They are checked before the slow imports."""

from __future__ import annotations

import argparse
from typing import Any

from .. import _core
from .errors import UserError
from .text import read_text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _format(name: str) -> str:
    try:
        return _core.format_name(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, 1 or more")
    return int(text)


def add_command(commands: Any) -> None:
    summary = "Answer a prompt with a transformers model whose cache is kvx."
    parser = commands.add_parser("generate", help=summary, description=summary)
    parser.add_argument("prompt", nargs="?", metavar="PROMPT")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, metavar="NAME_OR_FOLDER", help="default: %(default)s"
    )
    parser.add_argument(
        "--format",
        type=_format,
        metavar="F",
        help="the cache's: float32, float16, bfloat16, int8, fp8, q8_0 or q4_0 (default: --dtype)",
    )
    parser.add_argument(
        "--prompt-file", metavar="FILE", help="text that goes before PROMPT; - is standard input"
    )
    parser.add_argument(
        "--max-new-tokens", type=_count, default=128, metavar="N", help="default: %(default)s"
    )
    parser.add_argument(
        "--dtype",
        type=_format,
        default="float32",
        choices=("float32", "float16", "bfloat16"),
        help="what the model computes in (default: %(default)s, the fastest on most CPUs)",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    parts = [] if options.prompt_file is None else [read_text(options.prompt_file).rstrip("\n")]
    prompt = "\n\n".join(part for part in (*parts, options.prompt) if part)
    if not prompt.strip():
        raise UserError("the prompt is empty. Give PROMPT, --prompt-file FILE, or both.")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise UserError("PROMPT is not valid UTF-8. Check the terminal's encoding.") from None
    try:
        from . import model
    except ModuleNotFoundError as error:
        raise UserError(str(error)) from None
    model.answer(prompt, options)
