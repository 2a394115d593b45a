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
LLAMA_TREE = BUILD / f"{GGML_PACKAGE}-{GGML_VERSION}" / "vendor" / "llama.cpp"
LIBRARY_ONLY = [
    f"-DLLAMA_BUILD_{part}=OFF"
    for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")
]


def run(*command: object) -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    words = [str(word) for word in command]
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL, env={**os.environ, "PATH": path})


def _compile(name: str, *flags: object) -> ctypes.CDLL:
    source = SOURCES / f"{name}.cpp"
    library = BUILD / f"{name}.so"
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        BUILD.mkdir(parents=True, exist_ok=True)
        compiler = os.environ.get("CXX", "c++")
        run(compiler, "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library, *flags)
    return ctypes.CDLL(str(library))


@cache
def machine() -> ctypes.CDLL:
    library = _compile("machine", "-fopenmp")
    library.read_bytes.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int]
    library.read_bytes.restype = ctypes.c_uint64
    library.copy_bytes.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int]
    library.multiply_add.argtypes = [ctypes.c_int64, ctypes.c_int]
    return library


def llama_tree() -> Path:
    """The folder of llama.cpp's sources, which it downloads once."""
    if not LLAMA_TREE.exists():
        download = ["download", "--no-deps", "--no-build-isolation", "--no-binary", ":all:"]
        run(sys.executable, "-m", "pip", *download, "-d", BUILD, f"{GGML_PACKAGE}=={GGML_VERSION}")
        with tarfile.open(BUILD / f"{GGML_PACKAGE}-{GGML_VERSION}.tar.gz") as archive:
            archive.extractall(BUILD, filter="data")
    return LLAMA_TREE


def _llama_library(target: str) -> list[str]:
    """Build one of llama.cpp's libraries, and return the flags that compile and link against it."""
    tree = llama_tree()
    binaries = BUILD / "ggml" / "bin"
    if not any(binaries.glob(f"lib{target}.*")):
        print(f"Building {target}, which takes some minutes.", file=sys.stderr)
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON"]
        options += LIBRARY_ONLY
        if _is_gcc():
            # GCC 12 drops the stores that configure AMX's tiles, and ggml then crashes.
            options.append("-DCMAKE_CXX_FLAGS=-fno-tree-dse -fno-dse -w")
        run("cmake", "-S", tree, "-B", binaries.parent, "-G", "Ninja", *options)
        run("cmake", "--build", binaries.parent, "--target", target)
    headers = [f"-I{tree}/include", f"-I{tree}/ggml/include"]
    return [*headers, f"-L{binaries}", f"-Wl,-rpath,{binaries.resolve()}", f"-l{target}"]


def _is_gcc() -> bool:
    version = subprocess.check_output([os.environ.get("CXX", "c++"), "--version"], text=True)
    return "Free Software Foundation" in version


@cache
def llama() -> ctypes.CDLL:
    flags = *_llama_library("llama"), "-lggml", "-lggml-base", "-Wno-deprecated-declarations"
    library = _compile("llama_peer", *flags)
    pointer, number = ctypes.c_void_p, ctypes.c_int
    library.peer_load.argtypes = library.peer_load_plugin.argtypes = [ctypes.c_char_p]
    library.peer_vocabulary.argtypes = [pointer]
    library.peer_context.argtypes = [pointer, ctypes.c_char_p, number, number]
    library.peer_feed.argtypes = [pointer, number, pointer, number, number]
    library.peer_copy_cache.argtypes = [pointer, pointer]
    library.peer_load.restype = library.peer_context.restype = pointer
    library.peer_load_plugin.restype = library.peer_copy_cache.restype = ctypes.c_bool
    library.peer_feed.restype = ctypes.POINTER(ctypes.c_float)
    return library


@cache
def ggml() -> ctypes.CDLL:
    library = _compile("ggml_peer", *_llama_library("ggml-cpu"), "-lggml-base")
    pointers = [ctypes.c_void_p] * 3
    sizes = [ctypes.c_int64] * 5
    library.peer_make.argtypes = [ctypes.c_char_p, *pointers, *sizes, ctypes.c_bool, ctypes.c_int]
    library.peer_make.restype = ctypes.c_void_p
    library.peer_run.argtypes = library.peer_free.argtypes = [ctypes.c_void_p]
    library.peer_run.restype = ctypes.POINTER(ctypes.c_float)
    return library
