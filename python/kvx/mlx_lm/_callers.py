"""Finds out which of mlx-lm's functions is calling a layer.

mlx-lm has no hooks, and wrapping a function misses every program that has imported it already. So
where one method of a cache serves callers with different needs, a layer looks at the call stack.
"""

from __future__ import annotations

from types import FrameType

from .._adapter.calls import running_frames


def find_call(*function_names: str) -> FrameType | None:
    """The innermost running call of one of mlx-lm's functions with these names, if there is one."""
    for frame in running_frames():
        if frame.f_code.co_name in function_names:
            module = frame.f_globals.get("__name__", "")
            if module.startswith("mlx_lm."):
                return frame
    return None
