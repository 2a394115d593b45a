"""Where the elements of a view lie. numpy does the reckoning, so its rules and errors hold."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .. import _core
from .._core import Array
from .dtypes import Values

_ANCHOR = np.zeros(1, np.uint8)


def _outline(array: Array) -> Values:
    """An array of bytes with this one's layout. It has no memory, so it must never be read."""
    return as_strided(_ANCHOR, array.shape, _core.element_strides(array), writeable=False)


def _view_like(array: Array, outline: Values) -> Array:
    offset = outline.ctypes.data - _ANCHOR.ctypes.data
    return _core.view_of_array(array, outline.shape, outline.strides, offset)


def _is_basic(entry: Any) -> bool:
    if isinstance(entry, bool):
        return False
    return entry is None or entry is ... or isinstance(entry, int | np.integer | slice)


def sliced(array: Array, index: tuple[Any, ...]) -> Array | None:
    """The view that the index gives, or None if it picks elements by lists or masks."""
    if not all(map(_is_basic, index)):
        return None
    # Without an ellipsis, numpy would read the element that integers alone name.
    if not any(entry is ... for entry in index):
        index = (*index, ...)
    return _view_like(array, _outline(array)[index])


def transposed(array: Array, axes: tuple[Any, ...]) -> Array:
    return _view_like(array, _outline(array).transpose(*axes))


def swapped(array: Array, first: int, second: int) -> Array:
    return _view_like(array, _outline(array).swapaxes(first, second))


def reshaped(array: Array, sizes: tuple[Any, ...]) -> Array:
    """A view if the strides allow one, and else a copy."""
    shape = np.broadcast_to(_ANCHOR[0], array.shape).reshape(*sizes).shape
    strides = _strides_for(array, shape)
    if strides is None:
        return reshaped(_core.copy_of_array(array), (shape,))
    return _core.view_of_array(array, shape, strides, 0)


def _strides_for(array: Array, shape: tuple[int, ...]) -> list[int] | None:
    """Deals the array's evenly spaced runs out to the new axes, from the last axis on."""
    if math.prod(shape) == 0:
        return [0] * len(shape)
    axes = zip(array.shape, _core.element_strides(array), strict=True)
    unused = [(size, stride) for size, stride in axes if size > 1]
    run_size, run_stride = 1, 1
    strides = []
    for size in reversed(shape):
        if run_size == 1 and unused:
            run_size, run_stride = unused.pop()
        while run_size % size != 0:
            if not unused or unused[-1][1] != run_size * run_stride:
                return None
            run_size *= unused.pop()[0]
        strides.append(run_stride)
        run_size //= size
        run_stride *= size
    return strides[::-1]


def places(array: Array) -> tuple[Array, Values]:
    """The memory from the array's lowest element to its highest, and each element's place in it."""
    strides = _core.element_strides(array)
    offsets: Any = np.zeros((), np.int64)
    for size, stride in zip(array.shape, strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(size) * stride)
    lowest, highest = int(offsets.min(initial=0)), int(offsets.max(initial=0))
    span = _core.view_of_array(array, (highest - lowest + 1,), (1,), lowest)
    return span, np.asarray(offsets - lowest)
