"""What one request may take from the published prefixes, and what it may add to them."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from .._arguments import Salt, token_ids
from .._cache import Cache
from .._sequence import Sequence
from .fed_ids import Ids
from .rope import Settings, rescaling_length


class PrefixScope(NamedTuple):
    """The limits on a request's sharing. `match` leaves them on its cache, for `publish`."""

    salt: Salt
    prompt: Ids
    """The ids that `match` was given."""
    rescaling_length: float
    """With RoPE that rescales, a pass that ends beyond this makes other keys than a shorter one."""
    max_tokens: int = sys.maxsize
    """How many of the request's first tokens may be shared."""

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

    def match(self, cache: Cache) -> Sequence:
        """A sequence with the longest published prefix that leaves the model a token to compute."""
        ids = self.prompt
        prompt_length = len(ids)
        if prompt_length > self.max_tokens:
            return cache.sequence()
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
