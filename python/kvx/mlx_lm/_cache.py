"""The cache objects that mlx-lm sees."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import cache as mlx_cache
from mlx_lm.models.base import create_causal_mask

from .._cache import Stats
from .._sequence import Sequence
from ._rows import Pool, Rows
from ._step import Step, past_width
from ._survey import Survey, survey


def make_prompt_cache(model: Any, **options: Any) -> list[Any]:
    """A cache for mlx-lm's `prompt_cache=`, with one entry for each of the model's own.

    The options are those of `kvx.Cache`. The format is by default the dtype that the model runs in,
    and the device the one that MLX computes on. Caches that are made for one model with the same
    options share their memory and its limit, and can be batched.
    """
    found, caches = own_caches("make_prompt_cache", model)
    pool = Pool.find(model, found, options)
    return replace_layers(caches, Rows(pool, [pool.cache.sequence()], ragged=False))


def check_model(operation: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{operation}: model is of type {type(model).__name__}. Pass the model that "
            "mlx_lm.load returns."
        )


def own_caches(operation: str, model: Any) -> tuple[Survey, list[Any]]:
    """Which layers kvx can hold, and mlx-lm's caches for all."""
    check_model(operation, model)
    found, caches = survey(model), list(mlx_cache.make_prompt_cache(model))
    if not found.layers:
        kinds = ", ".join(sorted({type(own).__name__ for own in caches}))
        raise ValueError(
            f"{operation}: this model has only {kinds} layers, which kvx does not hold. "
            "Use mlx-lm's own cache."
        )
    return found, caches


def replace_layers(caches: list[Any], rows: Rows) -> list[Any]:
    for index, stored in enumerate(rows.pool.layers):
        caches[stored.place] = Layer(rows, index)
    return caches


class _Unsaveable:
    """mx.eval skips it, and mlx-lm's save_prompt_cache refuses it with these words."""

    def __repr__(self) -> str:
        return "kvx holds these tokens in its own format: use kvx.mlx_lm.save."


