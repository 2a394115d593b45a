"""kvx.mlx_lm.make_prompt_cache."""

from __future__ import annotations

import warnings
from typing import Any

from .._adapter.model_cache import Options
from . import _rotating, _stock
from ._host_adapter import ADAPTER
from ._layers import Layer
from ._trace import TracedLayout, UnsupportedModelError


def make_prompt_cache(model: Any, max_kv_size: int | None = None, **options: Any) -> list[Any]:
    """Make an empty cache for mlx-lm's `prompt_cache=`.

    Caches that are made for one model with the same options share their memory and its limit, and
    only those can be batched.

    Args:
        model: The model that `mlx_lm.load` returns.
        max_kv_size: As in mlx-lm: keep the first 4 tokens and the latest ones, this many in all.
            mlx-lm does not apply it to a model that has `make_cache`. Nor does kvx, which warns.
        **options: Those of `kvx.Cache`. The format is by default the dtype that the model runs
            in, and the device the one that MLX computes on. With `shift=True`, the sinks stand just
            before the window, for texts of any length.

    Returns:
        One entry for each of the model's own caches. kvx holds the attention layers, and the
        other entries, such as recurrent states, are mlx-lm's. If kvx can hold no layer, it warns,
        and all entries are mlx-lm's.

    Raises:
        TypeError: `model` is not an MLX model, or an option is unknown or of a wrong type.
        ValueError: An option has a wrong value, options are given though kvx can hold none of the
            model's layers, its positions cannot be shifted, or `window` is given with
            `max_kv_size`, or without `shift` for a model with sliding windows.

    Example:
        cache = kvx.mlx_lm.make_prompt_cache(model, format="int8")
        text = mlx_lm.generate(model, tokenizer, prompt, prompt_cache=cache)
    """
    ADAPTER.check_model("make_prompt_cache", model)
    if _stock.is_asked_for_stock_caches(model):
        return _stock.caches_of_class(model)
    max_kv_size = _size_that_applies(model, max_kv_size, options)
    try:
        layout = ADAPTER.layout("make_prompt_cache", model)
    except UnsupportedModelError as error:
        return _step_aside(model, max_kv_size, options, error.reason)
    if max_kv_size is None:
        options = ADAPTER.with_ropes("make_prompt_cache", model, layout, options)
        return _new_cache(model, layout, options)
    if layout.has_window_masks or not layout.is_fused:
        reason = "kvx applies max_kv_size only to fused models without sliding windows"
        return _step_aside(model, max_kv_size, options, reason)
    return _new_rotating_cache(model, layout, max_kv_size, options)


def _size_that_applies(model: Any, max_kv_size: Any, options: Options) -> int | None:
    if max_kv_size is None:
        return None
    size = _rotating.checked_size(max_kv_size, options)
    if not hasattr(model, "make_cache"):
        return size
    warnings.warn(
        f"make_prompt_cache: max_kv_size={size} has no effect, as mlx-lm does not apply it to a "
        "model that has make_cache. To bound the cache, pass window or memory_limit.",
        RuntimeWarning,
        stacklevel=3,
    )
    return None


def _step_aside(model: Any, max_kv_size: int | None, options: Options, reason: str) -> list[Any]:
    """mlx-lm's own cache, unless the user has asked for something that only kvx does."""
    if options:
        raise ValueError(
            f"make_prompt_cache: {reason}. Leave out {' and '.join(options)} to get mlx-lm's own "
            "cache."
        )
    warnings.warn(
        f"make_prompt_cache returns mlx-lm's own cache, because {reason}.",
        RuntimeWarning,
        stacklevel=3,
    )
    return _stock.stock_caches(model, max_kv_size)


def _new_cache(model: Any, layout: TracedLayout, options: Options) -> list[Any]:
    model_cache = ADAPTER.cache_for_request(model, layout, options)
    return ADAPTER.wrap(model, model_cache, model_cache.cache.sequence(), None)


def _new_rotating_cache(model: Any, layout: TracedLayout, size: int, options: Options) -> list[Any]:
    caches = _new_cache(model, layout, options | _rotating.window_options(size))
    rotating = {
        index: _rotating.RotatingLayer(layer._batch, layer._index, size, keeps_first=True)
        for index, layer in enumerate(caches)
        if isinstance(layer, Layer)
    }
    return _stock.replace(caches, rotating)
