"""What the pools of both hosts share: one memory for a model, and the course of a request."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import numpy as np

from .._arguments import Path, Salt
from .._cache import Stats
from .adapter import Adapter, HostCacheT
from .fed_ids import Ids
from .layout import why_states_are_lost
from .maker import Maker
from .model_cache import Options
from .prefixes import PrefixScope
from .rope import rescaling_length, rope_settings
from .sharing import CacheT, LayoutT
from .shift import UnshiftableError
from .stops import Span, choose_stops

_FLOAT_FORMATS = {"float32", "float16", "bfloat16"}


class Memory(NamedTuple):
    """A pool's cache, and what it knows of the model whose keys that holds."""

    model_cache: Any
    maker: Maker
    rescaling_length: float
    why_unshared: str | None
    """Why no request can reuse anything, as a clause that can follow "because"."""


class SharedPool(Generic[LayoutT, CacheT, HostCacheT]):
    """Keeps one `ModelCache` for as long as the model stays as it is."""

    def __init__(
        self, adapter: Adapter[LayoutT, CacheT, HostCacheT], model: Any, options: Options
    ) -> None:
        adapter.check_model("Pool", model)
        self.adapter = adapter
        self.model = model
        self._options = options
        self._lock = threading.Lock()
        self._memory = self._new_memory(None)

    def _new_memory(self, former: Memory | None) -> Memory:
        adapter, options = self.adapter, self._options
        layout = adapter.layout("Pool", self.model)
        adapter.check_store_suits("Pool", layout, options)
        shift = self._shift(layout)
        if former is None:
            # This cache is thrown away. It makes a bad option fail before the weights are hashed.
            adapter.make_cache(layout, {"model_id": "unknown"} | options | shift)
        maker = adapter.maker(self.model, options)
        has_changed = former is not None and not _is_same_model(former.maker, maker)
        if has_changed and maker.derived_id is None and options.get("prefix_store") is not None:
            message = (
                f"kvx stops using the prefix store, because the model has changed since it got the "
                f"model_id {options['model_id']!r}. Make a Pool with a new id."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=4)
            options = self._options = options | {"prefix_store": None}

        model_cache = None if former is None else former.model_cache
        if (
            has_changed
            or model_cache is None
            or model_cache.layout != layout
            or model_cache.has_lost_tokens()
        ):
            model_id = maker.derived_id or options["model_id"]
            model_cache = self._make_cache(layout, options | shift | {"model_id": model_id})
        reason = (
            why_states_are_lost(adapter.host, layout.other_states)
            or adapter.why_not_resumable(self.model)
            or adapter.reader.why_not_shareable(self.model)
        )
        limit = rescaling_length(adapter.reader.settings(self.model))
        return Memory(model_cache, maker, limit, reason)

    def _shift(self, layout: LayoutT) -> Options:
        """The `shift` option for the model as it is now. By default, sinks shift if they can."""
        options = self._options
        has_sinks = options.get("window") is not None and bool(options.get("sink_tokens"))
        is_default = options.get("shift") is None
        asked = options
        if is_default:
            asked = options | {"shift": has_sinks and not self._places_images_on_a_grid()}
        try:
            return {"shift": self.adapter.with_ropes("Pool", self.model, layout, asked)["shift"]}
        except UnshiftableError:
            if is_default:
                return {}
            raise

    def _places_images_on_a_grid(self) -> bool:
        """Whether images get positions on a grid. Those do not rise, so a shift refuses them."""
        reader = self.adapter.reader
        has_images = hasattr(reader.config(self.model), "vision_config")
        return has_images and "mrope_section" in rope_settings(reader.settings(self.model))

    def _make_cache(self, layout: LayoutT, options: Options) -> CacheT:
        model_cache = self.adapter.make_cache(layout, options)
        if options.get("precision") is not None or model_cache.formats <= _FLOAT_FORMATS:
            return model_cache
        return self.adapter.make_cache(layout, options | {"precision": "fast"})

    def memory(self) -> Memory:
        """The memory for the model as it is now. Only a model that has changed is hashed again."""
        with self._lock:
            known = self._memory
            now = Maker.of(self.adapter.reader, self.model)
            if not _looks_the_same(known.maker, now) or known.model_cache.has_lost_tokens():
                self._memory = self._new_memory(known)
            return self._memory

    def match(self, tokens: Any, salt: Salt) -> HostCacheT:
        memory = self.memory()
        self.adapter.check_reusable("match", self.model, memory.model_cache.layout)
        self.adapter.check_shareable(self.model)
        scope = PrefixScope.for_prompt(self.adapter.reader.settings(self.model), tokens, salt)
        return self.adapter.match_in(self.model, memory.model_cache, scope, memory.maker)

    def load(self, path: Path) -> HostCacheT:
        memory = self.memory()
        self.adapter.check_reusable("load", self.model, memory.model_cache.layout)
        return self.adapter.load_in(self.model, memory.model_cache, path, memory.maker)

    def stats(self) -> Stats:
        stats: Stats = self._memory.model_cache.cache.stats()
        return stats

    def publish(
        self, memory: Memory, cache: Any, row: int, ids: Ids, salt: Salt, ends_span: bool = False
    ) -> None:
        """Offer as many of these ids as one row holds, unless the model has changed meanwhile."""
        adapter = self.adapter
        if hash(adapter.reader.quick_state(self.model)) != memory.maker.quick_state:
            return
        batch = adapter.unwrap("generate", cache)
        sequence = batch.sequences[row]
        count = int(min(len(ids), len(sequence), memory.rescaling_length))
        stop = adapter.stop_after(cache, batch, row, count, ends_span)
        sequence._publish(ids[:count], salt, [count], stop)

    def empty_cache(self, memory: Memory) -> HostCacheT:
        """A cache in the pool's memory that reuses nothing."""
        model_cache = memory.model_cache
        return self.adapter.wrap(self.model, model_cache, model_cache.cache.sequence(), None)

    def why_unshared(self, memory: Memory, length: float) -> str | None:
        """Why a prompt of that length can reuse nothing now, as a clause."""
        if length > memory.rescaling_length:
            return "RoPE turns all tokens of so long a prompt by its length"
        return memory.why_unshared or self.adapter.reader.call_condition(self.model)


