"""Snapshots and prefix stores outlive a release, so what they are filed under must not change.

The chunks' names, and each id up to its ".kvx2-", are what kvx 0.1.0 gives.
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
from support.stores import turn_into_format_1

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


def llama_and_ids(host):
    if host == "transformers":
        return torch_model("llama", rms_norm_eps=1e-5), torch.tensor([TOKENS])
    return mlx_model("llama"), mx.array([TOKENS])


def former_id(adapter, model):
    return adapter.model_id(model).partition(".kvx2-")[0]


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("llama", {}, "a4f523eb6cc6b25884991f50b07f1e8f.kvx2-81bd5caf8a87ad79"),
        (
            "llama",
            {"rope_parameters": DYNAMIC_ROPE},
            "23bce422ed10614dc62614fb5e0eda02.kvx2-81bd5caf8a87ad79",
        ),
        ("llama", {"lora": True}, "a36f55d4674e7eed4be021d2660a8dd5.kvx2-ce5f2931772bf400"),
        ("gpt2", {}, "30cd8a5db9407e71ffbb2cc815605ddd.kvx2-45805dcbd6540d38"),
        ("gemma2", {}, "f093e023415c44c40d3be20b0361b8ab.kvx2-e125be5d9a8f7a9c"),
        ("gemma3_text", {}, "95e98b69d574419a6f26ecb39bca6827.kvx2-626313ef139f443c"),
        ("gpt_oss", {}, "f3e54f30cd32b885004e743af38b6c19.kvx2-dc37f9186b57b1c5"),
    ],
)
def test_transformers_model_ids(name, changes, expected):
    assert kvx.transformers.model_id(torch_model(name, **changes)) == f"{name}-{expected}"


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("llama", {}, "00b0146eff5718867d63efe5e09b7d63.kvx2-81bd5caf8a87ad79"),
        (
            "llama",
            {"rope_scaling": {"type": "linear", "factor": 2}},
            "c2ec6b343c539c4fb781b025bc1c48c5.kvx2-81bd5caf8a87ad79",
        ),
        ("llama", {"lora": True}, "0eb76d831959bddb09f9065dec186e75.kvx2-81bd5caf8a87ad79"),
        ("gemma2", {}, "4cdcbb9e2bd55b0ce298b10fc2e0396d.kvx2-81bd5caf8a87ad79"),
        ("gemma3_text", {}, "ee38ea92bed8c826ab45efe7ee75f9ea.kvx2-727a449dede7cacb"),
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
    model, ids = llama_and_ids(host)
    adapter = getattr(kvx, host)
    options = {"salt": salt, "format": format, "prefix_store": tmp_path}
    cache = adapter.match(model, TOKENS, model_id=former_id(adapter, model), **options)
    model(ids, cache=cache)
    adapter.publish(cache, TOKENS)
    turn_into_format_1(tmp_path, former_id(adapter, model))
    names = sorted(path.name for path in tmp_path.glob("kvx-chunks-1/*/*"))
    assert names
    assert hashlib.sha256(" ".join(names).encode()).hexdigest()[:32] == expected


@pytest.mark.parametrize("gives_id", [False, True])
@pytest.mark.parametrize("host", ["transformers", "mlx_lm"])
def test_chunks_under_the_former_id_hit_and_none_are_added(host, gives_id, tmp_path):
    adapter = getattr(kvx, host)

    def hit_and_publish(length, model_id):
        model, ids = llama_and_ids(host)
        cache = adapter.match(model, TOKENS[:length], model_id=model_id, prefix_store=tmp_path)
        held = cache.get_seq_length() if host == "transformers" else cache[0].offset
        model(ids[:, held:length], cache=cache)
        adapter.publish(cache, TOKENS[:length])
        turn_into_format_1(tmp_path, old)
        return held

    model, _ = llama_and_ids(host)
    old, new = former_id(adapter, model), adapter.model_id(model) if gives_id else None
    calls = [(20, new), (40, old), (70, new), (70, new), (70, old)]
    assert [hit_and_publish(*call) for call in calls] == [0, 0, 32, 64, 32]


@pytest.mark.parametrize("host", ["transformers", "mlx_lm"])
def test_a_snapshot_under_the_former_id_loads_and_is_saved_under_the_new_one(host, tmp_path):
    adapter, (model, ids), path = getattr(kvx, host), llama_and_ids(host), tmp_path / "snapshot"
    new_id = adapter.model_id(model)
    model(ids, cache=(cache := adapter.match(model, TOKENS, model_id=former_id(adapter, model))))
    adapter.save(model, cache, path)
    assert len(kvx.Cache(2, 2, 32, format="float32", model_id=new_id).load(path)) == 70
    adapter.load(model, path, model_id=new_id)
    adapter.save(model, adapter.load(model, path), path)
    assert kvx.inspect(path).model_id == new_id
    with pytest.raises(kvx.SnapshotError, match="its model_id is"):
        adapter.load(model, path, model_id=former_id(adapter, model))
