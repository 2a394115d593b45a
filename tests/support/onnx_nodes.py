"""Runs one node in ONNX Runtime, with kvx's library or without it."""

import kvx
import numpy as np
import onnxruntime
import pytest
from onnx import helper

onnxruntime.disable_telemetry_events()

RELEASE = int(onnxruntime.__version__.split(".")[1])
INPUTS = {
    "Attention": ["Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen"],
    "GroupQueryAttention": [
        *["query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"],
        *["cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink"],
        *["k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"],
    ],
}
WITH_PRESENT = "output", "present_key", "present_value"


def since(release):
    """Marks a test of something that older releases of ONNX Runtime do not have."""
    return pytest.mark.skipif(release > RELEASE, reason=f"needs ONNX Runtime 1.{release}")


def make_model(op, feeds, outputs=WITH_PRESENT, opset=None, **attributes):
    """Returns a model of one node, named "layer", whose inputs have the feeds' types."""
    assert set(feeds) <= set(INPUTS[op])
    names = [name if name in feeds else "" for name in INPUTS[op]]
    while not names[-1]:
        names.pop()
    domain = "" if op == "Attention" else "com.microsoft"
    node = helper.make_node(op, names, outputs, "layer", domain=domain, **attributes)
    return wrap_nodes([node], feeds, outputs, opset or (23 if op == "Attention" else 21))


def wrap_nodes(nodes, feeds, outputs, opset):
    """The inputs have no shapes, so that every check of a shape is left to the kernel."""
    types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feeds.items()}
    inputs = [helper.make_tensor_value_info(name, types[name], None) for name in feeds]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs if name]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "graph", inputs, results)
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def load(model, *, stock=False, threads=2, verbose=False, library=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 0 if verbose else 4
    if not stock:
        options.register_custom_ops_library(str(library or kvx.get_plugin("onnxruntime")))
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def run_in_place(session, feeds):
    """Binds each present to its past, as genai does. The feeds' pasts are overwritten."""
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("output")
    binding.bind_ortvalue_output("present_key", values["past_key"])
    binding.bind_ortvalue_output("present_value", values["past_value"])
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy(), feeds["past_key"], feeds["past_value"]


def normal(random, dtype, *shape):
    return random.standard_normal(shape).astype(dtype)


def lengths(*counts):
    return np.array(counts, np.int32)
