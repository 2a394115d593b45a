"""The recurrent states that mlx-lm keeps beside kvx's layers, as bytes."""

from __future__ import annotations

import io
import re
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

from . import _stock
from ._layers import Layer

_NAME = re.compile(r"(\d+)\.(\d+)")


class _StatesWithOffset(ArraysCache):  # type: ignore[misc]
    """Lets a program read `cache[0].offset` after a match, although that layer is recurrent."""

    attention: Layer

    @property
    def offset(self) -> Any:
        return self.attention.offset


def kind_of(cache: Any) -> str:
    """The name of one of mlx-lm's own caches."""
    return "ArraysCache" if type(cache) is _StatesWithOffset else type(cache).__name__


def dump_states(caches: list[Any], row: int) -> bytes:
    states = {
        f"{index}.{part}": state[row : row + 1]
        for index, cache in enumerate(_stock.flatten(caches))
        if isinstance(cache, ArraysCache)
        for part, state in enumerate(cache.cache)
        if state is not None
    }
    if not states:
        return b""
    file = io.BytesIO()
    mx.save_safetensors(file, states)
    return file.getvalue()


def restore_states(caches: list[Any], data: bytes) -> None:
    """The inverse of `dump_states`, for a new prompt cache. `data` may be empty."""
    parts = _stock.flatten(caches)
    if isinstance(parts[0], ArraysCache):
        first = _StatesWithOffset(len(parts[0].cache))
        first.attention = next(part for part in parts if isinstance(part, Layer))
        parts[0] = first
        caches[:] = _stock.replace(caches, {0: first})
    if not data:
        return
    states: Any = mx.load(io.BytesIO(data), format="safetensors")
    # Another thread may go on with the cache, and could not evaluate this one's arrays.
    mx.eval(states)
    for name, state in states.items():
        found = _NAME.fullmatch(name)
        if found is None:
            raise ValueError("its states are not mlx-lm's. Load it with transformers.")
        parts[int(found[1])][int(found[2])] = state
