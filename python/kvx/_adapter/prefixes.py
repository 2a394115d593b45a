"""What one request may take from the published prefixes, and what it may add to them."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from .._arguments import Salt, token_ids
from .._cache import Cache
from .._sequence import Sequence
from .rope import Settings, rescaling_length


class PrefixScope(NamedTuple):
    """The limits on a request's sharing. `match` leaves them on its cache, for `publish`."""

    salt: Salt
    max_tokens: int
    """How many of the request's first tokens may be shared."""

    @classmethod
    def for_prompt(cls, settings: Settings, prompt: Any, salt: Salt) -> PrefixScope:
        """The scope of a request with this prompt, to a model with these settings."""
        prompt_length = token_ids("match", prompt).shape[0]
        limit = rescaling_length(settings)
        if limit == math.inf:
            return cls(salt, max_tokens=sys.maxsize)
        # With RoPE that rescales, the keys depend on the whole length. Only a prompt within the
        # limit is sure to have the keys that another request would compute.
        if prompt_length <= limit:
            return cls(salt, max_tokens=prompt_length)
        return cls(salt, max_tokens=0)

    def match(self, cache: Cache, prompt: Any) -> Sequence:
        """A sequence with the longest published prefix that leaves the model a token to compute."""
        ids = token_ids("match", prompt)
        prompt_length = ids.shape[0]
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

    def publish(self, sequence: Sequence, ids: Any) -> None:
        """Offer as many of the sequence's tokens as the scope allows. `ids` are their ids."""
        sequence.publish(ids[: self.max_tokens], salt=self.salt)
