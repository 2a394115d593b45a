"""Which requests get the same ModelCache, and so share memory, its limit and prefixes."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, Generic, TypeVar

from .. import _core, _options
from .._arguments import path_bytes
from .layout import ModelLayout
from .model_cache import ModelCache, Options

LayoutT = TypeVar("LayoutT", bound=ModelLayout)
CacheT = TypeVar("CacheT", bound=ModelCache)


def _meaning(model_cache: ModelCache) -> Hashable:
    """What a cache's options come to, however they were spelled and whichever were left out."""
    cache = model_cache.cache
    given = {name: value for name, value in model_cache.options.items() if value is not None}
    memory_limit = None
    if "memory_limit" in given:
        memory_limit = _options.byte_count("memory_limit", given["memory_limit"])
    spill_dir = None
    if "spill_dir" in given:
        spill_dir = os.path.realpath(path_bytes("Cache", "spill_dir", given["spill_dir"]))
    exchange = cache._shared.exchange
    return (
        model_cache.layout,
        tuple(_core.identity(cache._native)),
        tuple(_core.precisions(cache._native)),
        cache.block_size,
        # MLX's default device may change, and must not part a model's caches.
        cache.device if cache.device != _core.device_name(model_cache.layout.device) else None,
        int(given.get("max_rollback", _core.DEFAULT_MAX_ROLLBACK)),
        memory_limit,
        spill_dir,
        bool(given.get("spill_to_host")),
        None if exchange is None else exchange._store._identity,
    )


def _usable_or(new: CacheT, caches: MutableMapping[Hashable, CacheT]) -> CacheT:
    """The cache that means the same as `new`, which takes its place if a GPU has failed it."""
    key = _meaning(new)
    known = caches.setdefault(key, new)
    if not known.has_lost_tokens():
        return known
    caches[key] = new
    return new


class _CachesOfOneModel(Generic[CacheT]):
    def __init__(self) -> None:
        self.with_prefixes: dict[Hashable, CacheT] = {}
        self.in_use: weakref.WeakValueDictionary[Hashable, CacheT] = weakref.WeakValueDictionary()
        self.derived_id: str | None = None


class SharedCaches(Generic[LayoutT, CacheT]):
    """Finds the cache for a model and options, or makes it. It keeps no model alive.

    Each call makes a cache, which holds no memory yet, to learn what the options mean.
    """

    def __init__(self, make_cache: Callable[[LayoutT, Options], CacheT]) -> None:
        self._make_cache = make_cache
        # The key is id(model), because mlx-lm's models are dicts, which cannot be hashed.
        self._by_model: dict[int, _CachesOfOneModel[CacheT]] = {}

    def _caches_of(self, model: Any) -> _CachesOfOneModel[CacheT]:
        if id(model) not in self._by_model:
            self._by_model.setdefault(id(model), _CachesOfOneModel())
            weakref.finalize(model, self._by_model.pop, id(model), None)
        return self._by_model[id(model)]

    def for_prefixes(
        self, model: Any, layout: LayoutT, options: Options, derived_id: str | None
    ) -> CacheT:
        """A cache that lives as long as the model, so that its prefixes outlast their requests.

        The caches for the model's earlier layout or id are dropped, as it cannot match them.

        Args:
            derived_id: The model's id, unless the options have one.
        """
        caches = self._caches_of(model)
        outdated_id = None
        if derived_id is not None:
            options = options | {"model_id": derived_id}
            if caches.derived_id != derived_id:
                outdated_id = caches.derived_id
        new = self._make_cache(layout, options)
        for key, cache in list(caches.with_prefixes.items()):
            if cache.layout != layout or cache.options["model_id"] == outdated_id:
                caches.with_prefixes.pop(key, None)
        caches.derived_id = derived_id or caches.derived_id
        return _usable_or(new, caches.with_prefixes)

    def for_batching(self, model: Any, layout: LayoutT, options: Options) -> CacheT:
        """A cache that lives while a request uses it, so that requests can join in a batch."""
        new = self._make_cache(layout, options)
        return _usable_or(new, self._caches_of(model).in_use)
