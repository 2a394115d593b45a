"""Small random models, and the comparison of kvx with DynamicCache on them."""

import functools

import kvx
import torch
import transformers

COMMON = {
    "vocab_size": 128,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # large, so that attention matters to the tokens
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {**COMMON, "intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 32}
SLIDING = {**GROUPED, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "gpt2": COMMON,
    "llama": GROUPED,
    "qwen3": {**GROUPED, "num_key_value_heads": 1},
    "mistral": {**GROUPED, "sliding_window": 8},
    "gemma2": {**SLIDING, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": SLIDING,
    "gpt_oss": {**SLIDING, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **COMMON,
        "num_key_value_heads": 4,
        "intermediate_size": 64,
        "first_k_dense_replace": 2,
        "q_lora_rank": 16,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
    },
    "lfm2": {**GROUPED, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        **GROUPED,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "falcon_h1": {
        **GROUPED,
        "mamba_d_ssm": 32,
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
    },
}


@functools.cache
def tiny(name, vocab_size=128, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | {"vocab_size": vocab_size})
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def built(name, settings=None, seed=0):
    """A model of the caller's own, which it may change."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(name, **(settings or CONFIGS[name]))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompt(padded=False, length=21):
    tokens = torch.randint(2, 128, (3 if padded else 1, length), generator=torch.manual_seed(1))
    mask = torch.ones_like(tokens)
    if padded:
        mask[1, :3] = mask[2, :-4] = 0
    return {"input_ids": tokens * mask, "attention_mask": mask}


def assert_same_generation(model, cache=None, *, fused=True, reference=None, **options):
    """Checks tokens and logits against a run from scratch. Returns the tokens and the cache."""
    cache = kvx.transformers.Cache(model.config) if cache is None else cache
    options = {
        "max_new_tokens": 20,
        "output_logits": True,
        "return_dict_in_generate": True,
        **options,
    }
    results = []
    for runner, own in (reference or model, {}), (model, {"cache": cache}):
        torch.manual_seed(2)
        results.append(runner.generate(**options, **own))
    expected, result = results
    assert result.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(result.logits, expected.logits, rtol=1e-4, atol=5e-4)
    assert result.cache is cache and (cache.dense_fallbacks == 0) == fused
    return result.sequences, cache
