"""Tells when a model is fed a whole prompt, although the cache holds the start of it."""

from __future__ import annotations

import numpy as np

from .fed_ids import Ids, agreeing_length

# Fewer ids than this could equal a text's first ones by chance.
MIN_REPEATED_IDS = 8


def restarts_prompt(prompt: Ids, fed: Ids, held: int) -> bool:
    """Whether the first ids fed after a match are the prompt's start, and not its rest."""
    rest = prompt[held:]
    repeated = agreeing_length(prompt, fed)
    if repeated < max(min(held, len(fed), MIN_REPEATED_IDS), 2):
        return False
    # A short rest may equal the prompt's start by chance. mlx-lm feeds the last id on its own.
    is_whole_prompt = repeated == len(fed) >= len(prompt) - 1 and len(fed) > len(rest)
    goes_on = agreeing_length(rest, fed) == min(len(rest), len(fed))
    return is_whole_prompt or not goes_on


def repeats_held_ids(held: Ids, fed: Ids) -> bool:
    """Whether the fed ids start as the held ones do, in a text that does not just repeat itself."""
    length = min(len(held), len(fed))
    if length < MIN_REPEATED_IDS or not np.array_equal(held[:length], fed[:length]):
        return False
    text = np.concatenate([held, fed])
    is_periodic = len(fed) > length and np.array_equal(text[length:], text[:-length])
    return not is_periodic and len(set(held.tolist())) > 1
