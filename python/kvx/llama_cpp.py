"""kvx's attention in llama-cpp-python."""

from __future__ import annotations

import ctypes as _ctypes
import functools as _functools
import importlib as _importlib
import os as _os

from ._paths import get_plugin as _get_plugin

__all__ = ["install"]


@_functools.cache
def install() -> bool:
    """Make kvx compute flash attention, on the CPU, for the models that are loaded from now on.

    Load them with `llama_cpp.Llama(..., flash_attn=True)`, as that is off by default.

    Returns:
        Whether kvx serves this release. If not, it has said why, and has changed nothing.

    Raises:
        ImportError: llama-cpp-python is not installed.
    """
    bindings = _importlib.import_module("llama_cpp.llama_cpp")
    bindings.llama_backend_init()
    # Looking in llama.cpp's own library finds the ggml that it uses, whichever others are loaded.
    load = bindings._lib["ggml_backend_load"]
    load.argtypes = [_ctypes.c_char_p]
    load.restype = _ctypes.c_void_p
    return load(_os.fsencode(_get_plugin("ggml"))) is not None
