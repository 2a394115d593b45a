"""Lets assisted decoding go on from a filled cache, although it feeds the whole prompt."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ._cache import Cache

# A drafter that asks for these reads them for all of the prompt.
_OUTPUT_FLAGS = "output_hidden_states", "return_shared_kv_states"


@contextlib.contextmanager
def leaving_out_held_tokens(model: Any, cache: Cache) -> Iterator[None]:
    """Cuts the tokens that the cache holds off the model's first pass with it."""
    held = cache._batch.layer_lengths[0]

    def cut(_module: Any, arguments: Any, keywords: Any = None) -> Any:
        nonlocal held
        # Other threads may be running the model too.
        if not held or not keywords or keywords.get("cache") is not cache:
            return None
        start, held = held, 0
        if any(keywords.get(flag) for flag in _OUTPUT_FLAGS):
            cache.reset()
            return None
        by_token = "input_ids", "position_ids", "token_type_ids"
        rest = {
            name: value[..., start:]
            for name, value in keywords.items()
            if name.endswith(by_token) and value is not None
        }
        return arguments, keywords | rest

    with model.register_forward_pre_hook(cut, with_kwargs=True):
        yield
