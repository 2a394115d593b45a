"""What one request may take from the published prefixes, and what it may add to them."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from .._arguments import Salt, token_ids
from .._cache import Cache
from .._sequence import Sequence
from .fed_ids import Ids
from .model_cache import ModelCache
from .rope import Settings, rescaling_length
from .stops import Span, needs_stops, unpack_stop


class PrefixScope(NamedTuple):
    """The limits on a request's sharing. `match` leaves them on its cache, for `publish`."""

    salt: Salt
    prompt: Ids
    """The ids that `match` was given."""
    rescaling_length: float
    """With RoPE that rescales, a pass that ends beyond this makes other keys than a shorter one."""
    max_tokens: int = sys.maxsize
    """How many of the request's first tokens may be shared."""
    known: int = 0
    """Where the prompt parts from all earlier ones, if the model needs stops."""

    @classmethod
    def for_prompt(cls, settings: Settings, prompt: Any, salt: Salt) -> PrefixScope:
        """The scope of a request with this prompt, to a model with these settings."""
        scope = cls(salt, np.asarray(token_ids("match", prompt)), rescaling_length(settings))
        if len(scope.prompt) > scope.rescaling_length:
            return scope.limited_to(0)
        return scope

    def limited_to(self, count: int) -> PrefixScope:
        """This scope, but sharing at most `count` tokens."""
        return self._replace(max_tokens=min(self.max_tokens, count))

    def match(
        self, model_cache: ModelCache, spans: list[Span] | None = None
    ) -> tuple[Sequence, bytes]:
        """The longest published prefix that leaves the model a token to compute, and its states."""
        cache = model_cache.cache
        if len(self.prompt) > self.max_tokens:
            return cache.sequence(), b""
        has_states = bool(model_cache.layout.other_states)
        if not has_states and not spans:
            return self._match_blocks(cache), b""
        sequence, stop = cache._resume(self.prompt, self.salt, has_states, spans or [])
        return sequence, stop and unpack_stop(model_cache, sequence, stop)

    def with_known(self, model_cache: ModelCache) -> PrefixScope:
        """This scope, with `known` set."""
        if not needs_stops(model_cache):
            return self
        return self._replace(known=model_cache.cache._known_length(self.prompt, self.salt))

    def _match_blocks(self, cache: Cache) -> Sequence:
        ids = self.prompt
        prompt_length = len(ids)
        # Cache.match gives whole blocks and never all the tokens. With one token added, the
        # prompt's last block can match too, and then only its last token is taken back.
        sequence = cache.match(np.append(ids, 0), salt=self.salt)
        longest = max(prompt_length - 1, 0)
        try:
            sequence.truncate(min(len(sequence), longest))
        except ValueError:
            # A window has freed a token that the shorter sequence would need.
            return cache.match(ids, salt=self.salt)
        return sequence
