"""mlx-lm's `max_kv_size`: a layer that shows each query what a `RotatingKVCache` would."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

from .._adapter.model_cache import Options
from .._options import integer
from ._batch import MlxBatch
from ._layers import Layer

_FIRST_TOKENS = 4  # mlx-lm's make_prompt_cache keeps this many of a prompt's first tokens.


def checked_size(max_kv_size: Any, options: Options) -> int:
    """`max_kv_size` as an integer. It raises if the size is too small, or options contradict it."""
    size = integer("max_kv_size", max_kv_size, "make_prompt_cache")
    if size <= _FIRST_TOKENS:
        raise ValueError(
            f"make_prompt_cache: max_kv_size is {size} but must be more than the {_FIRST_TOKENS} "
            "first tokens that it keeps."
        )
    if options.get("window") is not None or options.get("sink_tokens") or options.get("shift"):
        raise ValueError(
            "make_prompt_cache: max_kv_size sets window and sink_tokens, and does not shift. "
            "Give either it or them."
        )
    return size


def window_options(max_kv_size: int) -> Options:
    """The options with which kvx holds every token that a `RotatingLayer` may show."""
    return {"window": max_kv_size, "sink_tokens": _FIRST_TOKENS}


class RotatingLayer(Layer):
    """A layer whose masks narrow kvx's window down to what mlx-lm's rotating cache holds.

    Before each step, that cache drops the oldest tokens but the first four, until it has room for
    one more. The step's queries then slide a window of `max_kv_size` over what is left. In a batch,
    and ever after, it no longer keeps the first four.
    """

    def __init__(self, batch: MlxBatch, index: int, max_size: int, keeps_first: bool) -> None:
        super().__init__(batch, index)
        self._max_size = max_size
        self._keeps_first = keeps_first

    def _with_batch(self, batch: MlxBatch) -> RotatingLayer:
        keeps_first = self._keeps_first and not batch.is_ragged
        return RotatingLayer(batch, self._index, self._max_size, keeps_first)

    def _check_can_join(self) -> None:
        if self._keeps_first and self._longest_row() > self._max_size:
            raise ValueError(
                f"A cache that has run past its max_kv_size of {self._max_size} cannot join a "
                "batch, where mlx-lm drops its first tokens. Give the batch a new cache and the "
                "whole prompt."
            )

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> Any:
        """Make the attention mask for the next tokens, for a model without windows of its own."""
        length = self._longest_row()
        if length + N <= self._max_size:
            return super().make_mask(N, return_array, window_size)
        dropped = length - (self._max_size - 1)
        if not self._keeps_first or self._batch.is_ragged or dropped <= 0:
            return super().make_mask(N, return_array, self._max_size)
        # kvx's masks have a column for every token, also for those that the window has freed.
        held = create_causal_mask(N, length - dropped, self._max_size)
        gap = mx.zeros((N, dropped), mx.bool_)
        return mx.concatenate([held[:, :_FIRST_TOKENS], gap, held[:, _FIRST_TOKENS:]], axis=1)
