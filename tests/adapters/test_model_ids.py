"""What counts in a model's id, and what does not."""

import copy
import json
from dataclasses import replace

import kvx
import mlx_lm.utils
import peft
import pytest
import torch
import transformers
from kvx.transformers import model_id
from support import tiny_mlx
from support.tiny_models import COMMON, GROUPED, built

MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TWO_ROPES = {"main": {"rope_theta": 1e4}, "other": {"rope_theta": 1e5}}


@pytest.mark.parametrize(
    ("name", "common", "changed"),
    [
        ("mixtral", GROUPED | {"num_local_experts": 4}, {"num_experts_per_tok": 1}),
        ("qwen3_moe", GROUPED | MOE, {"norm_topk_prob": True}),
        ("olmo", GROUPED, {"clip_qkv": 1.0}),
        ("olmo", GROUPED, {"clip_qkv": 0.0}),
        ("gpt2", COMMON, {"activation_function": "relu"}),
        ("gpt2", COMMON, {"scale_attn_weights": False}),
        ("gpt2", COMMON, {"num_attention_heads": 2}),
        ("mistral", GROUPED, {"sliding_window": None}),
        ("llama", GROUPED, {"is_causal": False}),
        ("llama", GROUPED, {"a_setting_that_kvx_has_never_seen": 3}),
        (
            "llama",
            GROUPED | {"ropes": TWO_ROPES},
            {"ropes": TWO_ROPES | {"main": {"rope_theta": 5}}},
        ),
        ("roberta", COMMON | {"is_decoder": True, "intermediate_size": 8}, {"pad_token_id": 3}),
    ],
)
def test_a_setting_counts(name, common, changed):
    first, second = built(name, common), built(name, common | changed)
    second.load_state_dict(first.state_dict())
    assert model_id(first) != model_id(second)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text"])
def test_what_cannot_change_a_key_does_not_count(name, tmp_path):
    model = built(name)
    before = model_id(model)
    model.generate(torch.tensor([[5, 6]]), max_new_tokens=2, output_hidden_states=True)
    model.config.update({"use_cache": False, "eos_token_id": [7, 8], "pad_token_id": 7})
    model.set_attn_implementation("eager")
    model.save_pretrained(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model_id(model) == model_id(reloaded) == before


def test_a_setting_at_its_default_does_not_count():
    """So an id outlasts a release of transformers that adds a setting."""
    model = built("gpt2")
    before = model_id(model)
    del model.config.scale_attn_weights
    assert model_id(model) == before


def test_the_settings_of_an_image_encoder_count():
    def llava(**vision):
        torch.manual_seed(0)
        shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        config = transformers.LlavaConfig(
            text_config=GROUPED | {"model_type": "llama"},
            vision_config=shape | {"num_hidden_layers": 2, "image_size": 32} | vision,
        )
        return transformers.LlavaForConditionalGeneration(config)

    assert model_id(llava()) == model_id(llava()) != model_id(llava(hidden_act="relu"))


@pytest.mark.parametrize(
    "configs",
    [
        [peft.FourierFTConfig(n_frequency=8, random_loc_seed=seed) for seed in (1, 2)],
        [
            peft.LoraConfig(alora_invocation_tokens=tokens, task_type="CAUSAL_LM")
            for tokens in ([5], [6])
        ],
    ],
)
def test_an_adapters_own_settings_count(configs):
    first, second = (peft.get_peft_model(built("llama"), config) for config in configs)
    second.load_state_dict(first.state_dict())
    assert model_id(first) != model_id(second)


def test_a_setting_counts_in_mlx():
    model = copy.deepcopy(tiny_mlx.tiny("gpt_oss"))
    before = kvx.mlx_lm.model_id(model)
    model.args = replace(model.args, num_experts_per_tok=model.args.num_experts_per_tok - 1)
    assert kvx.mlx_lm.model_id(model) != before


# What published checkpoints have in their configs beside the usual settings.
LLAMA_3 = {
    "rope_theta": 500000.0,
    "max_position_embeddings": 131072,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
SMOL = {
    "rope_theta": 100000,
    "is_llama_config": True,
    "rope_interleaved": False,
    "pretraining_tp": 2,
    "transformers.js_config": {"kv_cache_dtype": {"fp16": "float16"}},
}
QWEN = {"rope_theta": 1000000, "max_window_layers": 36, "max_position_embeddings": 40960}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 10240}


@pytest.mark.parametrize(
    ("name", "written", "left_out"),
    [
        ("llama", LLAMA_3, []),
        ("llama", SMOL, ["head_dim", "max_position_embeddings", "mlp_bias"]),
        ("qwen3", QWEN, ["layer_types"]),
        ("qwen3", QWEN | {"rope_scaling": YARN}, []),
    ],
)
def test_llama_and_qwen3_have_one_id_in_both_frameworks(name, written, left_out, tmp_path):
    built(name, GROUPED | {"head_dim": 16}).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    settings = json.loads(path.read_text()) | written
    for setting in "rope_parameters", *left_out:
        del settings[setting]
    path.write_text(json.dumps(settings))
    twin, _ = mlx_lm.utils.load_model(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert kvx.mlx_lm.model_id(twin) == model_id(model)
