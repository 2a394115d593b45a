"""kvx.asarray, kvx.empty and kvx.zeros."""

from __future__ import annotations

from collections.abc import Iterable
from reprlib import repr as brief
from typing import Any

import numpy as np

from .. import _core, _options
from .._core import Array
from .._frameworks import EXTENSION_CODES, from_dlpack, is_capsule
from .._tracing import untraced
from .dtypes import dlpack_type, parse_dtype
from .host import from_values, values_of


def _as_array(x: Any, dtype: str | None) -> Array:
    if isinstance(x, Array):
        return x
    if hasattr(x, "__dlpack__") or is_capsule(x):
        return from_dlpack(x)
    values = np.asarray(x)
    if values.dtype.kind in "OSUMm":
        raise TypeError(f"asarray: x is {brief(x)} but must be a tensor, or numbers in lists.")
    # Straight from Python's numbers, numpy refuses one that the dtype cannot hold.
    return from_dlpack(values if dtype in (None, *EXTENSION_CODES) else np.asarray(x, dtype))


@untraced
def asarray(x: Any, dtype: Any = None, device: str | None = None) -> Array:
    """Make an array of any framework's tensor, or of numbers.

    Args:
        x: A tensor with `__dlpack__`, or whatever `numpy.asarray` takes.
        dtype: The element type, as any framework names it; by default that of `x`.
        device: One of `kvx.devices()`; by default that of `x`.

    Returns:
        An array that shares the memory of `x`, unless the dtype or the device needs a copy.

    Raises:
        TypeError: `x` does not hold numbers, or the dtype is unknown.
        ValueError: The lists differ in length, or the device is unknown.
        DeviceError: The device is not available.

    Example:
        >>> kvx.asarray([[1, 2], [3, 4]], dtype="bfloat16")[:, 1]
        kvx.Array([2., 4.], dtype=bfloat16, device=cpu)
    """
    name = None if dtype is None else parse_dtype("asarray", dtype)
    array = _as_array(x, name)
    device = array.device if device is None else device
    if name is None or name == array.dtype:
        return array.to(device)
    return from_values(values_of(array), name, device)


@untraced
def _make(operation: str, shape: Any, dtype: Any, device: str | None, is_zeroed: bool) -> Array:
    has_axes = isinstance(shape, Iterable) and getattr(shape, "ndim", None) != 0
    entries = shape if has_axes else [shape]
    sizes = [_options.integer("a size in shape", size, operation) for size in entries]
    if min(sizes, default=0) < 0:
        raise ValueError(f"{operation}: shape is {brief(shape)}, but no size can be negative.")
    code, bits = dlpack_type("float32" if dtype is None else parse_dtype(operation, dtype))
    return _core.make_array(operation, sizes, code, bits, str(device or "cpu"), is_zeroed)


def empty(shape: int | Iterable[int], dtype: Any = None, device: str | None = None) -> Array:
    """Make a row-major array whose elements are not set.

    Args:
        shape: The size of each axis, of which there may be 16.
        dtype: The element type, as any framework names it; by default float32.
        device: One of `kvx.devices()`; by default the CPU.

    Returns:
        A new, writable array.

    Raises:
        TypeError: A size is no integer, or the dtype is unknown.
        ValueError: A size is negative, or the device is unknown.
        MemoryError: There is no room for it.
    """
    return _make("empty", shape, dtype, device, is_zeroed=False)


def zeros(shape: int | Iterable[int], dtype: Any = None, device: str | None = None) -> Array:
    """Make a row-major array of zeros.

    Args:
        shape, dtype, device: As `empty` takes them.

    Returns:
        A new, writable array.

    Raises:
        Exception: Any that `empty` raises.

    Example:
        >>> pool = kvx.zeros((8, 16, 2, 64), "float16")
        >>> pool.nbytes, pool.strides
        (32768, (4096, 256, 128, 2))
    """
    return _make("zeros", shape, dtype, device, is_zeroed=True)
