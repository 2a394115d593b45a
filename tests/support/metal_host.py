"""A host's own calls to Metal, on the emulator."""

import contextlib
import ctypes
import functools

import kvx

from support.capsules import described

_COUNTERS = """max_buffer_bytes error_code live_objects wrapped_buffers command_buffers launches
    buffers buffer_bytes pipelines waits barriers ignored_barrier most_threadgroups skips_kernels"""


class Controls(ctypes.Structure):
    """Of tests/support/emulators/metal/objects.h."""

    _fields_ = tuple((name, ctypes.c_long) for name in _COUNTERS.split())

    def copy(self):
        return Controls.from_buffer_copy(self)


class Size(ctypes.Structure):
    _fields_ = (("sizes", ctypes.c_size_t * 3),)


@functools.cache
def function(name):
    found = ctypes.CDLL(kvx._core.__file__)[name]
    found.restype = ctypes.c_void_p
    return found


def controls():
    kvx.Cache(1, 1, 8, device="metal")  # The check at first use must not be counted.
    return Controls.from_address(function("kvx_emulator_controls")())


def send(receiver, selector, *arguments):
    """Sends a message. The receiver is an object's address, or a class's name as bytes."""
    given = (receiver, selector.encode(), *arguments)
    words = [ctypes.c_void_p(x) if isinstance(x, int) else x for x in given]
    method = function("kvx_emulator_method")(*words[:2])
    return ctypes.CFUNCTYPE(ctypes.c_void_p)(method)(*words)


def handle_of(tensor):
    """The buffer of a GpuTensor."""
    capsule = tensor.buffer.__dlpack__(max_version=(1, 0))
    return described(capsule).data


class Commands:
    """A queue with a command buffer that is always open, as a framework keeps it."""

    def __init__(self):
        self._queue = send(function("MTLCreateSystemDefaultDevice")(), "newCommandQueue")
        self._open()

    def _open(self):
        self.buffer = send(self._queue, "commandBufferWithUnretainedReferences")
        send(self.buffer, "retain")  # A commit may come within one of kvx's autorelease pools.

    def commit(self):
        committed = self.buffer
        send(committed, "commit")
        self._open()
        return committed

    def synchronize(self):
        send(self.commit(), "waitUntilCompleted")

    def copy(self, to, source):
        """Encodes a copy between two GpuTensors that are row-major."""
        encoder = send(self.buffer, "blitCommandEncoder")
        places = handle_of(source), source.offset, handle_of(to), to.offset
        selector = "copyFromBuffer:sourceOffset:toBuffer:destinationOffset:size:"
        send(encoder, selector, *places, source.host.nbytes)
        send(encoder, "endEncoding")


@contextlib.contextmanager
def open_commands():
    pool = send(b"NSAutoreleasePool", "alloc")
    commands = Commands()
    yield commands
    commands.synchronize()
    send(pool, "release")
