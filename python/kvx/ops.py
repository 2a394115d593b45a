"""Operations on tensors that the caller owns."""

from __future__ import annotations

from typing import Any

from . import _core
from ._frameworks import converter as _converter

__all__ = ["rotate"]


def rotate(x: Any) -> Any:
    """Rotate the last axis as rotated planes are. Rotating twice gives `x` back."""
    return _converter(type(x))(_core.rotate(x))
