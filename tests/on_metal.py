"""Makes the tests' caches Metal ones, and their numpy arrays arrive and leave as Metal capsules."""

import ctypes
import functools
import itertools

import kvx
import numpy as np
from numpy.lib.array_utils import byte_bounds

METAL = 8
_offsets = itertools.cycle([8, 24, 4104, 48])


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def described(capsule):
    """The DLTensor in a versioned capsule."""
    get = ctypes.pythonapi.PyCapsule_GetPointer
    get.restype, get.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    return DLTensor.from_address(get(capsule, b"dltensor_versioned") + 32)


class MetalTensor:
    """A copy of a numpy array, with the same strides, at an offset in a Metal buffer."""

    def __init__(self, x):
        low, high = byte_bounds(x) if x.size else (x.ctypes.data,) * 2
        margin = next(_offsets)
        self.buffer = kvx.from_dlpack(np.full(margin + high - low, 0xFF, np.uint8)).to("metal")
        self.offset, self.read_only = margin + x.ctypes.data - low, not x.flags.writeable
        memory = np.asarray(self.buffer)
        memory[margin:] = np.frombuffer(ctypes.string_at(low, high - low), np.uint8)
        self.host = np.ndarray(x.shape, x.dtype, memory, self.offset, x.strides)

    def __dlpack_device__(self):
        return METAL, 0

    def __dlpack__(self, **_):
        capsule = self.buffer.__dlpack__(max_version=(1, 0))
        like = kvx.from_dlpack(np.empty(0, self.host.dtype)).__dlpack__(max_version=(1, 0))
        tensor = described(capsule)
        tensor.dtype, tensor.ndim = described(like).dtype, self.host.ndim
        tensor.byte_offset = self.offset
        # kvx's capsules have room for 16 axes.
        for axis, size in enumerate(self.host.shape):
            tensor.shape[axis] = size
            tensor.strides[axis] = self.host.strides[axis] // self.host.itemsize
        ctypes.c_uint64.from_address(ctypes.addressof(tensor) - 8).value = self.read_only
        return capsule


def from_metal(array):
    capsule = array.__dlpack__(max_version=(1, 0))
    assert described(capsule).device[0] == METAL
    return np.asarray(kvx.from_dlpack(capsule))


def _through_metal(method):
    def send(x):
        plain = type(x) is np.ndarray and x.dtype.isnative and not x.dtype.hasobject
        return MetalTensor(x) if plain else x

    @functools.wraps(method)
    def call(self, *arguments, out=None, **options):
        sent = [send(x) for x in arguments]
        named = {name: x if name == "counts" else send(x) for name, x in options.items()}
        if out is not None:
            # A queued call fills it later, so that one stays on the host.
            named["out"] = out if options.get("queue") else send(out)
        result = method(self, *sent, **named)
        if method.__name__ != "attend":
            return result
        results = list(result) if isinstance(result, tuple) else [result]
        if isinstance(named.get("out"), MetalTensor):
            out[...], results[0] = results[0].host, out
        if any(isinstance(q, MetalTensor) for q in (*sent[1:], named.get("q"))):
            results = [from_metal(x) if isinstance(x, kvx.Array) else x for x in results]
        return tuple(results) if isinstance(result, tuple) else results[0]

    return call


def install(monkeypatch):
    monkeypatch.setitem(kvx.Cache.__init__.__kwdefaults__, "device", "metal")
    for owner in kvx.Sequence, kvx.Batch:
        for name in "append", "attend", "write", "write_codes":
            if hasattr(owner, name):
                monkeypatch.setattr(owner, name, _through_metal(getattr(owner, name)))
