"""CUDA streams and devices, as each framework names them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from . import _core

# CUDA gives the default streams these handles. All others are addresses, past the first page.
_DEFAULT_STREAMS = range(3)
_ADDRESSES = range(4096, 2**64)


def device_index(operation: str, device: Any) -> int:
    name = _core.device_name(f"cuda:{device}" if isinstance(device, int) else str(device))
    if not name.startswith("cuda:"):
        raise ValueError(f"{operation}: device is {device!r} but must be a CUDA device.")
    return int(name.removeprefix("cuda:"))


def _handle(stream: Any) -> Any:
    if hasattr(stream, "__cuda_stream__"):  # cuda-python's protocol, as a method or an attribute
        described = stream.__cuda_stream__
        if callable(described):
            described = described()
        return described[1]
    if hasattr(stream, "cuda_stream"):  # torch
        return stream.cuda_stream
    if hasattr(stream, "ptr"):  # CuPy
        return stream.ptr
    return stream


def _device_of(stream: Any) -> Any:
    for name in "device_index", "device_id":  # torch's name, and CuPy's
        if hasattr(stream, name):
            return max(getattr(stream, name), 0)  # CuPy's default streams have -1
    return 0


def resolve(operation: str, stream: Any, device: Any = None) -> tuple[int, int]:
    """The stream's handle, and its device's index."""
    handle = _handle(stream)
    # The driver would take any other small number for an address, and crash.
    if type(handle) is not int or not (handle in _DEFAULT_STREAMS or handle in _ADDRESSES):
        raise TypeError(
            f"{operation}: the stream is {stream!r}, but must be a CUDA stream or its handle, "
            "such as torch.cuda.current_stream()."
        )
    if device is None:
        device = _device_of(stream)
    return handle, device_index(operation, device)


@contextlib.contextmanager
def working_in(stream: Any, device: Any) -> Iterator[None]:
    """Make the stream this thread's current one, until the block ends."""
    handle, index = resolve("stream", stream, device)
    earlier = _core.choose_stream(index, handle)
    try:
        yield
    finally:
        _core.choose_stream(index, earlier)
