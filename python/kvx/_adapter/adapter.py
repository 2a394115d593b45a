"""model_id, match, publish, save and load, for any host."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import numpy as np

from .._arguments import Path, Salt, token_ids
from .._sequence import Sequence
from .batch import ModelBatch
from .host import Host
from .layout import check_no_other_states
from .model_cache import Options
from .model_id import derive_model_id
from .prefixes import PrefixScope
from .rope import Settings
from .sharing import CacheT, LayoutT, SharedCaches
from .snapshots import with_saved_formats

HostCacheT = TypeVar("HostCacheT")  # the object that a user passes to the host as its cache


def _stored_ids(operation: str, sequence: Sequence, tokens: Any) -> Any:
    """The ids without generation's last token, which the model has returned but never been fed."""
    ids = np.asarray(token_ids(operation, tokens))
    if len(ids) == len(sequence) + 1:
        return ids[:-1]
    return ids


class Adapter(ABC, Generic[LayoutT, CacheT, HostCacheT]):
    """The functions that both adapters offer. A subclass says how to read its host's objects.

    The public functions of each adapter call these methods, and document them.
    """

    host: Host

    def __init__(self) -> None:
        self.shared_caches = SharedCaches(self.make_cache)

    # What a host provides

    @abstractmethod
    def is_model(self, model: Any) -> bool:
        """Whether the object is one of the host's models."""

    @abstractmethod
    def settings(self, model: Any) -> Settings:
        """The config of the model's text decoder."""

    @abstractmethod
    def weights(self, model: Any, settings: Settings) -> Iterable[tuple[str, Any]]:
        """Each weight's name and tensor, in the shape that mlx-lm gives it."""

    @abstractmethod
    def lora_states(self, model: Any) -> list[Any]:
        """For each layer with an adapter such as LoRA, what its weights do not show."""

    @abstractmethod
    def layout(self, operation: str, model: Any) -> LayoutT:
        """What the model stores. It raises ValueError if kvx can hold none of that."""

    @abstractmethod
    def make_cache(self, layout: LayoutT, options: Options) -> CacheT:
        """A new `ModelCache`."""

    def cache_for_request(self, model: Any, layout: LayoutT, options: Options) -> CacheT:
        """The `ModelCache` for a request that shares no prefixes. By default it gets its own."""
        return self.make_cache(layout, options)

    @abstractmethod
    def wrap(
        self, model: Any, model_cache: CacheT, sequence: Sequence, scope: PrefixScope | None
    ) -> HostCacheT:
        """The host's kind of cache, with one row that holds `sequence`."""

    @abstractmethod
    def unwrap(self, operation: str, cache: Any) -> ModelBatch:
        """The batch behind a host's cache. It raises unless the batch is all of that cache."""

    # What follows from it

    def check_model(self, operation: str, model: Any) -> None:
        """Raise TypeError unless the object is one of the host's models."""
        if not self.is_model(model):
            raise TypeError(
                f"{operation}: model is of type {type(model).__name__}. {self.host.model_advice}"
            )

    def model_id(self, model: Any) -> str:
        """Hash the model's settings, weights and LoRA states."""
        self.check_model("model_id", model)
        settings = self.settings(model)
        return derive_model_id(settings, self.weights(model, settings), self.lora_states(model))

    def _given_or_derived_id(self, model: Any, options: Options) -> str:
        return options.get("model_id") or self.model_id(model)

    def _reusable_layout(self, operation: str, model: Any) -> LayoutT:
        self.check_model(operation, model)
        layout = self.layout(operation, model)
        check_no_other_states(operation, layout.other_states)
        return layout

    def match(self, model: Any, tokens: Any, salt: Salt, options: Options) -> HostCacheT:
        """A host's cache that holds the longest published prefix of one prompt."""
        layout = self._reusable_layout("match", model)
        model_id = self._given_or_derived_id(model, options)
        model_cache = self.shared_caches.for_prefixes(model, layout, options, model_id)
        scope = PrefixScope.for_prompt(self.settings(model), tokens, salt)
        sequence = scope.match(model_cache.cache, tokens)
        return self.wrap(model, model_cache, sequence, scope)

    def publish(self, cache: Any, tokens: Any) -> None:
        """Offer the tokens in a cache from `match` to later calls."""
        batch = self.unwrap("publish", cache)
        if batch.prefix_scope is None:
            raise ValueError("publish: the cache must come from match(model, tokens).")
        sequence = batch.only_sequence("publish")
        batch.prefix_scope.publish(sequence, _stored_ids("publish", sequence, tokens))

    def save(self, model: Any, cache: Any, path: Path, tokens: Any) -> None:
        """Write a snapshot of a cache with one sequence."""
        batch = self.unwrap("save", cache)
        derived_id = None if batch.model_cache.has_model_id else self.model_id(model)
        sequence = batch.only_sequence("save")
        ids = None if tokens is None else _stored_ids("save", sequence, tokens)
        sequence._save(path, ids, derived_id)

    def load(self, model: Any, path: Path, options: Options) -> HostCacheT:
        """A host's cache that holds a snapshot's tokens."""
        layout = self._reusable_layout("load", model)
        options = with_saved_formats(path, options)
        options = options | {"model_id": self._given_or_derived_id(model, options)}
        model_cache = self.cache_for_request(model, layout, options)
        return self.wrap(model, model_cache, model_cache.cache.load(path), None)
