"""Builds the C++ with CMake alone, without Python's packaging."""

import contextlib
import fcntl
import importlib.util
import platform
import sys
from pathlib import Path

import pytest

from support.paths import ROOT
from support.programs import need_program, run


def _headers_in(package):
    if (found := importlib.util.find_spec(package)) is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return Path(found.origin).parent / "include"


DLPACK = _headers_in("tvm_ffi")
JSON = _headers_in("nlohmann_json")
ARM_OPTIONS = (
    "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc",
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
)
on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux"
)


@contextlib.contextmanager
def locked(folder):
    """Makes a folder, and keeps out the tests in other processes that share it."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def build_project(source, folder, *options, target="all"):
    """Configures and builds a CMake project in `folder`, which it returns."""
    cmake, ninja = need_program("cmake", "cmake"), need_program("ninja", "ninja-build")
    with locked(folder):
        run(cmake, "-S", source, "-B", folder, "-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}", *options)
        run(cmake, "--build", folder, "--target", *target.split(), "--", "--quiet")
    return folder


def build(name, *options, target="all"):
    """Builds kvx with its tests in build/tests-NAME, which is kept so that a rerun is quick."""
    headers = f"-DKVX_DLPACK_INCLUDE_DIR={DLPACK}", f"-DKVX_JSON_INCLUDE_DIR={JSON}"
    switches = "-DKVX_BUILD_TESTS=ON", "-DKVX_WERROR=ON", "-DKVX_METAL=OFF", "-DKVX_CUDA=OFF"
    folder = ROOT / "build" / f"tests-{name}"
    return build_project(ROOT, folder, *headers, *switches, *options, target=target)


def build_for_here():
    """Builds for this machine, with the AVX-512 kernels also over software intrinsics."""
    return build("native", "-DKVX_TEST_EMULATED_AVX512=ON")


def build_for_arm():
    """Builds static programs for 64-bit Arm, which qemu can run, and the shared libraries."""
    need_program("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu")
    targets = "kvx_tests kvx_c_tests kvx_shared kvx_ggml_plugin kvx_onnxruntime_plugin"
    return build("aarch64", *ARM_OPTIONS, "-DCMAKE_EXE_LINKER_FLAGS=-static", target=targets)


def instruction_sets(report):
    """Returns the instruction sets that kvx_tests names in its first line."""
    return report.splitlines()[0].split()[2:]
