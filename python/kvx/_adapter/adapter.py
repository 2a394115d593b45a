"""model_id, match, publish, save and load, for any host."""

from __future__ import annotations

import os
import warnings
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from .. import _options
from .._arguments import Path, Salt, salt_bytes, token_ids
from .._core import SnapshotError
from .._sequence import Sequence
from .._snapshot import inspect
from . import shift
from .batch import ModelBatch
from .host import Host
from .layout import check_states_can_be_kept
from .maker import Maker
from .model_cache import ModelCache, Options
from .origin import Origin
from .prefixes import PrefixScope
from .reader import ModelReader
from .sharing import CacheT, LayoutT, SharedCaches
from .snapshots import with_saved_options
from .stops import choose_stops, pack_stop

HostCacheT = TypeVar("HostCacheT")  # the object that a user passes to the host as its cache
_MAX_REMEMBERED_SALTS = 1024


def _stored_ids(operation: str, sequence: Sequence, tokens: Any) -> Any:
    """The ids without generation's last token, which the model has returned but never been fed."""
    ids = np.asarray(token_ids(operation, tokens))
    if len(ids) == len(sequence) + 1:
        return ids[:-1]
    return ids


def _id_names_other_weights(model_cache: ModelCache, salt: Salt, maker: Maker) -> bool:
    """Whether a user's model id and this salt named other weights before."""
    contents = model_cache.first_contents
    if len(contents) >= _MAX_REMEMBERED_SALTS:
        contents.clear()
    content = maker.content()
    return contents.setdefault(salt_bytes("match", salt), content) != content


