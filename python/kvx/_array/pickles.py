"""Arrays in pickles. Those name `restore` and its module, so neither may ever move."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import _core
from .._core import Array
from .dtypes import dlpack_type
from .host import bits_of

_VERSION = 1


def reduce(array: Array) -> tuple[Any, ...]:
    return restore, (_VERSION, array.shape, array.dtype, array.device, bits_of(array).tobytes())


def restore(version: int, *fields: Any) -> Array:
    if version != _VERSION:
        raise ValueError(f"This pickle has an array of version {version}. Upgrade kvx.")
    shape, dtype, device, data = fields
    array = _core.make_array("loads", shape, *dlpack_type(dtype), "cpu", False)
    bits = bits_of(array)
    bits[...] = np.frombuffer(data, bits.dtype).reshape(shape)
    return array.to(device)
