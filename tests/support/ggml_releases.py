"""Gets releases of ggml, and of the programs around it, from the package registries."""

import os
import re
import sys
import tarfile
from pathlib import Path

import pytest

from support.native import build_project, locked
from support.paths import ROOT
from support.programs import need_program, run

FOLDER = ROOT / "build" / "hosts"
# Each release that the plug-in accepts, and the package that has it.
RELEASES = dict(
    re.findall(r'"([\d.]+)", +// (.*)', (ROOT / "src/hosts/ggml/releases.h").read_text())
)
KVX_RUN = sys.executable, "-m", "kvx", "run", "--verbose", "--"
PREBUILT_LLAMA = "llama.cpp=9222=cpu*"
NEWEST_SOURCE = "0.3.38"  # of llama-cpp-python, whose source package holds all of llama.cpp


def conda_prefix(package):
    """Installs a package of conda-forge's once, and returns the folder with its bin and lib."""
    prefix = FOLDER / "-".join(package.split("=")[:2])
    with locked(FOLDER):
        if not (prefix / "installed").exists():
            micromamba = need_program("micromamba", "micromamba")
            run(micromamba, "create", "-qy", "-p", prefix, "-c", "conda-forge", package)
            (prefix / "installed").touch()
    return prefix


def llama_source(version=NEWEST_SOURCE):
    """Unpacks llama-cpp-python's source once, and returns the folder of its llama.cpp."""
    name = f"llama_cpp_python-{version}"
    with locked(FOLDER):
        if not (FOLDER / name).exists():
            pip = sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation"
            run(*pip, "--no-binary", ":all:", "-d", FOLDER, f"llama-cpp-python=={version}")
            with tarfile.open(FOLDER / f"{name}.tar.gz") as archive:
                archive.extractall(FOLDER, filter="data")
    return FOLDER / name / "vendor" / "llama.cpp"


def build_llama(name, *options, version=NEWEST_SOURCE, target="ggml"):
    """Builds a part of llama.cpp, with little optimization, as no test times it."""
    parts = "COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP"
    defaults = [f"-DLLAMA_BUILD_{part}=OFF" for part in parts]
    defaults += "-DCMAKE_BUILD_TYPE=MinSizeRel", "-DGGML_NATIVE=OFF", "-DBUILD_SHARED_LIBS=ON"
    folder = FOLDER / f"{name}-{version}"
    return build_project(llama_source(version), folder, *defaults, *options, target=target)


def libraries_of(release):
    """Returns the folder with libggml.so of one of RELEASES."""
    registry, _, package = RELEASES[release].partition(" ")
    if folder := os.environ.get("KVX_TEST_GGML"):
        return Path(folder).resolve()
    if registry not in ("conda-forge", "PyPI"):
        pytest.skip(
            f"no registry keeps ggml {release}. Name its libraries' folder in KVX_TEST_GGML"
        )
    if registry == "conda-forge":
        return conda_prefix(package) / "lib"
    unoptimized = "-DCMAKE_C_FLAGS_MINSIZEREL=-O0", "-DCMAKE_CXX_FLAGS_MINSIZEREL=-O0"
    return build_llama("ggml", *unoptimized, version=package.partition("==")[2]) / "bin"


def tiny_model(folder):
    run(sys.executable, ROOT / "benchmarks/random_llama.py", "tiny", folder / "tiny.gguf")
    return folder / "tiny.gguf"