class Adapter(ABC, Generic[LayoutT, CacheT, HostCacheT]):
    """The functions that both adapters offer. A subclass says how to read its host's objects.

    The public functions of each adapter call these methods, and document them.
    """

    host: Host
    reader: ModelReader

    def __init__(self) -> None:
        self.shared_caches = SharedCaches(self.make_cache)

    # What a host provides

    @abstractmethod
    def is_model(self, model: Any) -> bool:
        """Whether the object is one of the host's models."""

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
        self, model: Any, model_cache: CacheT, sequence: Sequence, origin: Origin | None
    ) -> HostCacheT:
        """The host's kind of cache, with one row that holds `sequence`."""

    @abstractmethod
    def unwrap(self, operation: str, cache: Any) -> ModelBatch:
        """The batch behind a host's cache. It raises unless the batch is all of that cache."""

    @abstractmethod
    def dump_states(self, cache: HostCacheT, row: int) -> bytes:
        """One row's states beside its keys and values, if any. See docs/storage-formats.md."""

    @abstractmethod
    def restore_states(self, model: Any, cache: HostCacheT, states: bytes) -> None:
        """Give a cache from `wrap` the result of `dump_states`, which may be empty.

        It raises ValueError for the states of another host.
        """

    @abstractmethod
    def probe_keys(self, operation: str, model: Any, layout: LayoutT) -> list[shift.Keys]:
        """Each layer's keys for one token, run alone at each of `shift.PROBED_POSITIONS`."""

    def why_not_resumable(self, model: Any) -> str | None:
        """Why the model cannot go on from its recurrent states, as a clause."""
        return None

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
        return self.reader.model_id(model)

    def maker(self, model: Any, options: Options) -> Maker:
        """The model as it is now, with its id unless the options have one."""
        # The id comes second, so that a change while it is derived shows as a change later.
        maker = Maker.of(self.reader, model)
        if options.get("model_id"):
            return maker
        return replace(maker, derived_id=self.model_id(model))

    def with_ropes(self, operation: str, model: Any, layout: LayoutT, options: Options) -> Options:
        """The options, with the model's own ropes in place of `shift=True`."""
        given = options.get("shift")
        if isinstance(given, list) or not _options.optional_flag("shift", given):
            return options
        shift.check_request(operation, layout, options)
        shift.check_settings(operation, self.reader.settings(model))
        keys = self.probe_keys(operation, model, layout)
        return options | {"shift": shift.find_ropes(operation, layout, keys)}

    def check_reusable(self, operation: str, model: Any, layout: LayoutT) -> None:
        """Raise ValueError if no snapshot or prefix can stand for the model's state."""
        check_states_can_be_kept(self.host, operation, layout.other_states)
        if layout.other_states and (reason := self.why_not_resumable(model)):
            raise ValueError(f"{operation}: {reason}, so its cache cannot be stored or shared.")

    def check_shareable(self, model: Any) -> None:
        """Raise ValueError if a prompt's first keys do not follow from its first ids."""
        if reason := self.reader.why_not_shareable(model):
            raise ValueError(
                f"match: no prefix can be shared, because {reason}. Use "
                f"{self.host.constructor_name}, which shares nothing."
            )

    def check_store_suits(self, operation: str, layout: LayoutT, options: Options) -> None:
        """Raise ValueError for a prefix store in which the model could never find a prefix."""
        if layout.other_states and options.get("prefix_store") is not None:
            raise ValueError(
                f"{operation}: a prefix store does not hold this model's recurrent states. Leave "
                "out prefix_store, and use save and load to reach another process."
            )

    def _reusable_layout(self, operation: str, model: Any) -> LayoutT:
        self.check_model(operation, model)
        layout = self.layout(operation, model)
        self.check_reusable(operation, model, layout)
        return layout

    def resumed(
        self, model: Any, model_cache: CacheT, found: tuple[Sequence, bytes], origin: Origin | None
    ) -> HostCacheT:
        """A host's cache with a sequence and its states."""
        sequence, states = found
        cache = self.wrap(model, model_cache, sequence, origin)
        if states or model_cache.layout.other_states:
            self.restore_states(model, cache, states)
        return cache

    def match(self, model: Any, tokens: Any, salt: Salt, options: Options) -> HostCacheT:
        """A host's cache that holds the longest published prefix of one prompt."""
        layout = self._reusable_layout("match", model)
        self.check_shareable(model)
        self.check_store_suits("match", layout, options)
        options = self.with_ropes("match", model, layout, options)
        scope = PrefixScope.for_prompt(self.reader.settings(model), tokens, salt)
        maker = self.maker(model, options)
        model_cache = self.shared_caches.for_prefixes(model, layout, options, maker.derived_id)
        if options.get("model_id") and _id_names_other_weights(model_cache, salt, maker):
            message = (
                f"kvx shares nothing under the model_id {options['model_id']!r}, because the "
                "model has changed since that id was first used. Give a new id or salt."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
            scope = scope.limited_to(0)
        return self.match_in(model, model_cache, scope, maker)

    def match_in(
        self, model: Any, model_cache: CacheT, scope: PrefixScope, maker: Maker
    ) -> HostCacheT:
        """`match`, once the memory and the model are settled."""
        found = scope.match(model_cache)
        count = len(found[0])
        origin = Origin.of_reused(count, scope.prompt[:count], maker, scope.with_known(model_cache))
        return self.resumed(model, model_cache, found, origin)

    def publish(self, cache: Any, tokens: Any) -> None:
        """Offer the tokens in a cache from `match` to later calls."""
        batch = self.unwrap("publish", cache)
        scope = batch.prefix_scope
        if scope is None:
            raise ValueError("publish: the cache must come from match(model, tokens).")
        sequence = batch.only_sequence("publish")
        origin = batch.origins[0].cut(len(sequence))
        ids = _stored_ids("publish", sequence, tokens)
        origin.check_ids("publish", ids, len(sequence))
        model_cache = batch.model_cache
        if model_cache.layout.other_states and len(ids) < len(sequence):
            message = (
                f"No request can go on from these {len(ids)} tokens, as the model's recurrent "
                f"states are of all {len(sequence)}. Publish all, or use a Pool."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        # More ids than tokens are left for the sequence to refuse.
        if len(ids) <= len(sequence):
            ids = ids[: origin.shareable_count(min(len(ids), scope.max_tokens))]
        sequence._publish(ids, scope.salt, [], self.stop_after(cache, batch, 0, len(ids)))
        if origin.prompt_end is not None:
            prompt = ids[: len(origin.prompt_end)]
            ends = choose_stops(model_cache, 0, scope.known, len(prompt))
            origin.prompt_end._publish(prompt, scope.salt, [*ends, len(prompt)], b"")
            batch.release_prompt_ends()

    def stop_after(
        self, cache: HostCacheT, batch: ModelBatch, row: int, count: int, ends_span: bool = False
    ) -> bytes:
        """The packed stop to publish with a row's first `count` tokens, or no bytes.

        Recurrent states need a stop, and so does the end of an image or a sound. A stop can only
        be made at the row's end.
        """
        sequence = batch.sequences[row]
        is_needed = ends_span or batch.model_cache.layout.other_states
        if not is_needed or count != len(sequence):
            return b""
        return pack_stop(batch.model_cache, sequence, self.dump_states(cache, row))

    def save(self, model: Any, cache: Any, path: Path, tokens: Any, metadata: Any) -> None:
        """Write a snapshot of a cache with one sequence."""
        batch = self.unwrap("save", cache)
        if batch.model_cache.layout.other_states:
            self._reusable_layout("save", model)
        has_id = batch.model_cache.has_model_id
        derived_id = None if has_id else self.model_id(model)
        sequence = batch.only_sequence("save")
        origin = batch.origins[0]
        origin.check_saveable(len(sequence), None if has_id else model)
        ids = None
        if tokens is not None:
            ids = _stored_ids("save", sequence, tokens)
            origin.check_ids("save", ids, len(sequence))
        sequence._save(path, ids, metadata, derived_id, self.dump_states(cache, 0))

    def load(self, model: Any, path: Path, options: Options) -> HostCacheT:
        """A host's cache that holds a snapshot's tokens."""
        layout = self._reusable_layout("load", model)
        options = self.with_ropes("load", model, layout, with_saved_options(path, layout, options))
        maker = self.maker(model, options)
        options = options | {"model_id": maker.derived_id or options["model_id"]}
        return self.load_in(model, self.cache_for_request(model, layout, options), path, maker)

    def load_in(self, model: Any, model_cache: CacheT, path: Path, maker: Maker) -> HostCacheT:
        """`load`, once the memory and the model are settled."""
        sequence, states = model_cache.cache._load(path)
        ids = inspect(path, verify=False).tokens or []
        origin = Origin.of_reused(len(sequence), ids, maker, None)
        if len(sequence) > 0 and model_cache.layout.other_states and not states:
            raise SnapshotError(
                f"cannot load {os.fsdecode(path)!r}: it lacks this model's recurrent states. "
                "Load it with the model that saved it."
            )
        try:
            return self.resumed(model, model_cache, (sequence, states), origin)
        except ValueError as error:
            raise SnapshotError(f"cannot load {os.fsdecode(path)!r}: {error}") from None
