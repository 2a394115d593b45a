"""The element types of an array, and casts between them.

numpy lacks bfloat16 and the two fp8 types. Those travel as their *bits*, in unsigned integers.
"""

from __future__ import annotations

import contextlib
from functools import cache
from reprlib import repr as brief
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .. import _core
from .._frameworks import EXTENSION_CODES, UNSIGNED_CODE, dtype_name

Values = npt.NDArray[Any]

# DLPack's codes, by numpy's kinds.
_CODES = {"i": 0, "u": UNSIGNED_CODE, "f": 2, "c": 5, "b": 6}
_NUMPY_NAMES = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
_NUMPY_NAMES += [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_FORMAT_DTYPES = {"fp8": "float8_e4m3fn"}
_SIGN_BIT = 0x80
_NAN_CODE = 0x7F


class _Float8(NamedTuple):
    mantissa_bits: int
    bias: int
    overflow_code: int
    """The first code that is not finite. A value that is too large gets it."""


_FLOAT8 = {"float8_e4m3fn": _Float8(3, 7, _NAN_CODE), "float8_e5m2": _Float8(2, 15, 0x7C)}


def parse_dtype(operation: str, dtype: Any) -> str:
    """The name of any framework's dtype, or of any spelling that numpy or a Cache takes."""
    name = dtype_name(dtype).strip().lower()
    # numpy goes first, for which "f" is float32. But by "f16" it would mean 16 bytes.
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        known = np.dtype(dtype if isinstance(dtype, str | np.dtype) else name)
        if known.name in _NUMPY_NAMES:
            return known.name
    with contextlib.suppress(ValueError):
        name = _core.format_name(name.encode(errors="replace").decode())
    name = _FORMAT_DTYPES.get(name, name)
    if name in _NUMPY_NAMES or name in EXTENSION_CODES:
        return name
    raise TypeError(
        f"{operation}: dtype is {brief(dtype)}. Choose one of "
        f"{', '.join([*_NUMPY_NAMES, *EXTENSION_CODES])}."
    )


def dlpack_type(name: str) -> tuple[int, int]:
    """DLPack's code and width."""
    if name in EXTENSION_CODES:
        return EXTENSION_CODES[name], 8 if name in _FLOAT8 else 16
    return _CODES[np.dtype(name).kind], 8 * np.dtype(name).itemsize


@cache
def _magnitudes(kind: _Float8) -> Values:
    """What each code without a sign stands for, as if none were infinite or NaN."""
    exponents, mantissas = np.divmod(np.arange(_SIGN_BIT), 1 << kind.mantissa_bits)
    significands = mantissas / (1 << kind.mantissa_bits) + (exponents > 0)
    magnitudes: Values = significands * 2.0 ** (np.maximum(exponents, 1) - kind.bias)
    return magnitudes.astype(np.float32)


def decode(bits: Values, name: str) -> Values:
    """The values, in a type that numpy has."""
    if name == "bfloat16":
        return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)
    if name not in _FLOAT8:
        return bits
    kind = _FLOAT8[name]
    magnitudes = _magnitudes(kind).copy()
    magnitudes[kind.overflow_code :] = np.nan
    if kind.overflow_code != _NAN_CODE:
        magnitudes[kind.overflow_code] = np.inf
    return np.asarray(np.concatenate([magnitudes, -magnitudes])[bits])


def encode(values: Values, name: str) -> Values:
    """New, row-major bits. Floats round to the nearest, and a tie to the even one."""
    if name not in EXTENSION_CODES:
        return values.astype(name, order="C")
    floats = values.astype(np.float32, order="C").reshape(-1)
    bits = _encode_bfloat16(floats) if name == "bfloat16" else _encode_float8(floats, _FLOAT8[name])
    return bits.reshape(values.shape)


def _encode_bfloat16(floats: Values) -> Values:
    words = floats.view(np.uint32)
    rounded = (words + 0x7FFF + (words >> 16 & 1)) >> 16
    # Rounding could carry a NaN into infinity.
    return np.where(np.isnan(floats), words >> 16 | 0x40, rounded).astype(np.uint16)


def _encode_float8(floats: Values, kind: _Float8) -> Values:
    magnitudes = _magnitudes(kind)[: kind.overflow_code + 1]
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    sizes = np.abs(floats)
    lower = np.searchsorted(midpoints, sizes, "left").astype(np.uint8)
    upper = np.searchsorted(midpoints, sizes, "right").astype(np.uint8)
    codes = np.where(lower % 2 == 0, lower, upper)
    codes[np.isnan(floats)] = _NAN_CODE
    codes[np.signbit(floats)] |= _SIGN_BIT
    return codes
