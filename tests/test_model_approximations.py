"""int4, exact tokens and sparse attention through the adapters."""

import kvx
import mlx.core as mx
import mlx_lm.utils
import numpy as np
import pytest
import tiny_mlx
import torch
from tiny_models import assert_same_generation, prompt, tiny

TOKENS = prompt(length=150)["input_ids"]
SPARSE = {"sparse": kvx.Sparse(pick_tokens=16, init_tokens=4, local_tokens=16), "block_size": 4}


@torch.no_grad()
def logits(model, chunks, **options):
    cache = kvx.transformers.Cache(model.config, **options)
    parts = [model(part, cache=cache).logits[0] for part in TOKENS.split(chunks, 1)]
    assert cache.dense_fallbacks == 0
    return torch.cat(parts)


def test_int4_gives_the_same_logits_however_the_prompt_is_chunked():
    model = tiny("llama")
    exact, whole = logits(model, 150), logits(model, 150, format="int4")
    for chunks in 1, 40:
        # A value that lies between two codes may round either way, so a few rows differ.
        error = (logits(model, chunks, format="int4") - whole).abs().mean()
        assert error < 0.05 * (whole - exact).abs().mean()
    torch.testing.assert_close(whole[:36], exact[:36], atol=0.02, rtol=0)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_budget_that_covers_everything_changes_no_token(name):
    model = tiny(name)
    cache = kvx.transformers.Cache(model.config, sparse=kvx.Sparse(init_tokens=0))
    assert_same_generation(model, cache, **prompt(padded=True))


@pytest.mark.parametrize("options", [SPARSE, {"format": "int4"}], ids=["sparse", "int4"])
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


def test_a_padded_batch_decodes_sparsely_unless_its_first_tokens_matter():
    model, batch = tiny("llama"), prompt(padded=True, length=150)
    for options, advice in (SPARSE, "init_tokens=0"), ({"format": "int4"}, r"exact_tokens=\(0, 32"):
        with pytest.raises(ValueError, match=f"take padding for the first tokens.*{advice}"):
            model(**batch, cache=kvx.transformers.Cache(model.config, **options))
    options = {"sparse": kvx.Sparse(pick_tokens=16, init_tokens=0, local_tokens=16)}
    answers = [
        model.generate(
            **own, cache=kvx.transformers.Cache(model.config, **options), max_new_tokens=9
        )
        for own in (batch, {name: x[:1] for name, x in batch.items()})
    ]
    dense = model.generate(**batch, max_new_tokens=9)
    assert answers[0][0].tolist() == answers[1][0].tolist() != dense[0].tolist()


def test_a_model_that_cannot_be_fused_refuses_sparse():
    with pytest.raises(ValueError, match="cannot attend sparsely"):
        logits(tiny("deepseek_v3"), 150, **SPARSE)
    model = tiny_mlx.tiny("gemma2")
    with pytest.raises(ValueError, match="cannot attend sparsely"):
        model(mx.array([[1, 2]]), cache=kvx.mlx_lm.make_prompt_cache(model, **SPARSE))
