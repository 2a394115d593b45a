"""Where the wheel keeps the C and C++ library, and the plug-ins for other runtimes."""

from __future__ import annotations

import sys
from pathlib import Path

from . import _core

_PLUGINS = "ggml", "onnxruntime"


def get_include() -> str:
    """Find the headers of the C and C++ library.

    Returns:
        The folder that holds kvx/kvx.h and the C++ headers.
    """
    return str(Path(_core.__file__).parent / "include")


def get_cmake_dir() -> str:
    """Find the CMake package of the C and C++ library.

    Returns:
        The value of kvx_DIR for `find_package(kvx)`, which gives the static library as kvx::kvx.
    """
    return str(Path(_core.__file__).parent / "lib" / "cmake" / "kvx")


def get_plugin(name: str) -> str:
    """Find the library that makes another runtime use kvx's attention.

    Args:
        name: "ggml", for llama.cpp and whisper.cpp, or "onnxruntime".

    Returns:
        The library's path.

    Raises:
        ValueError: There is no plug-in of that name.
        FileNotFoundError: This kvx was built without the plug-ins.
    """
    runtime = name.strip().lower() if isinstance(name, str) else None
    if runtime not in _PLUGINS:
        raise ValueError(f"get_plugin: name is {name!r} but must be 'ggml' or 'onnxruntime'.")
    suffix = "dylib" if sys.platform == "darwin" else "so"
    path = Path(_core.__file__).parent / "lib" / f"libkvx_{runtime}.{suffix}"
    if not path.exists():
        raise FileNotFoundError(f"get_plugin: {path} is missing. Build kvx with KVX_PLUGINS=ON.")
    return str(path)
