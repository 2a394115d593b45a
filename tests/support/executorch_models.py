"""Exports and runs models, as ExecuTorch's own tools do. It runs in ExecuTorch's process."""

from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.examples.models.llama.source_transformation import custom_kv_cache, sdpa
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.extension.llm.export.export_passes import RemoveRedundantTransposes
from executorch.runtime import Runtime
from torch.export import Dim, export

from support import executorch_calls


class Layer(torch.nn.Module):
    """Causal attention over the caller's caches, or attention under the caller's mask."""

    def forward(self, q, keys, values, position, mask=None):
        start_pos = position.item()
        return torch.ops.llama.custom_sdpa(q, keys, values, start_pos, mask, 0, mask is None)


class CachingLayer(torch.nn.Module):
    """The one operator that stores and attends, which older exports have."""

    def __init__(self, shape):
        super().__init__()
        self.register_buffer("keys", torch.zeros(shape))
        self.register_buffer("values", torch.zeros(shape))

    def forward(self, q, k, v, position):
        caches = self.keys, self.values
        start_pos = position.item()
        operator = torch.ops.llama.sdpa_with_kv_cache
        return operator(q, k, v, *caches, start_pos, q.shape[1], None, 0, True)


def _save(path, module, inputs, dynamic_shapes=None, partitioner=None):
    with torch.no_grad():
        program = export(module, inputs, dynamic_shapes=dynamic_shapes, strict=True)
        # Without this pass of ExecuTorch's exporter, each step would transpose the whole cache.
        module = RemoveRedundantTransposes()(program.module()).graph_module
        program = export(module, inputs, dynamic_shapes=dynamic_shapes, strict=True)
    checks = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge_transform_and_lower(program, partitioner=partitioner, compile_config=checks)
    config = ExecutorchBackendConfig(
        # A ring buffer's positions must start as the model set them.
        passes=[InitializedMutableBufferPass(["cache_positions"])],
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False),
    )
    Path(path).write_bytes(edge.to_executorch(config).buffer)


def _tensors(arrays):
    return tuple(torch.as_tensor(x) for x in arrays)


def export_layer(path, *inputs):
    _save(path, Layer(), _tensors(inputs))


def export_caching_layer(path, cache_shape, *inputs):
    _save(path, CachingLayer(cache_shape), _tensors(inputs))


def export_llama(path, sizes, *, masked=False, windows=None, dtype="float32", xnnpack=False):
    """Exports ExecuTorch's Llama with random weights, which it returns in float64."""
    torch.manual_seed(0)
    arguments = ModelArgs(use_kv_cache=True, enable_dynamic_shape=True, **sizes)
    model = construct_transformer(arguments).eval()
    for weight in model.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    if masked:
        model = sdpa.replace_causal_mask(model)
    model = sdpa.replace_sdpa_with_custom_op(model, use_attention_mask=masked)
    model = custom_kv_cache.replace_kv_cache_with_custom_kv_cache(model)
    if windows:
        model = custom_kv_cache.replace_kv_cache_with_ring_kv_cache(model, windows)
    model = model.to(getattr(torch, dtype))

    inputs = torch.tensor([[1, 2, 3]]), {"input_pos": torch.tensor([0])}
    shapes = {1: Dim("tokens", max=arguments.max_seq_len)}, {"input_pos": {0: 1}}
    _save(path, model, inputs, shapes, [XnnpackPartitioner()] if xnnpack else None)
    return {name: weight.detach().double().numpy() for name, weight in model.named_parameters()}


def load(path):
    """Loads a model's method, whose nodes keep the kernels that are registered now."""
    return Runtime.get().load_program(path).load_method("forward")


def run(path, steps, library=None):
    """Returns the output of each step's inputs, and how many calls the library's kernel served."""
    count_calls = (
        executorch_calls.load(library).kvx_executorch_served_nodes if library else lambda: 0
    )
    before = count_calls()
    method = load(path)
    outputs = [method.execute(_tensors(inputs))[0].double().numpy() for inputs in steps]
    return outputs, count_calls() - before
