"""Which requests get the same ModelCache, and so share memory, its limit and prefixes."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .._stores.store import PrefixStore
from .layout import ModelLayout
from .model_cache import ModelCache, Options

LayoutT = TypeVar("LayoutT", bound=ModelLayout)
CacheT = TypeVar("CacheT", bound=ModelCache)


def _comparable(option: Any) -> Any:
    """The option as plain values. The repr of an array or of a store leaves out too much."""
    if isinstance(option, PrefixStore):
        return option._identity
    if isinstance(option, list | tuple):
        return [_comparable(entry) for entry in option]
    if hasattr(option, "tolist"):
        return option.tolist()
    return option


def _options_key(options: Options) -> str:
    return repr([(name, _comparable(options[name])) for name in sorted(options)])


class _CachesOfOneModel(Generic[CacheT]):
    def __init__(self) -> None:
        self.with_prefixes: dict[str, CacheT] = {}
        self.in_use: weakref.WeakValueDictionary[tuple[ModelLayout, str], CacheT]
        self.in_use = weakref.WeakValueDictionary()


class SharedCaches(Generic[LayoutT, CacheT]):
    """Finds the cache for a model and options, or makes it. It keeps no model alive."""

    def __init__(self, make_cache: Callable[[LayoutT, Options], CacheT]) -> None:
        self._make_cache = make_cache
        # The key is id(model), because mlx-lm's models are dicts, which cannot be hashed.
        self._by_model: dict[int, _CachesOfOneModel[CacheT]] = {}

    def _caches_of(self, model: Any) -> _CachesOfOneModel[CacheT]:
        if id(model) not in self._by_model:
            self._by_model[id(model)] = _CachesOfOneModel()
            weakref.finalize(model, self._by_model.pop, id(model), None)
        return self._by_model[id(model)]

    def for_prefixes(self, model: Any, layout: LayoutT, options: Options, model_id: str) -> CacheT:
        """A cache that lives as long as the model, so that its prefixes outlast their requests.

        A cache for another id or layout is replaced, as the model can never match it again.
        """
        caches = self._caches_of(model).with_prefixes
        key = _options_key(options)
        cache = caches.get(key)
        if cache is None or cache.layout != layout or cache.options["model_id"] != model_id:
            cache = self._make_cache(layout, options | {"model_id": model_id})
            caches[key] = cache
        return cache

    def for_batching(self, model: Any, layout: LayoutT, options: Options) -> CacheT:
        """A cache that lives while a request uses it, so that requests can join in a batch."""
        caches = self._caches_of(model).in_use
        key = (layout, _options_key(options))
        cache = caches.get(key)
        if cache is None:
            cache = self._make_cache(layout, options)
            caches[key] = cache
        return cache
