"""Single calls of ExecuTorch's kernels, through driver.cpp. It runs in ExecuTorch's process."""

import contextlib
import ctypes
import os
import tempfile
from functools import cache
from types import SimpleNamespace

import numpy as np

NONE, INTEGER, NUMBER, FLAG, TENSOR = range(5)
SCALAR_TYPES = {"float16": 5, "float32": 6, "float64": 7, "bool": 11, "bfloat16": 15}


class Argument(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int32),
        ("type", ctypes.c_int32),
        ("integer", ctypes.c_int64),
        ("number", ctypes.c_double),
        ("data", ctypes.c_void_p),
        ("axes", ctypes.c_int32),
        ("sizes", ctypes.c_int32 * 4),
        ("dim_order", ctypes.c_uint8 * 4),
        ("strides", ctypes.c_int32 * 4),
    )


def _argument(value):
    if value is None:
        return Argument(NONE)
    if isinstance(value, bool):
        return Argument(FLAG, integer=value)
    if isinstance(value, int):
        return Argument(INTEGER, integer=value)
    if isinstance(value, float):
        return Argument(NUMBER, number=value)
    return Argument(
        TENSOR,
        SCALAR_TYPES[value.dtype.name],
        data=value.ctypes.data,
        axes=value.ndim,
        sizes=value.shape,
        dim_order=tuple(range(value.ndim)),
    )


@cache
def load(path):
    """Loads a library that holds kvx's kernel, which registers it."""
    library = ctypes.CDLL(str(path))
    library.kvx_executorch_served_nodes.restype = ctypes.c_int64
    return library


def register(path):
    load(path)


@contextlib.contextmanager
def _logging_to(file):
    previous = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(previous, 2)
        os.close(previous)


def run(driver, name, values, *, stock=False, failing_allocation=0, fields=None):
    """Calls an operator whose last value is `out`, and reports all that the call did.

    `fields` replaces fields of arguments, as {index: {field: value}}.
    """
    library = load(driver)
    values = [x.copy() if isinstance(x, np.ndarray) else x for x in values]
    arguments = (Argument * len(values))(*map(_argument, values))
    for index, changes in (fields or {}).items():
        for field, value in changes.items():
            setattr(arguments[index], field, value)

    calls = library.kvx_executorch_served_nodes()
    threads = set(os.listdir("/proc/self/task"))
    with tempfile.TemporaryFile("w+") as log:
        with _logging_to(log):
            operator = f"llama::{name}.out".encode()
            error = library.run_kernel(operator, stock, arguments, len(values), failing_allocation)
        log.seek(0)
        message = log.read()

    shape = arguments[-1].sizes[:]
    return SimpleNamespace(
        error=error,
        message=message,
        values=values,
        out=values[-1].ravel()[: np.prod(shape)].reshape(shape),
        served=library.kvx_executorch_served_nodes() - calls,
        pool_tasks=library.pool_tasks(),
        new_threads=set(os.listdir("/proc/self/task")) - threads,
    )
