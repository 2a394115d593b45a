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
CONFIGS = {"gpt2": COMMON, "llama": GROUPED, "qwen3": {**GROUPED, "num_key_value_heads": 1}}


@functools.cache
def tiny(name, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def prompt(padded=False, length=21):
    tokens = torch.randint(2, 128, (3 if padded else 1, length), generator=torch.manual_seed(1))
    mask = torch.ones_like(tokens)
    if padded:
        mask[1, :3] = mask[2, :-4] = 0
    return {"input_ids": tokens * mask, "attention_mask": mask}


def assert_same_generation(model, cache=None, *, fused=True, **options):
    """Checks tokens and logits against a run from scratch. Returns the tokens and the cache."""
    cache = kvx.transformers.Cache(model.config) if cache is None else cache
    options = {
        "max_new_tokens": 20,
        "output_logits": True,
        "return_dict_in_generate": True,
        **options,
    }
    results = []
    for own in {}, {"cache": cache}:
        torch.manual_seed(2)
        results.append(model.generate(**options, **own))
    expected, result = results
    assert result.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(result.logits, expected.logits, rtol=1e-4, atol=5e-4)
    assert result.cache is cache and (cache.dense_fallbacks == 0) == fused
    return result.sequences, cache
