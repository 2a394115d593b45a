"""mlx-lm's own caches for a model, among which kvx puts its layers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

# The function is bound now, as a program may put kvx's in its place later.
from mlx_lm.models.cache import CacheList, KVCache, make_prompt_cache

_asked_model: ContextVar[Any] = ContextVar("asked_model", default=None)


class _CacheListWithOffset(CacheList):  # type: ignore[misc]
    """Lets a program read `cache[0].offset` after a match, whether or not the model nests."""

    @property
    def offset(self) -> Any:
        return self.caches[0].offset


def _is_nested(cache: Any) -> bool:
    return type(cache) in (CacheList, _CacheListWithOffset)


def stock_caches(model: Any, max_kv_size: int | None = None) -> list[Any]:
    """The prompt cache that the model would have without kvx."""
    token = _asked_model.set(model)
    try:
        return list(make_prompt_cache(model, max_kv_size))
    finally:
        _asked_model.reset(token)


def is_asked_for_stock_caches(model: Any) -> bool:
    """Whether `stock_caches` is waiting for the model. Its `make_cache` may lead back to kvx."""
    return _asked_model.get() is model


def caches_of_class(model: Any) -> list[Any]:
    """The prompt cache that the model had before a program gave it another `make_cache`."""
    if hasattr(type(model), "make_cache"):
        return list(type(model).make_cache(model))
    return [KVCache() for _ in model.layers]


def flatten(caches: Iterable[Any]) -> list[Any]:
    """The caches, with each `CacheList` replaced by its parts. `model_index` counts in this."""
    parts = []
    for cache in caches:
        if _is_nested(cache):
            parts += flatten(cache.caches)
        else:
            parts.append(cache)
    return parts


def replace(caches: list[Any], replacements: Mapping[int, Any]) -> list[Any]:
    """A prompt cache of the same structure, with other caches at some indices of `flatten`."""
    parts = (replacements.get(index, part) for index, part in enumerate(flatten(caches)))
    return [_rebuilt(cache, parts) for cache in caches]


# As a closure it would be in a cycle, which keeps the layers' blocks until the next collection.
def _rebuilt(cache: Any, parts: Iterator[Any]) -> Any:
    if _is_nested(cache):
        return _CacheListWithOffset(*(_rebuilt(part, parts) for part in cache.caches))
    return next(parts)
