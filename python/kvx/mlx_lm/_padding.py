"""Finds the models whose answers depend on the padding in one of mlx-lm's batches.

Some of mlx-lm's models feed padding into a recurrent state, or do not mask it. Their batches are
wrong with any cache. Only running a model shows that, so it is done when padding first comes.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import mlx.core as mx

from . import _stock

# With no such fault, the two runs compute the same numbers. This only allows for rounding.
_RELATIVE_TOLERANCE = 1e-3


class PaddingCheck:
    """Tries one model with mlx-lm's own cache, at most once. It does not keep the model alive."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)

    def check(self) -> None:
        """Raise ValueError if padding would change the model's answers."""
        if self._padding_matters:
            raise ValueError(
                "In mlx-lm, the padding of a batch changes this model's answers, with any cache. "
                "Pass prefill_batch_size=1, or prompts of one length."
            )

    @functools.cached_property
    def _padding_matters(self) -> bool:
        model = self._model()
        if model is None:
            return False
        try:
            first = _logits_after_padding(model, padding_id=0)
            second = _logits_after_padding(model, padding_id=1)
        except (AttributeError, TypeError, ValueError):
            # mlx-lm cannot batch the model at all, and the real batch will show why.
            return False
        # A model may rule out some tokens with a logit of minus infinity.
        largest = float(mx.where(mx.isfinite(first), mx.abs(first), 0).max())
        return not mx.allclose(first, second, rtol=0, atol=_RELATIVE_TOLERANCE * largest).item()


def _logits_after_padding(model: Any, padding_id: int) -> Any:
    """The next logits of a row that was padded, as mlx-lm's `BatchGenerator` does it."""
    rows = _stock.stock_caches(model), _stock.stock_caches(model)
    caches = [first.merge([first, second]) for first, second in zip(*rows, strict=True)]
    for cache in caches:
        cache.prepare(lengths=[4, 2], right_padding=[0, 2])
    model(mx.array([[2, 3, 4, 5], [2, 3, padding_id, padding_id]]), cache=caches)
    for cache in caches:
        cache.finalize()
    return model(mx.array([[6], [4]]), cache=caches)[1]
