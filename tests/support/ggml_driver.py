"""Runs attention nodes in a real ggml, laid out as llama.cpp lays them out.

Usage: ggml_driver.py FOLDER PLUGIN. It reads a pickled list of cases, and writes a pickled list of
(status, result, nodes that kvx served). It is a process of its own, as ggml's C++ runtime may be
newer than the one that numpy loads, and as the plug-in stays for good.
"""

import ctypes
import pickle
import sys
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q5_0": 6, "q8_0": 8, "i32": 26, "bf16": 30}
CPU = 0

ggml = ctypes.CDLL(f"{sys.argv[1]}/libggml.so")


class ContextOptions(ctypes.Structure):
    _fields_ = ("bytes", c_size_t), ("memory", c_void_p), ("leaves_data_out", c_bool)


def call(name, *arguments, result=c_void_p):
    function = ggml[f"ggml_{name}"]
    function.restype = result
    returned = function(*arguments)
    return c_void_p(returned) if result is c_void_p else returned


def tensor(context, kind, array, row=None):
    """Copies an array of up to four axes. `row` counts a row's values, where it holds bytes."""
    if array is None:
        return None
    sizes = [row or array.shape[-1], *array.shape[-2::-1], 1, 1, 1][:4]
    node = call("new_tensor_4d", context, TYPES[kind], *map(c_int64, sizes))
    assert call("nbytes", node, result=c_size_t) == array.nbytes
    ctypes.memmove(call("get_data", node), array.tobytes(), array.nbytes)
    return node


def attention(context, case, mask):
    sources = [
        tensor(context, "f32", case["q"]),
        *(tensor(context, *case[name]) for name in "kv"),
    ]
    sources = [call("permute", context, source, 0, 2, 1, 3) for source in sources]
    parameters = [c_float(case[name]) for name in ("scale", "alibi", "softcap")]
    if case["rows"] is None:
        node = call("flash_attn_ext", context, *sources, mask, *parameters)
    else:
        rows = tensor(context, "i32", case["rows"])
        node = call("flash_attn_ext_rows", context, *sources, mask, rows, *parameters)
    call("flash_attn_ext_add_sinks", node, tensor(context, "f32", case["sinks"]))
    return node


def set_threads(backend, count):
    registration = call("backend_dev_backend_reg", call("backend_get_device", backend))
    function = call("backend_reg_get_proc_address", registration, b"ggml_backend_set_n_threads")
    ctypes.CFUNCTYPE(None, c_void_p, c_int)(function.value)(backend, count)


def run(case, backend, count_served):
    if case["rows"] is not None and not hasattr(ggml, "ggml_flash_attn_ext_rows"):
        return None
    context = call("init", ContextOptions(256 << 20, None, False))
    graph = call("new_graph", context)
    mask = tensor(context, "f16", case["mask"])
    node = attention(context, case, mask)
    call("build_forward_expand", graph, node)
    if case["next_mask"] is not None:
        # A second layer uses the same mask, after another node has written to it.
        change = call("cpy", context, tensor(context, "f16", case["next_mask"]), mask)
        call("build_forward_expand", graph, change)
        node = attention(context, case, mask)
        call("build_forward_expand", graph, node)

    set_threads(backend, case["threads"])
    size, data = call("nbytes", node, result=c_size_t), call("get_data", node)
    for _ in range(2):  # llama.cpp runs a graph again, so the first run must leave it as it was.
        ctypes.memset(data, 0xFF, c_size_t(size))
        before = count_served()
        status = call("backend_graph_compute", backend, graph, result=c_int)
    assert call("op_desc", node, result=c_char_p) == b"FLASH_ATTN_EXT"
    outcome = status, ctypes.string_at(data, size), count_served() - before
    call("free", context)
    return outcome


def main():
    call("backend_load_all_from_path", sys.argv[1].encode())
    call("backend_load", sys.argv[2].encode())
    count_served = ctypes.CDLL(sys.argv[2]).kvx_ggml_served_nodes
    backend = call("backend_init_by_type", CPU, None)
    cases = pickle.load(sys.stdin.buffer)
    pickle.dump([run(case, backend, count_served) for case in cases], sys.stdout.buffer)


main()
