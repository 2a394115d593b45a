"""Puts the tests' caches on a GPU, and passes their numpy arrays in and out as its capsules."""

import contextlib
import ctypes
import functools
import inspect
import itertools

import kvx
import numpy as np
from numpy.lib.array_utils import byte_bounds

KINDS = {"cuda": 2, "metal": 8}
METAL = KINDS["metal"]
_offsets = itertools.cycle([8, 24, 4104, 48, 256])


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


class GpuTensor:
    """A copy of a numpy array, with the same strides, at an offset in a GPU's buffer."""

    def __init__(self, x, device="metal"):
        low, high = byte_bounds(x) if x.size else (x.ctypes.data,) * 2
        margin = next(_offsets)
        memory = np.full(margin + high - low + 64, 0xFF, np.uint8)
        memory[margin:-64] = np.frombuffer(ctypes.string_at(low, high - low), np.uint8)
        self.buffer, self.bounds = kvx.from_dlpack(memory).to(device), slice(margin, -64)
        self.offset, self.read_only = margin + x.ctypes.data - low, not x.flags.writeable
        self.shape, self.dtype, self.strides = x.shape, x.dtype, x.strides

    @property
    def host(self):
        """The memory itself on Metal, and else a copy."""
        memory = np.asarray(self.buffer)
        assert (memory[: self.bounds.start] == 0xFF).all() and (memory[-64:] == 0xFF).all()
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)

    def __dlpack_device__(self):
        return self.buffer.__dlpack_device__()

    def __dlpack__(self, stream=None, **_):
        capsule = self.buffer.__dlpack__(max_version=(1, 0), stream=stream)
        like = kvx.from_dlpack(np.empty(0, self.dtype)).__dlpack__(max_version=(1, 0))
        tensor = described(capsule)
        tensor.dtype, tensor.ndim = described(like).dtype, len(self.shape)
        tensor.byte_offset = self.offset
        # kvx's capsules have room for 16 axes.
        for axis, size in enumerate(self.shape):
            tensor.shape[axis] = size
            tensor.strides[axis] = self.strides[axis] // self.dtype.itemsize
        ctypes.c_uint64.from_address(ctypes.addressof(tensor) - 8).value = self.read_only
        return capsule


def from_gpu(array, device="metal"):
    assert described(array.__dlpack__(max_version=(1, 0))).device[0] == KINDS[device]
    return np.asarray(array)


def address(array):
    capsule = array.__dlpack__(max_version=(1, 0))
    return described(capsule).data + described(capsule).byte_offset


def _send(x, device):
    if isinstance(x, list) and x and isinstance(x[0], np.ndarray):
        return [_send(own, device) for own in x]
    plain = type(x) is np.ndarray and x.dtype.isnative and not x.dtype.hasobject
    return GpuTensor(x, device) if plain else x


def _through_gpu(method, device):
    @functools.wraps(method)
    def call(self, *arguments, out=None, **options):
        sent = [_send(x, device) for x in arguments]
        named = {name: x if name == "counts" else _send(x, device) for name, x in options.items()}
        if out is not None:
            # A queued call fills it later, so that one stays on the host.
            named["out"] = out if options.get("queue") else _send(out, device)
        if options.get("queue") and device == "cuda" and method.__name__ == "attend":
            sent[1] = arguments[1]  # and so do its results
        try:
            result = method(self, *sent, **named)
        except kvx.DeviceError as error:
            if "must be on cpu" not in str(error):
                raise
            return method(self, *arguments, **options)  # the test has a CPU cache beside
        if method.__name__ != "attend":
            return result
        results = list(result) if isinstance(result, tuple) else [result]
        if isinstance(named.get("out"), GpuTensor):
            out[...], results[0] = results[0].host, out
        if any(isinstance(q, GpuTensor) for q in (*sent[1:], named.get("q"))):
            results = [from_gpu(x, device) if isinstance(x, kvx.Array) else x for x in results]
        return tuple(results) if isinstance(result, tuple) else results[0]

    return call


def _in_changing_streams(method):
    from support import cuda_driver

    @functools.wraps(method)
    def call(*arguments, **options):
        with kvx.cuda.stream(cuda_driver.next_stream()):
            return method(*arguments, **options)

    return call


_INDICES = {"slots", "dst", "src", "offsets", "indices", "lengths", "block_table", "rewinds"}
_INDICES |= {"slot_remap", "batch_slots"}


def _op_through_cuda(function):
    """Runs it with its indices on the GPU and then on the host, which must agree."""

    def attempt(given, moves_indices):
        sent = {}
        for name, x in given.items():
            if name in _INDICES and moves_indices and x is not None:
                with contextlib.suppress(ValueError):
                    x = np.asarray(x, None if len(x) else np.int64)
            stays = (name in _INDICES and not moves_indices) or (
                name.endswith("_scale") and np.asarray(x).dtype == float
            )
            sent[name] = x if stays else _send(x, "cuda")
        result = function(**sent)
        kvx.cuda.synchronize()
        parts = result if isinstance(result, tuple) else () if result is None else (result,)
        outputs = [np.asarray(x) if isinstance(x, kvx.Array) else x for x in parts]
        pools = {name: x for name, x in sent.items() if "pool" in name}
        return outputs, pools

    def written(given, sent):
        for name, own in sent.items():
            pairs = (
                zip(given[name], own, strict=True)
                if isinstance(own, list)
                else [(given[name], own)]
            )
            yield from ((pool, copy.host) for pool, copy in pairs if isinstance(copy, GpuTensor))

    @functools.wraps(function)
    def call(*arguments, **options):
        given = inspect.signature(function).bind(*arguments, **options).arguments
        first = next(x for name, x in given.items() if "pool" in name or name in ("outs", "x"))
        if not isinstance(_send(first, "cuda"), GpuTensor | list):
            return function(*arguments, **options)
        try:
            checked_there = attempt(given, True)
        except (IndexError, TypeError, ValueError):
            checked_there = None
        try:
            outputs, pools = attempt(given, False)
        except (IndexError, TypeError, ValueError):
            assert checked_there is None
            raise
        for own, other in zip(outputs, checked_there[0], strict=True):
            np.testing.assert_allclose(own, other, rtol=2e-5, atol=2e-5)
        # Which of several rows for one slot wins is settled only for indices on the host.
        targets = [x for x in given.get("slots", given.get("dst", ())) if x >= 0]
        pairs = zip(written(given, pools), written(given, checked_there[1]), strict=True)
        for (pool, own), (_, other) in list(pairs):
            assert len(set(targets)) < len(targets) or own.tobytes() == other.tobytes()
            pool[...] = own
        return None if not outputs else outputs[0] if len(outputs) == 1 else tuple(outputs)

    return call


def install(monkeypatch, device):
    monkeypatch.setitem(kvx.Cache.__init__.__kwdefaults__, "device", device)
    for owner in kvx.Sequence, kvx.Batch:
        for name in "append", "attend", "write", "write_codes":
            if hasattr(owner, name):
                monkeypatch.setattr(owner, name, _through_gpu(getattr(owner, name), device))
        for name in "append", "attend", "write", "read", "accept", "keep", "save", "publish":
            if device == "cuda" and hasattr(owner, name):
                monkeypatch.setattr(owner, name, _in_changing_streams(getattr(owner, name)))
    for name in kvx.ops.__all__ if device == "cuda" else ():
        monkeypatch.setattr(kvx.ops, name, _op_through_cuda(getattr(kvx.ops, name)))
