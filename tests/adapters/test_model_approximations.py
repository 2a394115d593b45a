"""int4, exact tokens and sparse attention through the adapters."""

import kvx
import mlx.core as mx
import mlx_lm.models.gemma3_text
import mlx_lm.utils
import numpy as np
import pytest
import torch
import transformers
from support import tiny_mlx
from support.tiny_models import CONFIGS, assert_same_generation, prompt, tiny

TOKENS = prompt(length=150)["input_ids"]
SPARSE = {"sparse": kvx.Sparse(pick_tokens=16, init_tokens=4, local_tokens=16), "block_size": 4}

SKETCH = {
    "sparse": kvx.Sparse("sketch", threshold=4, pick_tokens=4, local_tokens=16),
    "block_size": 16,
}


@torch.no_grad()
def logits(model, chunks, **options):
    cache = kvx.transformers.Cache(model.config, **options)
    parts = [model(part, cache=cache).logits[0] for part in TOKENS.split(chunks, 1)]
    assert cache.dense_fallbacks == 0
    return torch.cat(parts)


@pytest.mark.parametrize("window", [None, 64, 512])
def test_int4_gives_the_same_logits_however_the_prompt_is_chunked(window):
    torch.manual_seed(0)
    config = transformers.MistralConfig(**CONFIGS["mistral"] | {"sliding_window": window})
    model = transformers.MistralForCausalLM(config).eval()
    exact, whole = logits(model, 150), logits(model, 150, format="int4")
    for chunks in 1, 40:
        # A value that lies between two codes may round either way, so a few rows differ.
        error = (logits(model, chunks, format="int4") - whole).abs().mean()
        assert error < 0.05 * (whole - exact).abs().mean()
    torch.testing.assert_close(whole[:36], exact[:36], atol=0.02, rtol=0)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_budget_that_covers_everything_changes_no_token(name):
    model = tiny(name)
    cache = kvx.transformers.Cache(model.config, sparse=True)
    assert_same_generation(model, cache, **prompt())


@pytest.mark.parametrize(
    "options", [SPARSE, SKETCH, {"format": "int4"}], ids=["sparse", "sketch", "int4"]
)
def test_mlx_and_transformers_approximate_alike(options, tmp_path):
    model = tiny("llama")
    model.save_pretrained(tmp_path)
    twin, _ = mlx_lm.utils.load_model(tmp_path, model_config={"rope_theta": 10000.0})
    chunks = [140] + [1] * 10
    cache = kvx.mlx_lm.make_prompt_cache(twin, **options)
    found = [twin(mx.array(part.tolist()), cache=cache)[0] for part in TOKENS.split(chunks, 1)]
    found, expected = np.array(mx.concatenate(found))[140:], logits(model, chunks, **options)[140:]
    error = abs(found - expected.numpy()).mean()
    assert error < 0.05 * (expected - logits(model, 150)[140:]).abs().mean()


def test_mlx_windows_keep_each_querys_own_exact_tokens():
    module, settings = mlx_lm.models.gemma3_text, tiny_mlx.CONFIGS["gemma3_text"]
    model = module.Model(
        module.ModelArgs.from_dict({"model_type": "", **settings, "sliding_window": 64})
    )
    model.update(tiny_mlx.tiny("gemma3_text").parameters())

    def run(chunk, **options):
        cache = kvx.mlx_lm.make_prompt_cache(model, **options)
        parts = [model(mx.array(x.tolist()), cache=cache)[0] for x in TOKENS.split(chunk, 1)]
        return np.array(mx.concatenate(parts))

    options = {"format": ["int4", "float32"]}
    whole = run(150, **options)
    assert abs(run(1, **options) - whole).mean() < 0.05 * abs(whole - run(150)).mean()


def test_a_padded_batch_is_refused_where_padding_would_count():
    model, batch = tiny("llama"), prompt(padded=True, length=150)
    for options, advice in (SPARSE, "out sparse"), ({"format": "int4"}, r"exact_tokens=\(0, 32"):
        with pytest.raises(ValueError, match=f"take padding for the first tokens.*{advice}"):
            model(**batch, cache=kvx.transformers.Cache(model.config, **options))

    def answer(inputs):
        cache = kvx.transformers.Cache(model.config, format="int4", exact_tokens=(0, 32))
        return model.generate(**inputs, cache=cache, max_new_tokens=9)[:, -9:].tolist()

    assert answer(batch)[1] == answer({name: x[1:2, 3:] for name, x in batch.items()})[0]


@torch.no_grad()
def test_the_sketch_takes_a_padded_batch():
    model = tiny("llama")
    padded = torch.cat([torch.zeros(1, 32, dtype=torch.long), TOKENS[:, :118]], 1)
    tokens, mask = torch.cat([TOKENS, padded]), torch.ones(2, 150, dtype=torch.long)
    mask[1, :32] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    cache = kvx.transformers.Cache(model.config, **SKETCH)
    for part in slice(0, 149), slice(149, 150):
        inputs = {"attention_mask": mask[:, : part.stop], "position_ids": positions[:, part]}
        found = model(tokens[:, part], **inputs, cache=cache).logits[:, -1]

    dense = logits(model, 150)
    for row, length in enumerate([150, 118]):
        alone = logits(model, [length - 1] + [1] * (151 - length), **SKETCH)[length - 1]
        assert (found[row] - alone).abs().max() < 0.05 * (alone - dense[length - 1]).abs().max()


def test_a_model_that_cannot_be_fused_refuses_sparse():
    with pytest.raises(ValueError, match="cannot attend sparsely"):
        logits(tiny("deepseek_v3"), 150, **SPARSE)
    model = tiny_mlx.tiny("gemma2")
    with pytest.raises(ValueError, match="cannot attend sparsely"):
        model(mx.array([[1, 2]]), cache=kvx.mlx_lm.make_prompt_cache(model, **SPARSE))
