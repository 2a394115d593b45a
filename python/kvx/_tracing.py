"""Tells whether torch is tracing a call, without importing torch. `kvx.torch` then takes over."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np

from . import _core
from ._handles import number_of

_FunctionT = TypeVar("_FunctionT", bound=Callable[..., Any])

_handles: WeakKeyDictionary[object, Any] = WeakKeyDictionary()


def is_tracing() -> bool:
    """Whether torch.compile or torch.export is recording the calling thread."""
    compiler: Any = sys.modules.get("torch.compiler")
    # `bool` gives False, for a torch that is absent or too old to be asked.
    if not getattr(compiler, "is_compiling", bool)():
        return False
    # That flag is also set while another thread compiles.
    if compiler.is_dynamo_compiling():
        return True
    return is_exporting() and sys.modules["torch"]._guards.detect_fake_mode() is not None


def is_exporting() -> bool:
    """Once `is_tracing` has said yes: whether it is for torch.export."""
    return bool(getattr(sys.modules["torch.compiler"], "is_exporting", bool)())


def refuse_in_export() -> None:
    """torch.export would run a call that is no operator just once, and leave it out."""
    if is_tracing() and is_exporting():
        raise RuntimeError(
            "torch.export can record only attend, append, truncate, length, position and kvx.ops, "
            "with torch's tensors and no queue. Make this call outside the exported function."
        )


def leave_graph() -> None:
    """Starts a call that is no operator. torch.compile would mangle its call of the bindings."""
    if is_tracing():
        refuse_in_export()
        sys.modules["torch._dynamo"].skip_frame()


def untraced(function: _FunctionT) -> _FunctionT:
    """For code that needs numpy itself, and not the stand-in that torch.compile has for it."""

    disabled: list[Callable[..., Any]] = []

    # Even a call that is not traced may run where torch compiles every frame that it starts.
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if not disabled and hasattr(sys.modules.get("torch._dynamo"), "disable"):
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return (disabled[0] if disabled else function)(*arguments, **options)

    return cast(_FunctionT, call)


def graph_input(getter: Callable[[Any], Any]) -> Any:
    """A property that torch.compile reads for each call of a graph, and does not trace."""
    return property(_core.opaque_getter(untraced(getter)))


def real_tensor(values: Any) -> Any:
    """A tensor on the CPU that is the same under any of torch's modes."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        return torch.from_dlpack(np.array(values, np.int64))


def torch_handle(owner: object) -> Any:
    """The owner's number as a tensor. A graph takes it as an input, and so serves any owner."""
    handle = _handles.get(owner)
    if handle is None:
        handle = _handles.setdefault(owner, real_tensor(number_of(owner)))
    return handle
