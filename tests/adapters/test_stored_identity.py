"""Snapshots and prefix stores outlive a release, so what they are filed under must not change.

The expected values are what kvx 0.1.0 gives.
"""

import copy
import hashlib

import kvx
import mlx.core as mx
import numpy as np
import peft
import pytest
import torch
import transformers
from mlx.utils import tree_map
from mlx_lm.tuner.lora import LoRALinear
from support import tiny_mlx, tiny_models

TOKENS = list(range(2, 72))
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}


def fixed_weight(shape):
    """Exact in every float type, and independent of any random generator."""
    return ((np.arange(np.prod(shape), dtype=np.float32) % 17 - 8) / 64).reshape(shape)


def torch_model(name, lora=False, **changes):
    config = transformers.AutoConfig.for_model(name, **tiny_models.CONFIGS[name] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig())
    for weight in model.parameters():
        weight.data = torch.from_numpy(fixed_weight(weight.shape))
    return model


def mlx_model(name, lora=False, **changes):
    model = copy.deepcopy(tiny_mlx.tiny(name))
    vars(model.args).update(changes)
    if lora:
        attention = model.layers[0].self_attn
        attention.k_proj = LoRALinear.from_base(attention.k_proj)
    model.update(tree_map(lambda weight: mx.array(fixed_weight(weight.shape)), model.parameters()))
    return model


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("llama", {}, "a4f523eb6cc6b25884991f50b07f1e8f"),
        ("llama", {"rope_parameters": DYNAMIC_ROPE}, "23bce422ed10614dc62614fb5e0eda02"),
        ("llama", {"lora": True}, "a36f55d4674e7eed4be021d2660a8dd5"),
        ("gpt2", {}, "30cd8a5db9407e71ffbb2cc815605ddd"),
        ("gemma2", {}, "f093e023415c44c40d3be20b0361b8ab"),
        ("gemma3_text", {}, "95e98b69d574419a6f26ecb39bca6827"),
        ("gpt_oss", {}, "f3e54f30cd32b885004e743af38b6c19"),
    ],
)
def test_transformers_model_ids(name, changes, expected):
    assert kvx.transformers.model_id(torch_model(name, **changes)) == f"{name}-{expected}"


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("llama", {}, "00b0146eff5718867d63efe5e09b7d63"),
        (
            "llama",
            {"rope_scaling": {"type": "linear", "factor": 2}},
            "c2ec6b343c539c4fb781b025bc1c48c5",
        ),
        ("llama", {"lora": True}, "0eb76d831959bddb09f9065dec186e75"),
        ("gemma2", {}, "4cdcbb9e2bd55b0ce298b10fc2e0396d"),
        ("gemma3_text", {}, "ee38ea92bed8c826ab45efe7ee75f9ea"),
    ],
)
def test_mlx_model_ids(name, changes, expected):
    assert kvx.mlx_lm.model_id(mlx_model(name, **changes)) == f"{name}-{expected}"


@pytest.mark.parametrize(
    ("salt", "format", "expected"),
    [
        (None, None, "884eeba70d4156399e6dc1e4f50f6a5a"),
        ("tenant", "int8", "21af0de66ca836df1acb9713efbabc69"),
    ],
)
@pytest.mark.parametrize("host", ["transformers", "mlx_lm"])
def test_the_names_of_published_chunks(host, salt, format, expected, tmp_path):
    if host == "transformers":
        model, ids = torch_model("llama", rms_norm_eps=1e-5), torch.tensor([TOKENS])
    else:
        model, ids = mlx_model("llama"), mx.array([TOKENS])
    adapter = getattr(kvx, host)
    cache = adapter.match(model, TOKENS, salt=salt, format=format, prefix_store=tmp_path)
    model(ids, cache=cache)
    adapter.publish(cache, TOKENS)
    names = sorted(path.name for path in tmp_path.glob("kvx-chunks-1/*/*"))
    assert names
    assert hashlib.sha256(" ".join(names).encode()).hexdigest()[:32] == expected
