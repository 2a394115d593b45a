"""kvx.mlx_lm.make_prompt_cache."""

from __future__ import annotations

from typing import Any

from ._host_adapter import ADAPTER


def make_prompt_cache(model: Any, **options: Any) -> list[Any]:
    """Make an empty cache for mlx-lm's `prompt_cache=`.

    Caches that are made for one model with the same options share their memory and its limit, and
    only those can be batched.

    Args:
        model: The model that `mlx_lm.load` returns.
        **options: Those of `kvx.Cache`. The format is by default the dtype that the model runs
            in, and the device the one that MLX computes on.

    Returns:
        One entry for each of the model's own caches. kvx holds the attention layers, and the
        other entries, such as recurrent states, are mlx-lm's.

    Raises:
        TypeError: `model` is not an MLX model, or an option is unknown or of a wrong type.
        ValueError: An option has a wrong value, kvx can hold none of the model's layers, or
            `window` or `sink_tokens` is given for a model with sliding windows of its own.

    Example:
        cache = kvx.mlx_lm.make_prompt_cache(model, format="int8")
        text = mlx_lm.generate(model, tokenizer, prompt, prompt_cache=cache)
    """
    ADAPTER.check_model("make_prompt_cache", model)
    layout = ADAPTER.layout("make_prompt_cache", model)
    model_cache = ADAPTER.cache_for_request(model, layout, options)
    return ADAPTER.wrap(model, model_cache, model_cache.cache.sequence(), None)
