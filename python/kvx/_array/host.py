"""An array's elements on their way to numpy and back. All that is no view goes this way."""

from __future__ import annotations

import numpy as np

from .. import _core
from .._core import Array
from .._frameworks import EXTENSION_CODES, UNSIGNED_CODE, to_numpy
from .dtypes import Values, decode, dlpack_type, encode


def bits_of(array: Array) -> Values:
    """The elements as they are stored. They share the array's memory if the host can reach it."""
    if array.dtype in EXTENSION_CODES:
        return to_numpy(_core.retyped(array, UNSIGNED_CODE))
    return to_numpy(array)


def values_of(array: Array) -> Values:
    return decode(bits_of(array), array.dtype)


def from_bits(bits: Values, dtype: str, device: str) -> Array:
    """An array that takes over those bits."""
    array = _core.take_array("asarray", "x", np.asarray(bits))
    return _core.retyped(array, dlpack_type(dtype)[0]).to(device)


def from_values(values: Values, dtype: str, device: str) -> Array:
    return from_bits(encode(values, dtype), dtype, device)
