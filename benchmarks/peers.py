"""The contenders that only these scripts race. kvx._bench.contenders has the others."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cache, partial

import kvx
import native_build
import numpy as np
import onnx
import onnxruntime
import torch
from kvx._bench.case import Case
from kvx._bench.contenders import Attend


def with_ggml(case: Case, format: str) -> Attend:
    library = native_build.ggml()
    q, k, v = (x[0] for x in case.head_major())
    pointers = q.ctypes.data, k.ctypes.data, v.ctypes.data
    sizes = *q.shape[:2], *k.shape
    causal = not case.is_decode
    peer = library.peer_make(format.encode(), *pointers, *sizes, causal, kvx.get_num_threads())

    def attend() -> np.ndarray:
        return np.ctypeslib.as_array(library.peer_run(peer), case.q.shape)

    weakref.finalize(attend, library.peer_free, peer)
    return attend


@cache
def _onnx_session(query_heads: int, kv_heads: int) -> onnxruntime.InferenceSession:
    floats = ["q", "k", "v", "past_k", "past_v"]
    integers = ["last", "total"]
    outputs = ["out", "present_k", "present_v"]
    node = onnx.helper.make_node(
        "GroupQueryAttention",
        floats + integers,
        outputs,
        domain="com.microsoft",
        num_heads=query_heads,
        kv_num_heads=kv_heads,
    )

    def values(names: list[str], kind: int) -> list[onnx.ValueInfoProto]:
        return [onnx.helper.make_tensor_value_info(name, kind, None) for name in names]

    inputs = values(floats, onnx.TensorProto.FLOAT) + values(integers, onnx.TensorProto.INT32)
    graph = onnx.helper.make_graph([node], "gqa", inputs, values(outputs, onnx.TensorProto.FLOAT))
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = kvx.get_num_threads()
    options.log_severity_level = 3
    # Its workers would go on spinning into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def with_onnxruntime(case: Case, format: str) -> Attend:
    """GroupQueryAttention with past and present in one buffer, so that it copies no cache."""
    assert format == "float32"
    queries = len(case.q)
    tokens = len(case.k)
    session = _onnx_session(case.q.shape[1], case.k.shape[1])
    _, past_k, past_v = case.head_major()
    out = np.empty_like(case.q)
    arrays = {
        "q": case.q.reshape(1, queries, -1),
        "k": case.k[-queries:].reshape(1, queries, -1),
        "v": case.v[-queries:].reshape(1, queries, -1),
        "past_k": past_k,
        "past_v": past_v,
        "last": np.array([tokens - 1], np.int32),
        "total": np.array([tokens], np.int32),
        "out": out.reshape(1, queries, -1),
    }
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in arrays.items()}
    binding = session.io_binding()
    for name in values.keys() - {"out"}:
        binding.bind_ortvalue_input(name, values[name])
    for name, buffer in ("out", "out"), ("present_k", "past_k"), ("present_v", "past_v"):
        binding.bind_ortvalue_output(name, values[buffer])

    def attend(_alive: object = (arrays, values)) -> np.ndarray:
        session.run_with_iobinding(binding)
        return out

    return attend


def plain_read(cache: kvx.Cache, streams: int) -> Callable[[], None]:
    """Reads the bytes that a full cache stores, and does nothing else."""
    buffers = cache.buffers(0)
    planes = buffers.keys, buffers.values, buffers.key_scales, buffers.value_scales
    flat = [torch.from_dlpack(x).view(torch.uint8).numpy().ravel() for x in planes if x is not None]
    checksums = [int(np.bitwise_xor.reduce(plane.view(np.uint64))) for plane in flat]
    threads = kvx.get_num_threads()
    read_bytes = native_build.machine().read_bytes
    # The native loop skips a remainder that does not fill a cache line in each stream.
    reads_all = all(plane.size % (64 * threads * streams) == 0 for plane in flat)

    def read() -> None:
        for plane, expected in zip(flat, checksums, strict=True):
            checksum = read_bytes(plane.ctypes.data, plane.size, threads, streams)
            assert checksum == expected or not reads_all

    return read


def plain_arithmetic(multiply_adds: int) -> Callable[[], object]:
    """Does so many multiply-adds, and touches no memory."""
    return partial(native_build.machine().multiply_add, multiply_adds, kvx.get_num_threads())
