"""Cache options as people write them. The C++ library checks what they mean.

Each parser takes the option's name, for its messages, and then the value.
"""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Callable
from datetime import timedelta
from fractions import Fraction
from reprlib import repr as brief
from typing import Any, TypeVar

import numpy as np

from . import _core
from ._arguments import as_python, path_bytes
from ._frameworks import dtype_name

_T = TypeVar("_T")

_SIZE = re.compile(
    r"""
    (?P<number> (?: \d[\d_]* \.? \d* | \.\d+ ) (?: e[+-]?\d\d? )? )
    \s*
    (?P<unit> (?: [kmgt] i? )? )
    (?: b | bytes? )?
    """,
    re.VERBOSE,
)
_SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_SIZE_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_MAX_SIZE_CHARACTERS = 63
_DURATION = re.compile(r"(?P<number>\d{1,12}(?:\.\d{0,9})?|\.\d{1,9})\s*(?P<unit>[a-z]*)")
_UNIT_NAMES = {1: "s sec second", 60: "m min minute", 3600: "h hr hour", 86400: "d day"}
_UNIT_NAMES[7 * 86400] = "w week"
_SECONDS = {name: seconds for seconds, names in _UNIT_NAMES.items() for name in names.split()}
_SECONDS |= {f"{name}s": seconds for name, seconds in _SECONDS.items() if len(name) > 1} | {"": 1}
_MAX_SECONDS = 100 * 365 * 86400


def integer(name: str, value: Any, owner: str = "Cache") -> int:
    message = f"{owner}: {name} is {{}} but must be an integer."
    if isinstance(value, bool):
        raise TypeError(message.format(value))
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(message.format(brief(value))) from None
    if abs(number) >= 2**63:
        raise ValueError(f"{owner}: {name} is {brief(number)}, far beyond any limit.")
    return number


def byte_count(name: str, value: Any, owner: str = "Cache") -> int:
    """Bytes from a number, or from text such as "2GiB" (binary) or "1.5 gb" (decimal)."""
    if isinstance(value, float) and math.isfinite(value):
        value = int(value)
    elif isinstance(value, str):
        size = len(value) <= _MAX_SIZE_CHARACTERS and _SIZE.fullmatch(value.strip().lower())
        if not size:
            raise ValueError(
                f"{owner}: {name} is {brief(value)} but must be a size such as '2GiB', '1.5 GB' or "
                "a number of bytes, with no commas."
            )
        value = int(Fraction(size["number"].replace("_", "")) * _SIZE_UNITS[size["unit"]])
    return integer(name, value, owner)


def seconds(name: str, value: Any, owner: str) -> float:
    """A duration from seconds, a timedelta, or text such as "30d" or "1.5 hours"."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, str):
        found = _DURATION.fullmatch(value.strip().lower())
        number = float(found["number"]) * _SECONDS.get(found["unit"], 0) if found else 0
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"{owner}: {name} is {brief(value)} but must be seconds, or as in '30d'.")
    if not 0 < number <= _MAX_SECONDS:
        raise ValueError(
            f"{owner}: {name} is {brief(value)} but must be a time above 0 and up to 100 years: "
            "seconds, or as in '90min', '12h' or '30d'."
        )
    return float(number)


def _valid_unicode(text: str) -> str:
    """C++ takes UTF-8, which cannot hold the lone surrogates that a Python string can."""
    return text.encode(errors="backslashreplace").decode()


def format_name(name: str, value: Any, caller: str = "Cache") -> str:
    """A format's own name, from any of its spellings or from any framework's dtype."""
    spelling = value if isinstance(value, str) else dtype_name(value)
    if not isinstance(value, str) and not re.search("float|int8", spelling):
        raise TypeError(f"{caller}: {name} is {brief(value)} but must be a name such as 'int8'.")
    try:
        return _core.format_name(_valid_unicode(spelling))
    except ValueError as error:
        raise ValueError(f"{caller}: {name}{str(error).removeprefix('format')}") from None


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
    """One layer's scales: none, one for all heads, or one for each."""
    if value is None:
        return []
    message = f"Cache: {name} is {brief(value)} but must be a number, or one for each head."
    entries = as_python(value)
    if not isinstance(entries, list | tuple):
        entries = [entries]
    # float() would take text and truth values too.
    if not entries or any(isinstance(entry, str | bytes | bool) for entry in entries):
        raise TypeError(message)
    try:
        return [float(entry) for entry in entries]
    except (TypeError, OverflowError):
        raise TypeError(message) from None


def _is_flat_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(x is not None and np.ndim(x) == 0 for x in value)


def static_scales(name: str, value: Any, heads: list[int]) -> list[list[float]]:
    """Each layer's scales, from a number, one per head, or either of these for each layer."""
    layers = len(heads)
    scales = as_python(value)
    if _is_flat_list(scales):
        # Its length tells whether a flat list is for the heads or for the layers. If both fit, a
        # tensor is for the heads, and a list is refused unless both readings are the same.
        fits_heads = set(heads) == {len(scales)}
        fits_layers = len(scales) == layers
        is_tensor = scales is not value
        if fits_heads and fits_layers and not is_tensor and len(set(scales)) > 1:
            raise ValueError(
                f"Cache: {name} has {layers} numbers, and there are as many layers as heads. "
                "Write [[a], [b], ...] for one per layer, or a numpy array for one per head."
            )
        if fits_heads or not fits_layers:
            return [_head_scales(name, scales)] * layers
    return per_layer(name, scales, layers, _head_scales)


def layer_count(value: Any) -> int:
    layers = integer("layers", value)
    # C++ checks this too, but only after lists of that length have been made.
    if not 1 <= layers <= _core.MAX_LAYERS:
        raise ValueError(f"Cache: layers is {layers} but must be from 1 to {_core.MAX_LAYERS}.")
    return layers


def optional_flag(name: str, value: Any) -> bool | None:
    if value is None:
        return None
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"Cache: {name} is {brief(value)} but must be True, False or None.")
    return bool(value)


def or_default(
    name: str, value: Any, defaults: list[_T], parse: Callable[[str, Any], _T]
) -> list[_T]:
    """Like per_layer, but None, alone or in the list, takes the default."""

    def parse_unless_none(entry_name: str, entry: Any) -> _T | None:
        return None if entry is None else parse(entry_name, entry)

    given = per_layer(name, value, len(defaults), parse_unless_none)
    return [default if x is None else x for x, default in zip(given, defaults, strict=True)]


def model_id(value: Any, owner: str = "Cache") -> str:
    if not isinstance(value, str | None):
        raise TypeError(f"{owner}: model_id is {brief(value)} but must be text.")
    return _valid_unicode(value or "")


def folder(name: str, value: Any) -> bytes:
    """A folder's path. The folder is made if need be."""
    path = path_bytes("Cache", name, value)
    if not os.path.lexists(path):  # C++ tells whether what exists is of use
        try:
            os.makedirs(path, exist_ok=True)
        except OSError as error:
            raise ValueError(
                f"Cache: {name} is {os.fsdecode(path)!r}, where no file can be made: "
                f"{error.strerror}. Name a folder that you may write to."
            ) from None
    return path


def exact_tokens(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    if isinstance(value, int) and value == 0:  # False too
        return 0, 0
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise TypeError(
            f"Cache: exact_tokens is {brief(value)} but must be (first, last), as (4, 32)."
        )
    return integer("exact_tokens[0]", value[0]), integer("exact_tokens[1]", value[1])


def precision(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f'precision is {value!r}, but must be "exact" or "fast".')
    return _core.precision_name(value)
