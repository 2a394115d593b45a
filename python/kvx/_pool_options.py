"""The formats and the scales of a caller's pools, for kvx.ops and for compiled programs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _core, _options
from ._typing import Tensor


def pool_formats(
    caller: str, format: str | None, key_format: str | None, value_format: str | None
) -> tuple[str | None, str | None]:
    """The names of the two pools' formats."""

    def named(name: str, value: str | None) -> str | None:
        return None if value is None else _options.format_name(name, value, caller)

    both = named("format", format)
    return named("key_format", key_format) or both, named("value_format", value_format) or both


def pool_scale(caller: str, name: str, value: Tensor) -> Tensor:
    """Tensors pass as they are, but numbers, lists and float64 from numpy become float32."""
    is_tensor = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray | np.generic)
    if value is None or is_tensor:
        return value
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "fiu":
        raise TypeError(f"{caller}: {name} is {value!r} but must hold numbers.")
    return numbers.astype(np.float32, copy=False)


def written_scale(name: str, value: Tensor) -> Tensor:
    """The same for `store`, which writes scales for each slot, and so must not convert those."""
    scale = pool_scale("store", name, value)
    return value if getattr(scale, "ndim", 0) > 1 else scale


def value_dim_of_pool(row: int, item_bytes: int, query_dim: int, options: Mapping[str, Any]) -> int:
    """The last axis of `paged_attention`'s output, from that of `v_pool` and the call's options."""
    _, name = pool_formats(
        "paged_attention", options.get("format"), None, options.get("value_format")
    )
    if name is None:
        return row
    return _core.dim_of_pool(name, int(row) * item_bytes, int(query_dim))
