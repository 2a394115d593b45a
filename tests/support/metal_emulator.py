"""Builds a second kvx package, whose module is linked with the stand-in for Apple's runtime."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import kvx
import nanobind

from support import native
from support.paths import ROOT
from support.programs import need_program


def build():
    """Returns the build folder, which has the package in site/ and the C tests for Metal."""
    folder = native.build(
        "metal",
        f"-DCMAKE_CXX_COMPILER={need_program('clang++-19', 'clang-19')}",
        "-DKVX_METAL=ON",
        "-DKVX_BUILD_PYTHON=ON",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dnanobind_DIR={nanobind.cmake_dir()}",
        target="_core kvx_c_metal_tests kvx_c_metal_commands_tests",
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
