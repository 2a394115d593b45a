"""Snapshots and prefixes for mlx-lm's models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._arguments import Path, Salt
from ._host_adapter import ADAPTER


def model_id(model: Any) -> str:
    """Name a model by its weights, its LoRA adapters and the settings that change its keys.

    It reads every weight. Snapshots and prefixes are used only by a model with the same id.

    Args:
        model: The model that `mlx_lm.load` returns.

    Returns:
        The model's type and a hash. `kvx.transformers.model_id` gives the same text for the
        same Llama or Qwen3.

    Raises:
        TypeError: `model` is not an MLX model.
    """
    return ADAPTER.model_id(model)


def match(model: Any, tokens: Any, *, salt: Salt = None, **options: Any) -> list[Any]:
    """Make a prompt cache that already holds the longest published prefix of one prompt.

    Give mlx-lm only the rest of the prompt, `tokens[cache[0].offset :]`. Caches from here with the
    same model and options share their memory and their prefixes, for as long as the model lives.

    Args:
        model: The model that `mlx_lm.load` returns.
        tokens: The prompt's ids, [tokens] or [1, tokens].
        salt: Stands for all else that the keys depend on, such as an image, or for a tenant.
            Only prefixes that were published with the same salt match.
        **options: Those of `kvx.Cache`, and `shift=True`. Without `model_id`, each call reads
            every weight.

    Returns:
        A prompt cache with one row. `cache[0].offset` is the number of tokens that were found,
        which is never all of the prompt.

    Raises:
        TypeError: `model` is not an MLX model, or `tokens` is not one list of ids.
        ValueError: The model has a state that kvx cannot keep, or an option has a wrong value.
    """
    return ADAPTER.match(model, tokens, salt, options)


def publish(cache: list[Any], tokens: Any) -> None:
    """Offer a prompt cache's tokens to later calls of `match`, under the salt of its own call.

    Args:
        cache: A prompt cache from `match`, with one sequence.
        tokens: The ids of the cache's first tokens, [tokens] or [1, tokens]: the prompt, with or
            without the answer.

    Raises:
        TypeError: `cache` is not kvx's, or `tokens` is not one list of ids.
        ValueError: The cache is not from `match`, holds several sequences, holds fewer tokens than
            were given, or was fed other ids.

    Warns:
        RuntimeWarning: Some tokens are left out, as they depend on more than their ids and the
            salt, or as the model has changed since `match`.
    """
    ADAPTER.publish(cache, tokens)


def save(
    model: Any,
    cache: list[Any],
    path: Path,
    tokens: Any = None,
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a snapshot of a prompt cache, which `load` in either adapter can continue.

    Args:
        model: The model that filled the cache. Its weights are read, unless the cache has an id.
        cache: One model's prompt cache, with one sequence.
        path: The file to write. It is replaced atomically.
        tokens: Ids to keep in the snapshot, [tokens] or [1, tokens]: one for each token in the
            cache. One more, for a last token that the model was not fed, is left out.
        metadata: Text of your own, which `kvx.inspect` gives back among kvx's.

    Raises:
        TypeError: `cache` is not kvx's, or `model` is not an MLX model.
        ValueError: The cache does not hold exactly one sequence, kvx cannot keep the model's state,
            the ids are not those that it was fed, or another model made its keys.
        kvx.SnapshotError: The file cannot be written.
    """
    ADAPTER.save(model, cache, path, tokens, metadata)


def load(model: Any, path: Path, **options: Any) -> list[Any]:
    """Make a prompt cache from a snapshot that `save` wrote, here or in `kvx.transformers`.

    Args:
        model: An MLX model with the snapshot's id.
        path: The snapshot.
        **options: Those of `kvx.Cache`. The formats, `window`, `sink_tokens` and `shift` are by
            default the snapshot's.

    Returns:
        A prompt cache with one row, which holds the snapshot's tokens.

    Raises:
        kvx.SnapshotError: The file is missing or damaged, or is for another model or format.
        TypeError: `model` is not an MLX model.
        ValueError: The model has a state that kvx cannot keep, or an option has a wrong value.
    """
    return ADAPTER.load(model, path, options)
