"""The types that the public functions show to a type checker."""

from __future__ import annotations

from typing import Any, Protocol, TypeVar

Tensor = Any
"""A tensor of any framework that has `__dlpack__`."""

Indices = Any
"""A list of integers, or an int32 or int64 tensor."""


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


TensorT = TypeVar("TensorT")
"""The type of an input whose framework the result takes."""

OutT = TypeVar("OutT", bound=SupportsDLPack)
"""The type of `out`. The bound keeps None from matching it."""
