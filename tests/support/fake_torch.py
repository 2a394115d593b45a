"""A stand-in for torch with a GPU: tensors that are valid only in its current stream.

It must run in a process that has not imported torch.
"""

import ctypes
import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace as Space

import kvx
import numpy as np

from support import cuda_driver as driver
from support import model
from support.capsules import described

Out = ctypes.POINTER(ctypes.c_void_p)
_rename = ctypes.pythonapi.PyCapsule_SetName
_rename.argtypes = ctypes.py_object, ctypes.c_char_p
_wrap = ctypes.pythonapi.PyCapsule_New
_wrap.restype, _wrap.argtypes = (
    ctypes.py_object,
    (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p),
)
USED, NAME, API = b"used_dltensor_versioned", b"dltensor_versioned", b"dlpack_exchange_api"
current = [0]


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, Out)
def _export(tensor, out):
    capsule = tensor.array.__dlpack__(max_version=(1, 0), stream=-1)
    _rename(capsule, USED)
    get = ctypes.pythonapi.PyCapsule_GetPointer
    out[0] = get(capsule, USED)
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, Out)
def _import(managed, out):
    tensor = Tensor(kvx.from_dlpack(_wrap(managed, NAME, None)))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensor))
    out[0] = id(tensor)
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int32, Out)
def _stream(kind, index, out):
    out[0] = current[0]
    return 0


_functions = [ctypes.cast(x, ctypes.c_void_p).value for x in (_export, _import, _stream)]
_table = (ctypes.c_uint64 * 7)(1 | 3 << 32, 0, 0, *_functions[:2], 0, _functions[2])


class Tensor:
    __module__ = "torch"
    __dlpack_c_exchange_api__ = _wrap(ctypes.addressof(_table), API, None)
    is_cpu, is_cuda, is_mps, device = False, True, False, "cuda:0"
    detach = resolve_conj = resolve_neg = lambda self: self

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream, max_version):
        assert stream == current[0]  # In a capture, any other stream would fail.
        return self.array.__dlpack__(max_version=max_version, stream=-1)

    @classmethod
    def of(cls, x):
        array = kvx.from_dlpack(0 * x).to("cuda")
        kvx.cuda.synchronize()
        driver.start_write(driver.address(array), x, current[0])
        return cls(array)

    def numpy(self):
        x = np.empty(self.array.shape, "f")
        start = driver.address(self.array)
        driver.call("cuMemcpyDtoHAsync_v2", x.ctypes.data, start, x.nbytes, current[0])
        driver.wait_for(current[0])
        return x


def from_dlpack(array):
    return Tensor(kvx.from_dlpack(array.__dlpack__(max_version=(1, 0), stream=current[0])))


def main(has_exchange_api):
    """Decodes with each token in a new current stream, and prints "ok" if all are right."""
    if not has_exchange_api:
        del Tensor.__dlpack_c_exchange_api__
    sys.modules["torch"] = Space(
        Tensor=Tensor,
        from_dlpack=from_dlpack,
        _C=Space(__file__="none"),
        cuda=Space(
            device=nullcontext,
            current_stream=lambda _: Space(cuda_stream=current[0]),
            is_initialized=lambda: True,
            empty_cache=lambda: os.environ.pop("KVX_EMULATOR_FAIL"),
        ),
    )
    described(
        kvx.from_dlpack(np.ones(1)).__dlpack__(max_version=(1, 0))
    )  # This sets ctypes' types.
    seq = kvx.Cache(1, 2, 32, format="float32", device="cuda").sequence()
    x = model.normal(0, 3, 4, 2, 32)
    for token in range(4):
        current[0] = driver.make_stream()
        q, k, v = (Tensor.of(own[token : token + 1]) for own in x)
        out = seq.attend(0, q, k=k, v=v)
        expected, _ = model.attention(x[0, token : token + 1], *x[1:, : token + 1])
        model.assert_close([out.numpy()], [expected], 2e-5)
    if "emulator" in kvx._core.hardware_name("cuda"):
        check_that_no_input_is_held(seq, x[0, :1])
        # The stand-in for empty_cache ends this shortage.
        os.environ["KVX_EMULATOR_FAIL"] = "cuMemCreate"
        seq.append(0, *np.ones((2, 500, 2, 32), "f"))
        assert len(seq) == 505 and "KVX_EMULATOR_FAIL" not in os.environ
    print("ok")


def check_that_no_input_is_held(seq, x):
    """In torch's stream, kvx drops a tensor at once, though the kernel has yet to run."""
    kvx.cuda.synchronize()
    memory = driver.Foreign(x)
    memory.spoils = False
    with kvx.cuda.stream(current[0]):
        tensor = Tensor(kvx.from_dlpack(memory))
    seq.attend(0, tensor, k=tensor, v=tensor)
    del tensor
    assert memory.dropped
