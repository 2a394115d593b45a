"""kvx.Rope, and the `shift` option that takes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any

from . import _core, _options
from ._arguments import as_python


@dataclass(frozen=True, slots=True)
class Rope:
    """How a model turns its queries and keys by their positions. `Cache(shift=)` takes it.

    Attributes:
        frequencies: Radians a position for each pair of channels, as in a model's `inv_freq`, with
            any fixed scaling. The channels after the pairs are not turned.
        interleaved: Whether a pair is two neighbours. If not, it is the channels `i` and
            `i + len(frequencies)`.

    Raises:
        TypeError: `frequencies` is not a list of numbers, or `interleaved` is not True or False.

    Example:
        >>> rope = kvx.Rope(10_000.0 ** -(np.arange(0, 64, 2) / 64))
        >>> cache = kvx.Cache(2, 2, 64, window=1024, sink_tokens=4, shift=rope)
    """

    frequencies: Sequence[float]
    interleaved: bool = False

    def __post_init__(self) -> None:
        numbers = as_python(self.frequencies)
        if not isinstance(numbers, list | tuple) or not all(map(_is_number, numbers)):
            raise TypeError(
                f"Rope: frequencies is {brief(self.frequencies)} but must be a list of numbers, "
                "such as a model's inv_freq."
            )
        if not isinstance(self.interleaved, bool):
            raise TypeError(
                f"Rope: interleaved is {brief(self.interleaved)} but must be True or False."
            )
        object.__setattr__(self, "frequencies", tuple(map(float, numbers)))


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (type(value) is int and abs(value) < 2**53)


def _native(name: str, value: Any) -> _core.Rope | None:
    if value is None or value is False:
        return None
    if not isinstance(value, Rope):
        raise TypeError(
            f"Cache: {name} is {brief(value)} but must be a kvx.Rope. Only the adapters take True, "
            "as they know the model."
        )
    return _core.Rope(list(value.frequencies), value.interleaved)


def native_shifts(shift: Any, windows: list[int | None]) -> list[_core.Rope | None]:
    """Each layer's shift. A single Rope is for the layers that have a window."""
    if isinstance(shift, Rope) and any(windows):
        shift = [shift if window else None for window in windows]
    return _options.per_layer("shift", shift, len(windows), _native)
