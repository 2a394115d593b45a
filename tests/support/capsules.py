"""Makes and reads DLPack capsules of a GPU's memory, as another framework would."""

import ctypes
import itertools

import kvx
import numpy as np
from numpy.lib.array_utils import byte_bounds

KINDS = {"cuda": 2, "metal": 8}  # These are DLPack's device types.
METAL = KINDS["metal"]
# Tensors start at uneven places in their buffers, as slices do.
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
    """Returns the DLTensor in a versioned capsule."""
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
        """Checks that nothing wrote beside the tensor, and returns it: on CUDA, as a copy."""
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
    """Returns an array for numpy, after checking that it was on the GPU."""
    assert described(array.__dlpack__(max_version=(1, 0))).device[0] == KINDS[device]
    return np.asarray(array)


def address(array):
    """Returns the address of an array's first element."""
    capsule = array.__dlpack__(max_version=(1, 0))
    return described(capsule).data + described(capsule).byte_offset


def to_gpu(x, device):
    """Copies a numpy array or a list of them to the GPU. Anything else is returned as it is."""
    if isinstance(x, list) and x and isinstance(x[0], np.ndarray):
        return [to_gpu(own, device) for own in x]
    plain = type(x) is np.ndarray and x.dtype.isnative and not x.dtype.hasobject
    return GpuTensor(x, device) if plain else x
