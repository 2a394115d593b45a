"""The transformers adapter with its cache on a GPU."""

import kvx
import pytest
import torch
from support.cuda_tensors import needs_torch_gpu
from torch.utils._pytree import tree_map_only
from transformers import LlamaConfig, LlamaForCausalLM

pytestmark = pytest.mark.cuda
GREEDY = {"max_new_tokens": 5, "do_sample": False}


def tiny_llama(device, head_dim=16):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 99}
    config = LlamaConfig(num_hidden_layers=2, num_key_value_heads=2, head_dim=head_dim, **sizes)
    return LlamaForCausalLM(config).eval().to(device)


def padded_prompts(device, length):
    tokens = torch.randint(99, (2, length), device=device)
    mask = torch.ones_like(tokens)
    mask[1, :7] = 0
    return {"input_ids": tokens, "attention_mask": mask}


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=needs_torch_gpu)])
@pytest.mark.parametrize("length", [20, 70])
def test_the_stock_tokens(on_gpu, length):
    llama = tiny_llama("cuda" if on_gpu else "cpu")
    inputs = padded_prompts(llama.device, length) | GREEDY | {"num_beams": 2}
    cache = kvx.transformers.Cache(llama.config, **({} if on_gpu else {"device": "cuda"}))
    assert torch.equal(llama.generate(**inputs, cache=cache), llama.generate(**inputs))
    assert cache._batch.model_cache.cache.device == "cuda:0"


@needs_torch_gpu
@pytest.mark.parametrize("format", ["bfloat16", "int8", "fp8", "kv4"])
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_chunks_of_a_model_in_16_bits(format, precision):
    llama = tiny_llama("cuda", head_dim=64).bfloat16()
    tokens = torch.randint(99, (2, 203), device="cuda")
    cache = kvx.transformers.Cache(llama.config, format=format, precision=precision)
    with torch.no_grad():
        expected = llama(tokens).logits.float()
        parts = [llama(x, cache=cache).logits for x in tokens.split([100, 100, 1, 1, 1], 1)]
    errors = (torch.cat(parts, 1) - expected).norm(dim=2) / expected.norm(dim=2)
    assert errors.max() < (0.15 if format == "kv4" else 0.05)


@needs_torch_gpu
@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize("length", [20, 70])
def test_a_model_that_is_spread_over_two_devices(other, length):
    if other != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    llama = tiny_llama("cuda")
    inputs = padded_prompts("cuda", length) | GREEDY
    expected = llama.generate(**inputs)

    def to(device, tensors):
        return tree_map_only(torch.Tensor, lambda x: x.to(device), tensors)

    # accelerate's hooks do the same for a device_map.
    last = llama.model.layers[1].to(other)
    last.register_forward_pre_hook(lambda _, *given: to(other, given), with_kwargs=True)
    last.register_forward_hook(lambda _, __, out: to("cuda", out))
    cache = kvx.transformers.Cache(llama.config)
    assert torch.equal(llama.generate(**inputs, cache=cache), expected)
    assert [str(layer.keys.clone().device) for layer in cache.layers] == ["cuda:0", other]
