"""NVIDIA's driver, or its stand-in, as another framework in the process would use it."""

import contextlib
import ctypes
import functools
import itertools

import kvx
import numpy as np

from support.capsules import described

_library = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments, gpu=0):
    """Calls the driver, with 64-bit integers. A `None` stands for the result, which is returned."""
    result, context = ctypes.c_uint64(), ctypes.c_uint64()
    words = [ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments]
    words = [ctypes.byref(result) if x is None else x for x in words]
    _library.cuInit(0)
    _library.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu)
    _library.cuCtxPushCurrent_v2(context)
    status = getattr(_library, name)(*words)
    _library.cuCtxPopCurrent_v2(ctypes.byref(context))
    assert status == 0, f"{name} gave error {status}"
    return result.value


def make_stream(gpu=0):
    return call("cuStreamCreate", None, 1, gpu=gpu)


@functools.cache
def _streams():
    return itertools.cycle([make_stream(), 0, make_stream()])


def next_stream():
    """Returns three streams in turn, one of which is the default stream."""
    return next(_streams())


def wait_for(stream):
    call("cuStreamSynchronize", stream)


def order(earlier, later):
    """Makes the stream `later` wait for the work that is now in `earlier`."""
    event = call("cuEventCreate", None, 2)
    call("cuEventRecord", event, earlier)
    call("cuStreamWaitEvent", later, event, 0)


def count(name):
    """Returns one of the emulator's counters. A real driver has none."""
    _library.kvx_emulator_count.restype = ctypes.c_int64
    return _library.kvx_emulator_count(name.encode())


@contextlib.contextmanager
def counting(*names):
    """Gives a dict, which afterwards says how much each counter rose within the block."""
    changes = {name: -count(name) for name in names}
    yield changes
    changes.update({name: changes[name] + count(name) for name in names})


def address(array, stream=-1):
    capsule = array.__dlpack__(max_version=(1, 0), stream=stream)
    return described(capsule).data


def start_write(target, x, stream):
    """Queues a copy of a numpy array to an address on the GPU."""
    x = np.ascontiguousarray(x)
    call("cuMemcpyHtoDAsync_v2", target, x.ctypes.data, x.nbytes, stream)


def overwrite(array, x):
    """Copies a numpy array over an array on the GPU, and waits for that."""
    start_write(address(array, 1), x, 0)
    wait_for(0)


def consume(array, stream, dtype="f"):
    """Reads an array as a DLPack consumer in `stream` would, waiting for no other stream."""
    result = np.empty(array.shape, dtype)
    call("cuMemcpyDtoHAsync_v2", result.ctypes.data, address(array, stream), result.nbytes, stream)
    wait_for(stream)
    return result


@contextlib.contextmanager
def capture(stream):
    """Gives a list, which afterwards holds a function that replays the graph."""
    replay = []
    call("cuStreamBeginCapture_v2", stream, 0)
    try:
        with kvx.cuda.stream(stream):
            yield replay
    finally:
        graph = call("cuStreamEndCapture", stream, None)
    program = call("cuGraphInstantiateWithFlags", None, graph, 0)
    replay.append(lambda: call("cuGraphLaunch", program, stream))


_keep = []
_Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Foreign:
    """Another framework's tensor, which shows a consumer that reads too early or too late.

    It is still being written in a stream of its own, and is spoiled once its capsule is dropped.
    """

    spoils = True

    def __init__(self, x):
        self.x, self.stream, self.dropped = np.ascontiguousarray(x), make_stream(), False
        self.address = call("cuMemAlloc_v2", None, x.nbytes)
        start_write(self.address, x, self.stream)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, **_):
        order(self.stream, stream or 1)
        capsule = kvx.from_dlpack(self.x).__dlpack__(max_version=(1, 0))
        tensor = described(capsule)
        tensor.data, tensor.device[0] = self.address, 2
        _keep.append(deleter := _Deleter(self._drop))
        slot = ctypes.c_void_p.from_address(ctypes.addressof(tensor) - 16)
        slot.value = ctypes.cast(deleter, ctypes.c_void_p).value
        return capsule

    def _drop(self, _):
        self.dropped = True
        if not self.spoils:
            return
        call("cuMemsetD8Async", self.address, 0xFF, self.x.nbytes, self.stream)
        wait_for(self.stream)
