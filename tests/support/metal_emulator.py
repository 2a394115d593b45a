"""Builds a second kvx package, whose module is linked with the stand-in for Apple's runtime."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import kvx
import nanobind

from support import native
from support.paths import ROOT
from support.programs import need_program, run


def fetch_metal_cpp():
    """Returns the folder of Apple's metal-cpp headers, which it takes from MLX's wheel once."""
    folder = ROOT / "build" / "metal-cpp"
    if not (folder / "mlx").exists():
        for_a_mac = "--no-deps", "--only-binary=:all:", "--platform=macosx_14_0_arm64"
        run(sys.executable, "-m", "pip", "download", *for_a_mac, "-d", folder, "mlx-metal==0.32.5")
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if "/metal_cpp/" in name])
    return folder / "mlx" / "include" / "metal_cpp"


def build():
    """Returns the build folder, which has the package in site/ and the C tests for Metal."""
    folder = native.build(
        "metal",
        f"-DCMAKE_CXX_COMPILER={need_program('clang++-19', 'clang-19')}",
        "-DKVX_METAL=ON",
        f"-DKVX_METAL_CPP_DIR={fetch_metal_cpp()}",
        "-DKVX_BUILD_PYTHON=ON",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dnanobind_DIR={nanobind.cmake_dir()}",
        target="_core kvx_c_metal_tests",
    )
    package = folder / "site" / "kvx"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(Path(kvx.__file__).parent, package)
    shutil.copy(next(folder.glob("_core*.so")), package)
    return folder


def run_python(folder, *arguments, edit=None):
    """Runs Python with the package that `build` made, and returns the finished process.

    `edit` is a change that the emulator makes to a shader before compiling it: a text that only
    that shader has, the text to replace, its replacement, and which of its occurrences.
    """
    variables = {**os.environ, "PYTHONPATH": str(folder / "site")}
    if edit:
        variables["KVX_EMULATOR_EDIT"] = ">>>".join(map(str, edit))
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=variables, cwd=ROOT)
