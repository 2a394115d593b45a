"""The second part of kvx bench: a whole model, with kvx's cache and with mlx-lm's own."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..mlx_lm import make_prompt_cache  # first, as it explains a missing extra

# isort: split
import mlx_lm
from mlx_lm.models import cache as stock

from .._bench import mlx_model, timing
from .._bench.formats import bits_per_value
from .._bench.mlx_model import Generation
from .._bench.tables import print_table
from . import models
from .errors import as_user_errors
from .text import size_text

_REFERENCE = "KVCache"
_WARM_UP_TOKENS = 64


class _Contender(NamedTuple):
    make_cache: Callable[[], list[Any]]
    format: str | None = None
    """None for one of mlx-lm's."""
    kv_bits: int | None = None

    def start(self, model: Any, tokens: int) -> Generation:
        return Generation(model, self.make_cache(), tokens, self.kv_bits)


def run(options: argparse.Namespace, device: str, lengths: list[int]) -> None:
    if options.model:
        model, _ = models.load(mlx_lm.load, options.model)
    else:
        model = mlx_model.random_model()
    name = options.model or "A random model of Llama 3.2 1B's shape, with 4-bit weights"
    print(f"\n{name}, in mlx-lm's own loop. Each prompt is read once; tokens/s is a median.")
    field = _contenders(model, device, options)
    for tokens in lengths:
        _measure(model, field, tokens, options.rounds)


def _contenders(model: Any, device: str, options: argparse.Namespace) -> dict[str, _Contender]:
    """Those that can run the model. Each has done so once, which compiles its kernels."""
    make_stock = partial(stock.make_prompt_cache, model)
    field = {_REFERENCE: _Contender(make_stock)}
    for bits in 8, 4:
        field[f"QuantizedKVCache {bits}-bit"] = _Contender(make_stock, kv_bits=bits)
    for format in options.formats:
        settings = {"format": format, "precision": options.precision, "device": device}
        field[f"kvx {format}"] = _Contender(partial(make_prompt_cache, model, **settings), format)

    for name, contender in list(field.items()):
        if contender.kv_bits is None:
            with as_user_errors(ValueError):
                contender.start(model, _WARM_UP_TOKENS).take_turn()
            continue
        try:
            contender.start(model, _WARM_UP_TOKENS).take_turn()
        except (NotImplementedError, ValueError) as error:
            print(f"{name} is left out: {error}")
            del field[name]
    return field


def _measure(model: Any, field: dict[str, _Contender], tokens: int, rounds: int) -> None:
    title = f"A whole model after {tokens:,} tokens"
    runs: dict[str, Generation] = {}
    for name, contender in field.items():
        print(f"{title}: preparing {name}", file=sys.stderr, flush=True)
        runs[name] = contender.start(model, tokens)
        if contender.format:
            runs[name].check(name, runs[_REFERENCE], bits_per_value(contender.format))

    seconds = timing.race({name: run.take_turn for name, run in runs.items()}, rounds)
    peers = [name for name, contender in field.items() if not contender.format]
    fastest_peer = min(peers, key=seconds.__getitem__)
    header = "", "tokens/s", f"speed against {fastest_peer}", "first token, s", "cache"
    rows = [
        [
            name,
            f"{mlx_model.STEPS_PER_TURN / seconds[name]:.4g}",
            f"{seconds[fastest_peer] / seconds[name]:.2f}x",
            f"{run.first_seconds:.3g}",
            size_text(run.cache_bytes()),
            f"{run.error_against(runs[_REFERENCE]):.1e}",
        ]
        for name, run in runs.items()
    ]
    print_table(title, [*header, f"scores' relative error against {_REFERENCE}"], rows)
