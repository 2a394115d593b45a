"""Installs ExecuTorch under build/, and builds a user's project against it and kvx's package."""

import sys

import kvx

from support.native import build_project, locked
from support.paths import ROOT, TESTS
from support.programs import run

VERSION = "1.5.1"
PACKAGES = ROOT / "build" / f"executorch-{VERSION}"
PROJECT = TESTS / "hosts" / "executorch_project"
# These are all that an export needs besides the test extra. With its dependencies, ExecuTorch could
# bring another torch.
REQUIREMENTS = [
    f"executorch=={VERSION}",
    "torchao==0.18.0",
    "flatbuffers",
    "ruamel.yaml",
    "tabulate",
]


def install():
    """Returns the folder of ExecuTorch's CMake package."""
    finished = PACKAGES / "finished"
    with locked(PACKAGES):
        if not finished.exists():
            options = "--no-deps", "--upgrade", "--target", PACKAGES
            run(sys.executable, "-m", "pip", "install", *options, *REQUIREMENTS)
            finished.touch()
    return PACKAGES / "executorch" / "share" / "cmake"


def package_options():
    """Returns the options with which CMake finds ExecuTorch, and the kvx that Python imports."""
    return f"-Dexecutorch_DIR={install()}", f"-Dkvx_DIR={kvx.get_cmake_dir()}"


def build(target):
    """Builds targets of the project, and returns the folder that holds them."""
    folder = ROOT / "build" / "tests-executorch"
    options = *package_options(), "-DCMAKE_BUILD_TYPE=Release"
    return build_project(PROJECT, folder, *options, target=target)
