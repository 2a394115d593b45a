"""Snapshots and prefixes for mlx-lm's models."""

from __future__ import annotations

from typing import Any

from mlx.utils import tree_flatten

from .. import _reuse
from .._arguments import Path, Salt
from ._cache import Layer, check_model, own_caches, replace_layers
from ._rows import Pool, Rows
from ._survey import Survey

_shared: _reuse.PerModel[Pool] = _reuse.PerModel()


def _settings(model: Any) -> dict[str, Any]:
    own = dict(vars(model.args)) if hasattr(model, "args") else {}
    text = own.get("text_config")
    return dict(text if isinstance(text, dict) else vars(text)) if text else own


def model_id(model: Any) -> str:
    """A name for the model's weights, adapters and RoPE settings. It reads every weight."""
    check_model("model_id", model)
    adapters = [[name, x.scale] for name, x in model.named_modules() if hasattr(x, "lora_a")]
    return _reuse.derive_model_id(_settings(model), tree_flatten(model.parameters()), adapters)


def _survey(operation: str, model: Any) -> tuple[Survey, list[Any]]:
    found, caches = own_caches(operation, model)
    held = {stored.place for stored in found.layers}
    others = {type(own).__name__ for place, own in enumerate(caches) if place not in held}
    _reuse.refuse_other_states(operation, others)
    return found, caches


def _rows_of(operation: str, cache: Any) -> Rows:
    if not isinstance(cache, list | tuple) or not any(isinstance(own, Layer) for own in cache):
        raise TypeError(f"{operation}: cache must be a prompt cache from kvx.mlx_lm.")
    others = {type(own).__name__ for own in cache if not isinstance(own, Layer)}
    _reuse.refuse_other_states(operation, others)
    rows: Rows = cache[0]._rows
    if any(own._rows is not rows for own in cache):
        raise ValueError(f"{operation}: cache joins two models' caches. Pass one model's part.")
    rows.settle()
    return rows


def _named(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    return options | {"model_id": options.get("model_id") or model_id(model)}


def match(model: Any, tokens: Any, *, salt: Salt = None, **options: Any) -> list[Any]:
    """A prompt cache that already holds the longest published prefix of one prompt.

    Go on with `tokens[cache[0].offset :]`. The options are those of `kvx.Cache`. Caches from here
    with the same model and options share their memory, for as long as the model lives.
    """
    (found, caches), named = _survey("match", model), _named(model, options)
    version = named["model_id"], found
    pool = _shared.find(model, _reuse.options_key(options), version, lambda: Pool(found, named))
    lineage = _reuse.Lineage.of(_settings(model), tokens, salt)
    return replace_layers(caches, Rows(pool, [lineage.match(pool.cache, tokens)], False, lineage))


def publish(cache: list[Any], tokens: Any) -> None:
    """Offer a cache from `match` to later calls. `tokens` is the prompt, and maybe the answer."""
    rows = _rows_of("publish", cache)
    _reuse.publish(rows.lineage, rows.sequences, tokens)


def save(model: Any, cache: list[Any], path: Path, tokens: Any = None) -> None:
    """Write a snapshot of a cache with one sequence."""
    rows = _rows_of("save", cache)
    _reuse.save(rows.sequences, path, tokens, None if rows.pool.is_named else model_id(model))


def load(model: Any, path: Path, **options: Any) -> list[Any]:
    """The cache that `save` wrote for this model, here or in `kvx.transformers`, in its formats."""
    found, caches = _survey("load", model)
    pool = Pool.find(model, found, _named(model, _reuse.with_saved_formats(path, options)))
    return replace_layers(caches, Rows(pool, [pool.cache.load(path)], ragged=False))
