"""Calls src/cpp/bindings/mlx_table.h as the MLX primitive's GPU half does, on the emulator."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p

from kvx import _core

from support.metal_host import Size, handle_of, send

_ROLES = "q", "k", "v", "mask", "sink_logits", "out"
_DLPACK_FLOAT = 2


class Tensor(ctypes.Structure):
    _fields_ = (
        ("is_given", c_bool),
        ("data", c_void_p),
        ("byte_offset", c_int64),
        ("dtype", c_int32 * 2),
        ("ndim", c_int32),
        ("shape", c_int64 * 4),
        ("strides", c_int64 * 4),
    )


class Encoder(ctypes.Structure):
    """A concurrent encoder in the open command buffer."""

    _fields_ = (
        ("context", c_void_p),
        ("command_buffer", c_void_p),
        ("set_pipeline", CFUNCTYPE(c_void_p, c_void_p, c_void_p)),
        ("set_bytes", CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t, c_int)),
        ("set_buffer", CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_int64, c_int)),
        ("dispatch", CFUNCTYPE(c_void_p, c_void_p, POINTER(c_int64), c_int)),
        ("barrier", CFUNCTYPE(c_void_p, c_void_p)),
    )

    def __init__(self, commands):
        def sender(selector, convert=lambda *arguments: arguments):
            def call(encoder, *arguments):
                send(encoder, selector, *convert(*arguments))

            return call

        def sizes(grid, threads):
            return Size(tuple(grid[:3])), Size((threads, 1, 1))

        calls = (
            sender("setComputePipelineState:"),
            sender("setBytes:length:atIndex:"),
            sender("setBuffer:offset:atIndex:"),
            sender("dispatchThreadgroups:threadsPerThreadgroup:", sizes),
            sender("memoryBarrierWithScope:", lambda: [1]),
        )
        functions = [kind(call) for (_, kind), call in zip(self._fields_[2:], calls, strict=True)]
        encoder = send(commands.buffer, "computeCommandEncoderWithDispatchType:", 1)
        super().__init__(encoder, commands.buffer, *functions)

    def end(self):
        send(self.context, "endEncoding")


class Table(ctypes.Structure):
    _fields_ = (
        ("retain", c_void_p),
        ("release", c_void_p),
        ("run", CFUNCTYPE(c_char_p, c_void_p, POINTER(Tensor), POINTER(Encoder))),
    )


def run(step, encoder, **given):
    """Encodes a deferred step with those GpuTensors. Returns None, or what went wrong."""
    tensors = (Tensor * len(_ROLES))()
    for role, x in given.items():
        size = x.dtype.itemsize
        layout = len(x.shape), x.shape, tuple(stride // size for stride in x.strides)
        dtype = _DLPACK_FLOAT, 8 * size
        tensors[_ROLES.index(role)] = Tensor(True, handle_of(x), x.offset, dtype, *layout)
    return Table.from_address(_core.mlx_table()).run(step.address(), tensors, encoder)
