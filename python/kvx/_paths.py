"""Where the wheel keeps the C and C++ library, for extensions that link it."""

from __future__ import annotations

from pathlib import Path

from . import _core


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
