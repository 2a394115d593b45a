"""Builds the stand-in for NVIDIA's driver, and runs the installed module on it."""

import os
import subprocess
import sys

import kvx

from support.native import build_project
from support.paths import ROOT, TESTS
from support.programs import need_program, skip_outside_ci

FOLDER = ROOT / "build" / "tests-cuda"


def need_cuda_back_end():
    """Skips unless the module has the back end, which scripts/setup builds only for a GPU."""
    try:
        kvx.Cache(1, 1, 8, device="cuda")
    except kvx.DeviceError as error:
        if "built without CUDA" in str(error):
            skip_outside_ci("needs the CUDA back end: run CMAKE_ARGS=-DKVX_CUDA=ON scripts/setup")


def build():
    """Builds libcuda.so.1 in FOLDER. nvcc only shows where cuda.h is."""
    nvcc = need_program("nvcc", "cuda-nvcc")
    need_cuda_back_end()
    build_project(TESTS / "support/emulators/cuda", FOLDER, f"-DKVX_NVCC={nvcc}")


def run_python(*arguments, **variables):
    """Runs Python with the emulator in the driver's place, and returns the finished process."""
    variables = {**os.environ, "LD_LIBRARY_PATH": str(FOLDER), **variables}
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=variables, cwd=ROOT)
