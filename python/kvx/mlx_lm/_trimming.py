"""The answer to mlx-lm's `is_trimmable`, which stands for two questions.

`LRUPromptCache` asks whether a cache can go back to any length, and drops the shorter entries if
so. Once a window has freed tokens, the answer is no.

Speculative decoding only needs to take back a few drafts, which a window allows. It asks once
itself, and again through each `trim_prompt_cache`. After a no, that function leaves the rejected
drafts in the cache, and the model goes on with wrong tokens. So these two are told yes, and `trim`
raises for a count that is out of reach.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._sequence import Sequence
from ._batch import MlxBatch
from ._callers import find_call
from ._stock import stock_caches

_SPECULATE = "speculative_generate_step"
_TRIM = "trim_prompt_cache"


def is_trimmable(batch: MlxBatch) -> bool:
    """Whether the batch can be trimmed as far as the caller needs."""
    call = find_call(_SPECULATE, _TRIM)
    if call is None:
        return _can_go_back_to_any_length(batch)
    if call.f_code.co_name == _SPECULATE:
        _move_cut_between_models(call.f_locals)
    return True


def _can_go_back_to_any_length(batch: MlxBatch) -> bool:
    model_cache = batch.model_cache
    if not model_cache.adds_window and not any(spec.window for spec in model_cache.layout.layers):
        return True
    batch.flush()
    # A window frees the tokens just after the sinks first. Two lengths are tried, because one of
    # them may be the start of the latest step, which is always in reach.
    sinks = model_cache.options.get("sink_tokens") or 0
    lengths = sinks + 1, sinks + 2
    return all(_can_go_back(sequence, n) for sequence in batch.sequences for n in lengths)


def _can_go_back(sequence: Sequence, length: int) -> bool:
    with sequence._fork_in_mid_step() as fork:
        try:
            fork.truncate(min(length, len(fork)))
        except ValueError:
            return False
    return True


def _move_cut_between_models(variables: Mapping[str, Any]) -> None:
    """Give the model and its draft model each their own part of a joined prompt cache.

    Speculative decoding has just cut that list at `len(model.layers)`. The cut is in the wrong
    place if layers share a cache, as in Gemma 4, or have none, or have several. Both parts are
    new lists, so the program's own list stays as it is.

    Args:
        variables: Those of the running `speculative_generate_step`.
    """
    model_part = variables.get("model_cache")
    draft_part = variables.get("draft_cache")
    if not isinstance(model_part, list) or not isinstance(draft_part, list):
        return
    joined = model_part + draft_part
    cut = len(stock_caches(variables["model"]))
    if len(joined) == cut + len(stock_caches(variables["draft_model"])):
        model_part[:] = joined[:cut]
        draft_part[:] = joined[cut:]
