"""CUDA graphs through the driver itself, so that kvx bench needs no framework for them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from .. import cuda
from .case import MeasurementError

_STREAM_NON_BLOCKING = 1
_CAPTURE_MODE_GLOBAL = 0


def _call(name: str, *arguments: Any) -> ctypes.c_void_p:
    """Call the driver. A `...` among the arguments receives a handle, which is returned."""
    result = ctypes.c_void_p()
    passed = [ctypes.byref(result) if x is ... else x for x in arguments]
    status = getattr(_driver(), name)(*passed)
    if status != 0:
        raise MeasurementError(f"{name} gave CUDA's error {status}. Run kvx check.")
    return result


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _stream(device: str) -> ctypes.c_void_p:
    """A stream to capture in. This also makes the device's context current for good."""
    context = _call("cuDevicePrimaryCtxRetain", ..., int(device.partition(":")[2]))
    _call("cuCtxPushCurrent_v2", context)
    return _call("cuStreamCreate", ..., _STREAM_NON_BLOCKING)


def capture(device: str, work: Callable[[], object]) -> Callable[[], object]:
    """A function that replays the work in the default stream, and keeps what it uses alive."""
    stream = _stream(device)
    _call("cuStreamBeginCapture_v2", stream, _CAPTURE_MODE_GLOBAL)
    with cuda.stream(stream.value, device):
        work()
    graph = _call("cuStreamEndCapture", stream, ...)
    program = _call("cuGraphInstantiateWithFlags", ..., graph, ctypes.c_uint64(0))

    def replay(_kept_alive: object = work) -> None:
        _call("cuGraphLaunch", program, None)

    return replay