class Layer:
    """One attention layer, of one prompt or of a batch."""

    state = (_Unsaveable(),)

    def __init__(self, rows: Rows, index: int) -> None:
        self._rows = rows
        self._index = index
        self._remaining: list[int] | None = None  # of each row's prompt, before its padding
        self._step: Step | None = None

    @property
    def _lengths(self) -> list[int]:
        return self._rows.lengths(self._index)

    @property
    def offset(self) -> Any:
        return mx.array(self._lengths) if self._rows.ragged else self._lengths[0]

    def size(self) -> int:
        return max(self._lengths, default=0)

    def empty(self) -> bool:
        return self.size() == 0

    @property
    def nbytes(self) -> int:
        rows, pool = self._rows, self._rows.pool
        rows.settle()
        tables = (np.asarray(sequence.block_table(self._index)) for sequence in rows.sequences)
        blocks = sum(int(np.count_nonzero(table >= 0)) for table in tables)
        return blocks * pool.cache.block_size * pool.slot_bytes[self._index]

    def stats(self) -> Stats:
        """The memory of all layers, and of all caches that share it."""
        return self._rows.pool.cache.stats()

    def update_and_fetch(self, keys: Any, values: Any) -> tuple[Any, Any]:
        rows, (batch, _, new, _) = self._rows, keys.shape
        if batch != len(rows.sequences):
            if rows.ragged or not self.empty():
                raise ValueError(
                    f"update_and_fetch: the cache holds {len(rows.sequences)} sequences but the "
                    f"model passed {batch}. Use a new cache."
                )
            rows.set([rows.pool.cache.sequence() for _ in range(batch)])
        if self._index == 0 and rows.lengths(0) != rows.lengths(len(rows.pool.layers) - 1):
            raise ValueError(
                "update_and_fetch: an interrupted forward pass left more tokens in the first layer "
                "than in the last. Call trim_prompt_cache(cache, 0) to drop that step."
            )
        counts = [new] * batch
        if self._remaining is not None:
            counts = [min(left, new) for left in self._remaining]
            self._remaining = [max(left - new, 0) for left in self._remaining]
        self._step = Step(rows, self._index, keys, values, counts)
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        """For the later layers that share this one's keys and values."""
        if self._step is None:
            raise RuntimeError("keys_and_values: call update_and_fetch first.")
        return self._step.keys_and_values()

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> Any:
        pool, lengths = self._rows.pool, self._lengths
        own_window = pool.layers[self._index].window
        window = window_size or own_window
        if pool.fused and not return_array and window == own_window:
            return "causal" if N > 1 else None  # kvx knows the window, and holds no padding
        past = past_width(self._rows, self._index, lengths)
        padding = mx.array([max(past - length, 0) for length in lengths])
        return create_causal_mask(
            N, past, window, left_padding=padding if self._rows.ragged else None
        )

    def _edited(
        self, edit: Hashable, make: Callable[[], list[Sequence]], ragged: bool | None = None
    ) -> Layer:
        ragged = self._rows.ragged if ragged is None else ragged
        return Layer(self._rows.edited(self._index, edit, make, ragged), self._index)

    def _become(self, other: Layer) -> None:
        self.__dict__ = other.__dict__

    def is_trimmable(self) -> bool:
        return True

    def trim(self, n: int) -> int:
        """Also drops an unfinished step."""
        if n < 0:
            raise ValueError(f"trim: the count is {n} but must be 0 or more.")
        self._rows.settle()
        n = min(n, max(map(len, self._rows.sequences), default=0))

        def shortened() -> list[Sequence]:
            forks = self._rows.forks()
            for fork in forks:
                fork.truncate(max(len(fork) - n, 0))
            return forks

        self._become(self._edited(("trim", n), shortened))
        return n

    def __deepcopy__(self, _: object = None) -> Layer:
        return self._edited("copy", self._rows.forks)

    __copy__ = __deepcopy__

    def _joined(self, layers: list[Any]) -> Layer:
        for layer in layers:
            if not isinstance(layer, Layer) or layer._rows.pool is not self._rows.pool:
                raise ValueError(
                    "A batch needs every prompt's cache from kvx.mlx_lm.make_prompt_cache, with "
                    "the same model and options. Pass one for each prompt."
                )
        parts = tuple(layer._rows for layer in layers)
        return self._edited(parts, lambda: [own for part in parts for own in part.forks()], True)

    @classmethod
    def merge(cls, caches: list[Layer]) -> Layer:
        return caches[0]._joined(caches)

    def extend(self, other: Layer) -> None:
        self._become(self._joined([self, other]))

    def _selected(self, rows: tuple[int, ...], ragged: bool) -> Layer:
        self._rows.settle()
        sequences = self._rows.sequences
        return self._edited((rows, ragged), lambda: [sequences[i].fork() for i in rows], ragged)

    def filter(self, batch_indices: Any) -> None:
        self._become(self._selected(tuple(np.asarray(batch_indices).tolist()), True))

    def extract(self, idx: int) -> Layer:
        return self._selected((idx,), False)

    def prepare(
        self, *, left_padding: Any = None, lengths: Any = None, right_padding: Any = None
    ) -> None:
        if (left_padding is not None and any(left_padding)) or lengths is None:
            raise ValueError("prepare: kvx takes prompts padded on the right, with their lengths.")
        self._remaining = [int(length) for length in lengths]

    def finalize(self) -> None:
        self._remaining = None

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> NoReturn:
        raise ValueError(
            f"kv_bits is {bits}, but kvx quantizes by itself. Leave it out, and pass a format such "
            "as 'int8' to make_prompt_cache."
        )

    def __repr__(self) -> str:
        return f"<kvx.mlx_lm layer: {self._lengths} tokens>"
