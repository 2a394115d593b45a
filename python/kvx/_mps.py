"""Connects the bindings to torch's stream on Apple's GPU."""

from __future__ import annotations

import ctypes
import sys
import threading
import warnings
from typing import Any

from . import _core
from ._cache import Cache

# torch::mps::get_command_buffer, get_dispatch_queue and commit, which torch offers to extensions.
_TORCH_FUNCTIONS = (
    "_ZN5torch3mps18get_command_bufferEv",
    "_ZN5torch3mps18get_dispatch_queueEv",
    "_ZN5torch3mps6commitEv",
)

_lock = threading.Lock()
_has_tried = False


def connect_once() -> None:
    """Let calls join torch's stream, if torch is imported and has one. It warns if they cannot."""
    global _has_tried
    torch = sys.modules.get("torch")
    if _has_tried or torch is None:
        return
    with _lock:
        if _has_tried:
            return
        _has_tried = True
        if not torch.backends.mps.is_available() or "metal" not in _core.devices():
            return
        try:
            _core.connect_mps(*_find_functions(torch))
            _check(torch)
        except (AttributeError, OSError, RuntimeError, TypeError, ValueError) as error:
            _core.connect_mps(0, 0, 0, 0)
            message = f"kvx cannot join torch's MPS stream, so each call waits for the GPU: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)


def _find_functions(torch: Any) -> list[int]:
    """The addresses that `connect_mps` takes. A library also shows those of its dependencies."""
    library = ctypes.CDLL(torch._C.__file__)
    functions = [library[name] for name in _TORCH_FUNCTIONS]
    functions.append(ctypes.CDLL(None)["dispatch_sync_f"])
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


def _computed_on_gpu(x: Any) -> Any:
    """A copy of a tensor of the host's, which torch's stream has yet to write."""
    return x.to("mps").clone()


def _check(torch: Any) -> None:
    """Raise RuntimeError unless a few steps give the same results with and without waiting."""
    generator = torch.Generator(device="cpu").manual_seed(0)
    steps = torch.randn((3, 1, 2, 64), generator=generator, dtype=torch.float32, device="cpu")
    results = []
    for skips_waits in False, True:
        sequence = Cache(1, 2, 64, format="int8", device="metal").sequence()
        earlier = _core.set_no_wait(skips_waits)
        try:
            outs = [sequence.attend(0, x, k=x, v=x) for x in map(_computed_on_gpu, steps)]
        finally:
            _core.set_no_wait(earlier)
        results.append(torch.stack([out.cpu() for out in outs]))
    if not torch.equal(*results):
        raise RuntimeError("a test gave other results in that stream.")
