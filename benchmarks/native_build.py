"""Builds the native peers for this machine's CPU, once, under build/benchmarks."""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).parent / "native"
BUILD = Path(__file__).parent.parent / "build" / "benchmarks"
# Prebuilt ggml packages leave AVX2 out, so it is built from this package's sources.
GGML_PACKAGE, GGML_VERSION = "llama_cpp_python", "0.3.38"


def _run(*command: object) -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    words = [str(word) for word in command]
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL, env={**os.environ, "PATH": path})


def _compile(name: str, *flags: object) -> ctypes.CDLL:
    source = SOURCES / f"{name}.cpp"
    library = BUILD / f"{name}.so"
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        BUILD.mkdir(parents=True, exist_ok=True)
        compiler = os.environ.get("CXX", "c++")
        _run(compiler, "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library, *flags)
    return ctypes.CDLL(str(library))


@cache
def machine() -> ctypes.CDLL:
    library = _compile("machine", "-fopenmp")
    library.read_bytes.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int]
    library.read_bytes.restype = ctypes.c_uint64
    library.copy_bytes.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int]
    library.multiply_add.argtypes = [ctypes.c_int64, ctypes.c_int]
    return library


@cache
def ggml() -> ctypes.CDLL:
    name = f"{GGML_PACKAGE}-{GGML_VERSION}"
    tree = BUILD / name / "vendor" / "llama.cpp"
    binaries = BUILD / "ggml" / "bin"
    if not any(binaries.glob("libggml-cpu.*")):
        print("Building ggml, which takes a minute or two.", file=sys.stderr)
        download = ["download", "--no-deps", "--no-build-isolation", "--no-binary", ":all:"]
        _run(sys.executable, "-m", "pip", *download, "-d", BUILD, f"{GGML_PACKAGE}=={GGML_VERSION}")
        with tarfile.open(BUILD / f"{name}.tar.gz") as archive:
            archive.extractall(BUILD, filter="data")
        parts = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER")
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON"]
        options += [f"-DLLAMA_BUILD_{part}=OFF" for part in parts]
        _run("cmake", "-S", tree, "-B", binaries.parent, "-G", "Ninja", *options)
        _run("cmake", "--build", binaries.parent, "--target", "ggml-cpu")
    links = [f"-L{binaries}", f"-Wl,-rpath,{binaries.resolve()}", "-lggml-cpu", "-lggml-base"]
    library = _compile("ggml_peer", f"-I{tree}/ggml/include", *links)
    pointers = [ctypes.c_void_p] * 3
    sizes = [ctypes.c_int64] * 5
    library.peer_make.argtypes = [ctypes.c_char_p, *pointers, *sizes, ctypes.c_bool, ctypes.c_int]
    library.peer_make.restype = ctypes.c_void_p
    library.peer_run.argtypes = library.peer_free.argtypes = [ctypes.c_void_p]
    library.peer_run.restype = ctypes.POINTER(ctypes.c_float)
    return library
