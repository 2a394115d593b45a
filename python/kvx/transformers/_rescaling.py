"""Models such as Phi-3, which throw a cache away when the text outgrows their short RoPE.

Their `prepare_inputs_for_generation` does this, and the model then makes a `DynamicCache`:

    if cache and input_ids.shape[1] > limit >= cache.get_seq_length():
        cache = None
"""

from __future__ import annotations

import warnings
from types import FrameType
from typing import Any

_LIMIT = "original_max_position_embeddings"


def answer_truth_test(caller: FrameType, cache: Any) -> bool:
    """What `bool(cache)` gives. It is False only where that keeps an empty cache in use.

    Args:
        caller: The frame that asks.
        cache: The kvx cache.
    """
    code = caller.f_code
    if code.co_name != "prepare_inputs_for_generation" or _LIMIT not in code.co_names:
        return True
    length = cache.get_seq_length()
    if length == 0:
        return False
    arguments = caller.f_locals
    limit = getattr(arguments["self"].config, _LIMIT, 0)
    if length <= limit < arguments["input_ids"].shape[1]:
        warnings.warn(
            f"kvx holds only the first {length} tokens of this text. Past {limit} tokens the model "
            "computes all keys anew in a cache of its own, to which kvx's options do not apply. "
            "To go on in kvx, call generate again with the longer text and a new cache.",
            RuntimeWarning,
            stacklevel=3,
        )
    return True
