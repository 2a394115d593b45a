"""Small random mlx-lm models, and the comparison of kvx with their own cache."""

import functools
import importlib

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from mlx_lm.generate import generate_step

COMMON = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}
SLIDING = {**COMMON, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": COMMON,
    "qwen3": COMMON,
    "gemma3_text": {**SLIDING, "sliding_window_pattern": 2},
    "gpt_oss": {**SLIDING, "num_local_experts": 2, "num_experts_per_tok": 2},
    "gemma2": {**COMMON, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "deepseek_v3": {
        **COMMON,
        "first_k_dense_replace": 2,
        "q_lora_rank": 16,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
    },
    "lfm2": {
        **COMMON,
        "layer_types": ["conv", "full_attention"],
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 64,
        "block_ff_dim": 64,
        "block_multiple_of": 32,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
    },
}


@functools.cache
def tiny(name, seed=0, dtype="float32"):
    module = importlib.import_module(f"mlx_lm.models.{name}")
    model = module.Model(module.ModelArgs.from_dict({"model_type": name, **CONFIGS[name]}))
    random = np.random.default_rng(seed)

    def large(x):  # so that attention matters to the tokens
        own = x.ndim == 1 and bool(mx.all(x == 1))  # a norm
        return x if own else mx.array(random.standard_normal(x.shape, np.float32) * 0.2)

    model.update(tree_map(large, model.parameters()))
    if name == "gemma2":  # its tied embeddings would drown the rest, and repeat one token
        model.model.embed_tokens.weight *= 0.1
    model.set_dtype(getattr(mx, dtype))
    model.eval()
    return model


def prompt(length=21, seed=1):
    return np.random.default_rng(seed).integers(2, 128, length).tolist()


def generate(model, tokens, count=20, **options):
    steps = list(generate_step(mx.array(tokens), model, max_tokens=count, **options))
    return [token for token, _ in steps], np.array(mx.stack([x for _, x in steps]).tolist())


def assert_same_generation(model, cache, tokens, fed=0, **options):
    """The cache holds the first `fed` tokens."""
    expected, expected_scores = generate(model, tokens)
    result, scores = generate(model, tokens[fed:], prompt_cache=cache, **options)
    assert result == expected and len(set(result)) > 3
    np.testing.assert_allclose(scores, expected_scores, atol=5e-4, rtol=1e-4)
    return result


def shrink_the_bench(monkeypatch):
    """Makes `kvx bench` quick: its model is small, and its turns are short."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
    monkeypatch.setattr("kvx._bench.mlx_model.SHAPE", heads | sizes)
    monkeypatch.setattr("kvx._bench.mlx_model.STEPS_PER_TURN", 2)
    monkeypatch.setattr("kvx._bench.timing.COLD_BYTES", 1)
