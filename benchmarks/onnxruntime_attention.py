"""ONNX Runtime's attention operators with kvx's library, against the same operators without it."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import kvx
import numpy as np
import onnxruntime
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table
from kvx._bench.timing import cold_copies, race
from onnx import helper

TOKENS = 4096
CHUNK = 256
RANDOM = np.random.default_rng(0)
# Stock rounds more of its intermediate results to float16 than kvx does.
LARGEST_DIFFERENCE = {"float32": 1e-4, "float16": 1e-2}

Feeds = dict[str, Any]


@dataclass(frozen=True)
class Layer:
    name: str
    heads: int
    kv_heads: int
    dim: int


SMALL = Layer("SmolLM2 135M", 9, 3, 64)
LARGE = Layer("Llama 3 8B", 32, 8, 128)


def normal(dtype: str, *shape: int) -> Any:
    return RANDOM.standard_normal(shape, np.float32).astype(dtype)


def group_query_attention(layer: Layer, queries: int, dtype: str) -> tuple[Any, Feeds]:
    """The node as genai's builder makes it: packed, rotary, and with its cache updated in place."""
    angles = RANDOM.uniform(0, 7, (TOKENS, layer.dim // 2))
    feeds = {
        "query": normal(dtype, 1, queries, (layer.heads + 2 * layer.kv_heads) * layer.dim),
        "k": normal(dtype, 1, layer.kv_heads, TOKENS, layer.dim),
        "v": normal(dtype, 1, layer.kv_heads, TOKENS, layer.dim),
        "last": np.array([TOKENS - 1], np.int32),
        "total": np.array([TOKENS], np.int32),
        "cos": np.cos(angles).astype(dtype),
        "sin": np.sin(angles).astype(dtype),
    }
    node = helper.make_node(
        "GroupQueryAttention",
        ["query", "", "", "k", "v", "last", "total", "cos", "sin"],
        ["output", "present_k", "present_v"],
        domain="com.microsoft",
        num_heads=layer.heads,
        kv_num_heads=layer.kv_heads,
        do_rotary=1,
    )
    return node, feeds


def attention(layer: Layer, queries: int, dtype: str) -> tuple[Any, Feeds]:
    """The node as it reads a cache that is updated outside it."""
    feeds = {
        "query": normal(dtype, 1, layer.heads, queries, layer.dim),
        "k": normal(dtype, 1, layer.kv_heads, TOKENS, layer.dim),
        "v": normal(dtype, 1, layer.kv_heads, TOKENS, layer.dim),
        "lengths": np.array([TOKENS]),
    }
    inputs = ["query", "k", "v", "", "", "", "lengths"]
    return helper.make_node("Attention", inputs, ["output"], is_causal=1), feeds


def load(node: Any, feeds: Feeds, threads: int, with_kvx: bool) -> Any:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "layer", inputs, outputs)
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Otherwise one session's idle threads would spin on the cores that the other is timed on.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if with_kvx:
        options.register_custom_ops_library(kvx.get_plugin("onnxruntime"))
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def to_value(array: Any) -> Any:
    """Copies an array into the runtime's own memory, which is aligned as a real cache is."""
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type)
    value.update_inplace(array)
    return value


def bind(session: Any, values: dict[str, Any]) -> Any:
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("output")
    if len(session.get_outputs()) > 1:
        binding.bind_ortvalue_output("present_k", values["k"])
        binding.bind_ortvalue_output("present_v", values["v"])
    return binding


def run_next(session: Any, bindings: Iterator[Any], calls: int) -> None:
    for binding in itertools.islice(bindings, calls):
        session.run_with_iobinding(binding)


def compare(node: Any, feeds: Feeds, calls: int | None, threads: int, rounds: int) -> list[str]:
    """Returns both times and their ratio. A turn is so many calls, or three on each cache."""
    copies = cold_copies(2 * feeds["k"].nbytes)
    calls = calls or 3 * copies
    shared = {name: to_value(x) for name, x in feeds.items()}
    turns = {}
    first_bindings = []
    for name in "stock", "kvx":
        session = load(node, feeds, threads, name == "kvx")
        caches = ({"k": to_value(feeds["k"]), "v": to_value(feeds["v"])} for _ in range(copies))
        bindings = [bind(session, shared | cache) for cache in caches]
        turns[name] = partial(run_next, session, itertools.cycle(bindings), calls)
        first_bindings.append(bindings[0])
    times = {name: 1000 * seconds / calls for name, seconds in race(turns, rounds).items()}
    stock, ours = (binding.get_outputs()[0].numpy() for binding in first_bindings)
    np.testing.assert_allclose(ours, stock, 0, LARGEST_DIFFERENCE[ours.dtype.name], False)
    return [f"{times['stock']:.2f}", f"{times['kvx']:.2f}", f"{times['stock'] / times['kvx']:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    measure = partial(compare, threads=arguments.threads, rounds=arguments.rounds)
    cases = [(group_query_attention, SMALL), (group_query_attention, LARGE), (attention, LARGE)]
    rows = []
    for make_node, layer in cases:
        for dtype in "float32", "float16":
            node, feeds = make_node(layer, 1, dtype)
            decode = measure(node, feeds, calls=None)
            prefill = measure(*make_node(layer, CHUNK, dtype), calls=2)
            rows.append([f"`{node.op_type}`", layer.name, dtype, *decode, *prefill])
    title = (
        f"ONNX Runtime {onnxruntime.__version__} with {arguments.threads} threads"
        f" on {describe_cpu()}:\n"
        f"ms for one layer with {TOKENS} tokens, decoding 1 or prefilling {CHUNK}"
    )
    header = ["Operator", "Shape", "Type", "Decode, stock", "kvx", "Speedup"]
    print_table(title, [*header, "Prefill, stock", "kvx", "Speedup"], rows)


if __name__ == "__main__":
    main()
