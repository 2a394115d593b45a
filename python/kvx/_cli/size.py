"""kvx size: how large a model's cache is in each format."""

from __future__ import annotations

import argparse
from typing import Any

from .. import _core
from .._bench.tables import print_table
from . import arguments, models
from .errors import UserError, as_user_errors
from .text import size_text


def add_command(commands: Any) -> None:
    summary = "Show how large a model's cache is in each format, from its config alone."
    parser = commands.add_parser("size", help=summary, description=summary)
    parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    parser.add_argument(
        "--tokens", type=arguments.count, metavar="N", help="such as 128k (default: its context)"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    with as_user_errors(ModuleNotFoundError):
        from ..transformers import Cache
    from transformers import AutoConfig

    config = models.load(AutoConfig.from_pretrained, options.model)
    try:
        context = models.causal_context(config, options.model)
        layers = Cache(config)._batch.model_cache.layout.layers
    except (AttributeError, ValueError) as error:
        raise UserError(f"{options.model} has no cache that kvx can hold: {error}") from None
    tokens = options.tokens or context
    if not tokens:
        raise UserError(f"{options.model} states no context length. Give --tokens.")

    rows = []
    for format in _core.format_names():
        try:
            model_cache = Cache(config, format=format)._batch.model_cache
        except ValueError:
            rows.append([format, "-", "its head size does not fit"])
            continue
        total = _core.steady_bytes(model_cache.cache._native, tokens)
        rows.append([format, size_text(total / tokens), size_text(total)])
    title = f"{options.model}: {tokens:,} tokens in {len(layers)} layers"
    if windowed := sum(1 for layer in layers if layer.window):
        title += f", {windowed} with a window"
    print_table(title, ("format", "a token", "cache"), rows)
    if context and tokens > context:
        print(f"\nThe model's own context is {context:,} tokens.")