def _looks_the_same(former: Maker, now: Maker) -> bool:
    return now.quick_state == former.quick_state and now.content() == former.content()


def _is_same_model(former: Maker, now: Maker) -> bool:
    if now.derived_id is not None:
        return now.derived_id == former.derived_id
    return _looks_the_same(former, now)


def warn_of_no_reuse(reason: str, stacklevel: int = 3) -> None:
    """Warn the caller of a pool's `generate`. `reason` is a clause that can follow "because"."""
    warnings.warn(f"kvx reuses nothing here, because {reason}.", RuntimeWarning, stacklevel)


class Request:
    """One prompt on its way through a pool. Making it finds the longest prefix.

    Attributes:
        cache: The host's cache for the prompt alone.
        held: How many of the prompt's tokens that cache holds.
        prompt: The ids that the prompt is filed under. They also stand for its images.
    """

    def __init__(
        self,
        pool: SharedPool[Any, Any, Any],
        memory: Memory,
        prompt: Ids,
        salt: Salt,
        spans: list[Span] | None = None,
    ) -> None:
        self._pool = pool
        self._memory = memory
        self._spans = spans or []
        self.prompt = prompt
        scope = PrefixScope(salt, prompt, memory.rescaling_length)
        found = scope.match(memory.model_cache, self._spans)
        self._scope = scope.with_known(memory.model_cache)
        self.held = len(found[0])
        self.cache = pool.adapter.resumed(pool.model, memory.model_cache, found, None)
        pool.adapter.unwrap("generate", self.cache).is_pooled = True

    def read_prompt(self, feed: Callable[[int, int], None], reads_all: bool) -> None:
        """Run the model as far as the prompt's last stop, and publish at each.

        Args:
            feed: Runs the model with `cache` on the tokens from one length to another.
            reads_all: Whether to go on until only the last token is left.
        """
        model_cache = self._memory.model_cache
        length = len(self.prompt)
        stops = choose_stops(model_cache, self.held, self._scope.known, length, self._spans)
        if reads_all and self.held < length - 1 and length - 1 not in stops:
            stops.append(length - 1)
        span_ends = {end for _, end in self._spans}
        for stop in stops:
            feed(self.held, stop)
            self.held = stop
            ids = self.prompt[:stop]
            self._pool.publish(
                self._memory, self.cache, 0, ids, self._scope.salt, stop in span_ends
            )

    def publish_answer(self, cache: Any, row: int, answer: Any) -> None:
        """Publish the prompt and as much of these further ids as a row of `cache` holds."""
        ids = np.concatenate([self.prompt, np.asarray(answer, np.int64)])
        self._pool.publish(self._memory, cache, row, ids, self._scope.salt)
