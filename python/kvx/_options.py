"""Cache options as people write them. The C++ library checks what they mean."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import re
from collections.abc import Callable
from fractions import Fraction
from reprlib import repr as brief
from typing import Any, TypeVar

import numpy as np

from . import _core
from ._arguments import path_bytes
from ._frameworks import dtype_name

_T = TypeVar("_T")

_MAX_LAYERS = 4096  # as in C++, but needed before a list of that length is made
_SIZE = re.compile(r"(\d[\d_]*\.?\d*|\.\d+)(e[+-]?\d\d?)?\s*(?:([kmgt])(i?))?(?:b|bytes?)?")


def integer(name: str, value: Any, owner: str = "Cache") -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{owner}: {name} is {brief(value)} but must be an integer.") from None
    if abs(number) >= 2**63:
        raise ValueError(f"{owner}: {name} is {brief(number)}, far beyond any limit.")
    return number


def byte_count(name: str, value: Any) -> int:
    """Bytes from a number, or from text such as "2GiB" (binary) or "1.5 gb" (decimal)."""
    if isinstance(value, float) and math.isfinite(value):
        value = int(value)
    if not isinstance(value, str):
        return integer(name, value)
    match = _SIZE.fullmatch(value.strip().lower()) if len(value) < 64 else None
    if not match:
        raise ValueError(
            f"Cache: {name} is {brief(value)} but must be a size such as '2GiB', '1.5 GB' or a "
            "number of bytes, with no commas."
        )
    digits, exponent, prefix, binary = match.groups()
    unit = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1) if prefix else 1
    return integer(name, int(Fraction(digits.replace("_", "") + (exponent or "")) * unit))


def format_name(name: str, value: Any) -> str:
    if not isinstance(value, str):
        if "float" not in dtype_name(value) and "int8" not in dtype_name(value):
            raise TypeError(f"Cache: {name} is {brief(value)} but must be a name such as 'int8'.")
        value = dtype_name(value)
    try:
        return _core.format_name(value.encode(errors="backslashreplace").decode())
    except ValueError as error:
        raise ValueError(f"Cache: {name}{str(error).removeprefix('format')}") from None


def per_layer(name: str, value: Any, layers: int, parse: Callable[[str, Any], _T]) -> list[_T]:
    """One parsed value for each layer, from one value or from a list of them."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return [parse(name, value)] * layers
    if len(value) != layers:
        raise ValueError(
            f"Cache: {name} has {len(value)} entries but there are {layers} layers. "
            "Give one value, or one for each layer."
        )
    return [parse(f"{name}[{layer}]", entry) for layer, entry in enumerate(value)]


def _head_scales(name: str, value: Any) -> list[float]:
    if value is None:
        return []
    plain = value.tolist() if hasattr(value, "tolist") else value
    entries = plain if isinstance(plain, list | tuple) else [plain]
    try:
        if not entries or any(isinstance(entry, str | bytes | bool) for entry in entries):
            raise TypeError
        return [float(entry) for entry in entries]
    except (TypeError, OverflowError):
        raise TypeError(
            f"Cache: {name} is {brief(value)} but must be a number, or one for each head."
        ) from None


def static_scales(name: str, value: Any, heads: list[int]) -> list[list[float]]:
    """Each layer's scales, from a number, one per head, or either of these for each layer."""
    layers = len(heads)
    plain = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(plain, list | tuple) and all(np.ndim(x) == 0 and x is not None for x in plain):
        fits_heads = set(heads) == {len(plain)}
        is_tensor = plain is not value
        if fits_heads and len(plain) == layers and not is_tensor and len(set(plain)) > 1:
            raise ValueError(
                f"Cache: {name} has {layers} numbers, and there are as many layers as heads. "
                "Write [[a], [b], ...] for one per layer, or a numpy array for one per head."
            )
        if fits_heads or len(plain) != layers:
            return [_head_scales(name, plain)] * layers
    return per_layer(name, plain, layers, _head_scales)


def layer_count(value: Any) -> int:
    layers = integer("layers", value)
    if not 1 <= layers <= _MAX_LAYERS:
        raise ValueError(f"Cache: layers is {layers} but must be from 1 to {_MAX_LAYERS}.")
    return layers


def optional_flag(name: str, value: Any) -> bool | None:
    if value is not None and not (isinstance(value, int | np.bool_) and value in (0, 1)):
        raise TypeError(f"Cache: {name} is {brief(value)} but must be True, False or None.")
    return None if value is None else bool(value)


def or_default(
    name: str, value: Any, defaults: list[_T], parse: Callable[[str, Any], _T]
) -> list[_T]:
    """Like per_layer, but None, alone or in the list, takes the default."""
    given = per_layer(name, value, len(defaults), lambda n, x: None if x is None else parse(n, x))
    return [default if x is None else x for x, default in zip(given, defaults, strict=True)]


def model_id(value: Any) -> str:
    if not isinstance(value, str | None):
        raise TypeError(f"Cache: model_id is {brief(value)} but must be text.")
    return (value or "").encode(errors="backslashreplace").decode()


def folder(name: str, value: Any) -> bytes:
    """It is made if need be. If that fails, the C++ library says why it is of no use."""
    path = path_bytes("Cache", name, value)
    with contextlib.suppress(OSError):
        os.makedirs(path, exist_ok=True)
    return path


def exact_tokens(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    if value is False or (isinstance(value, int) and value == 0):
        return 0, 0
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise TypeError(
            f"Cache: exact_tokens is {brief(value)} but must be (first, last), as (4, 32)."
        )
    return integer("exact_tokens[0]", value[0]), integer("exact_tokens[1]", value[1])
