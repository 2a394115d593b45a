"""Finds out which of mlx-lm's functions is calling a layer.

mlx-lm has no hooks, and wrapping a function misses every program that has imported it already. So
where one method of a cache serves callers with different needs, a layer looks at the call stack.
"""

from __future__ import annotations

import inspect
from types import FrameType


def find_call(*function_names: str) -> FrameType | None:
    """The innermost running call of one of mlx-lm's functions with these names, if there is one."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in function_names:
            module = frame.f_globals.get("__name__", "")
            if module.startswith("mlx_lm."):
                return frame
        frame = frame.f_back
    return None
