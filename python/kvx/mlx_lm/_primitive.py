"""Compiles, checks and loads the MLX primitive that runs kvx's steps. Its source is in lib/mlx."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from .. import _core
from .._cache import Cache

_SOURCES = Path(_core.__file__).parent / "lib" / "mlx"
_MLX = Path(mx.__file__).parent
_INPUT_NAMES = "q", "k", "v", "mask", "sink_logits"
_TIME_LIMIT_SECONDS = 300


class _UnusableError(Exception):
    """Its message is a clause that can follow "because"."""


class Primitive:
    """The loaded library."""

    def __init__(self, path: Path) -> None:
        # Its calls read Python's objects, so they keep the GIL.
        library = ctypes.PyDLL(str(path))
        library.kvx_mlx_connect.argtypes = ctypes.c_void_p, ctypes.c_size_t
        library.kvx_mlx_connect.restype = None
        library.kvx_mlx_connect(_core.mlx_table(), object.__basicsize__)
        self._add_step = library.kvx_mlx_add_step
        arrays = [ctypes.c_void_p] * (len(_INPUT_NAMES) + 3)
        self._add_step.argtypes = ctypes.c_void_p, ctypes.c_bool, ctypes.c_int32, *arrays
        self._add_step.restype = ctypes.c_char_p

    def add_step(
        self,
        step: _core.DeferredStep,
        inputs: dict[str, Any],
        value_dim: int,
        earlier_link: Any,
        on_gpu: bool,
    ) -> tuple[Any, Any] | None:
        """Add a step to MLX's graph.

        Args:
            step: What to run.
            inputs: Its arrays, by their names in `Sequence.attend`. Each is exactly an `mx.array`.
            value_dim: The last axis of its attention.
            earlier_link: The link of the step that it follows, or None.
            on_gpu: Whether it runs in MLX's stream on the GPU, or in that on the CPU.

        Returns:
            Its link, which is evaluated once it has run, and its attention if it has queries. Or
            None if MLX cannot take it now, as while it traces a function.
        """
        link, out = mx.array(False), mx.array(False)
        arrays = (*map(inputs.get, _INPUT_NAMES), earlier_link, link, out)
        addresses = [None if array is None else id(array) for array in arrays]
        failure = self._add_step(step.address(), on_gpu, value_dim, *addresses)
        return None if failure else (link, out)


@functools.cache
def load_primitive() -> Primitive | None:
    """The primitive for this MLX. It warns, once, and returns None if there can be none."""
    try:
        primitive = Primitive(_built_library())
        check(primitive)
    except (_UnusableError, OSError, RuntimeError, subprocess.SubprocessError) as error:
        warnings.warn(
            "kvx cannot run inside MLX's graph, so each layer waits for MLX. The results are "
            f"right, but slower. The reason is that {str(error).rstrip('.')}.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return primitive


def has_gpu() -> bool:
    """Whether MLX and kvx both have Apple's GPU."""
    return bool(mx.metal.is_available()) and "metal" in _core.devices()


def compiler_arguments(mlx: Path, with_metal: bool) -> list[str]:
    """All but the compiler and its output, for the MLX that is installed in that folder."""
    # MLX's classes have further members without NDEBUG.
    arguments = ["-std=c++20", "-O1", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden"]
    arguments += [f"-isystem{mlx / 'include'}", str(_SOURCES / "primitive.cpp")]
    arguments += [f"-L{mlx / 'lib'}", "-lmlx", "-Xlinker", "-rpath", "-Xlinker", str(mlx / "lib")]
    if with_metal:
        arguments += ["-DKVX_MLX_METAL", f"-isystem{mlx / 'include' / 'metal_cpp'}", "-lobjc"]
    return arguments


def _built_library() -> Path:
    """The library for these sources and this MLX. It is built, and tried, only once."""
    version = mx.__version__  # type: ignore[attr-defined]
    arguments = compiler_arguments(_MLX, has_gpu())
    digest = hashlib.sha256(repr([arguments, version]).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    # Two builds of MLX can have one version.
    for library in sorted((_MLX / "lib").glob("libmlx.*")):
        digest.update(repr([library.stat().st_size, library.stat().st_mtime_ns]).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvx"
    path = folder / f"mlx-{version}-{digest.hexdigest()[:16]}.so"
    if path.exists():
        return path

    compiler = _find_compiler()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch) / path.name
        _run("the compiler failed", *compiler, *arguments, "-o", str(built))
        # A mismatch with MLX could crash, so another process tries the library first.
        script = f"import {__name__} as x, sys; x.check_thoroughly(x.Primitive(sys.argv[1]))"
        _run("its test failed", sys.executable, "-c", script, str(built))
        built.replace(path)
    return path


def _find_compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        return chosen
    if sys.platform == "darwin":
        # Without the tools, Apple's c++ is a stub that opens a dialog.
        reason = "there is no compiler (xcode-select --install gets one)"
        _run(reason, "xcode-select", "-p")
    return ["c++"]


def _run(reason: str, *command: str) -> None:
    # The other process must import the same kvx and MLX as this one.
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=variables,
            timeout=_TIME_LIMIT_SECONDS,
        )
    except FileNotFoundError:
        raise _UnusableError(f"{command[0]} is not found. Install it, or set CXX") from None
    if done.returncode != 0:
        lines = done.stderr.strip().splitlines() or [f"its status is {done.returncode}"]
        first_error = next((line for line in lines if "error:" in line), lines[-1])
        raise _UnusableError(f"{reason}: {first_error}")


def check(primitive: Primitive) -> None:
    """Raise RuntimeError unless steps in the graph give the results of direct calls."""
    tokens = np.random.default_rng(0).standard_normal((2, 24, 64), np.float32)
    for device in ["cpu", "metal"] if has_gpu() else ["cpu"]:
        cache = Cache(1, 2, 64, format="int8", device=device)
        lazy, direct = cache.sequence(), cache.sequence()
        chain = _core.DeferredChain()
        link = None
        results = []
        for start, stop in (0, 22), (22, 23), (23, 24):
            # Its strides and its offset are not those of a new array.
            x = (mx.array(tokens) * 1)[:, start:stop].swapaxes(0, 1)
            step = chain.defer(lazy._native, 0, None, True, None, None)
            added = primitive.add_step(step, {"q": x, "k": x, "v": x}, 64, link, device == "metal")
            if added is None:
                raise RuntimeError("MLX did not take a step of its test")
            link, out = added
            results.append((out + 0, tokens[:, start:stop].swapaxes(0, 1)))
        mx.eval([out for out, _ in results])
        for out, rows in results:
            if not np.array_equal(np.array(out), direct.attend(0, rows, k=rows, v=rows)):
                raise RuntimeError(f"its test gave wrong results on {device}")


def check_thoroughly(primitive: Primitive) -> None:
    """Also makes a step fail, which an MLX that cannot report that does not survive."""
    check(primitive)
    step = _core.DeferredChain().defer(Cache(1, 1, 8).sequence()._native, 0, None, True, None, None)
    added = primitive.add_step(step, {"q": mx.zeros((1, 1, 9))}, 8, None, False)
    try:
        mx.eval(added)
    except RuntimeError:
        return
    raise RuntimeError("MLX does not report a step that fails")
