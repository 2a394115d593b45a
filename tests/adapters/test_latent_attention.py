"""DeepSeek-V3 and its kin attend straight to their stored latents."""

import kvx
import peft
import pytest
import torch
from support import every_model, tiny_models
from support.tiny_models import assert_same_generation, prompt


def count_expanded_tokens(model, monkeypatch):
    counts = []
    linear = torch.nn.functional.linear
    weights = [x.weight for name, x in model.named_modules() if name.endswith("kv_b_proj")]

    def watched(x, weight, bias=None):
        if any(weight is own for own in weights):
            counts.append(x.shape[-2])
        return linear(x, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", watched)
    return counts


@pytest.mark.parametrize(
    "name", ["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "minicpm3", "longcat_flash", "youtu"]
)
def test_no_stored_latent_is_expanded(name, monkeypatch):
    model = every_model.build(name)
    tokens, cache = assert_same_generation(model, **prompt(padded=True), max_new_tokens=4)
    counts = count_expanded_tokens(model, monkeypatch)
    model(tokens[:, -9:], cache=cache)
    model(tokens[:, -1:], cache=cache)
    assert counts == [] and cache.dense_fallbacks == 0


def test_a_long_later_chunk_is_taken_in_parts(monkeypatch):
    monkeypatch.setattr("kvx.transformers._latent._MOST_SCORES", 700)
    model = tiny_models.tiny("deepseek_v3")
    assert_same_generation(model, **prompt(length=60), prefill_chunk_size=25, max_new_tokens=3)


@pytest.mark.filterwarnings("ignore:kvx copies")
def test_an_adapter_on_the_expansion_is_not_left_out():
    config = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_models.built("deepseek_v3"), config).eval()
    assert_same_generation(model, **prompt(), fused=False, max_new_tokens=4)


def test_another_expansion_is_not_taken_for_the_usual_one():
    model = tiny_models.built("deepseek_v3")
    usual = type(model.model.layers[0].self_attn)

    class Doubling(usual):
        def expand_kv(self, *latents):
            return tuple(2 * x for x in usual.expand_kv(self, *map(torch.clone, latents)))

    kvx.transformers._latent._wrap(Doubling)
    for layer in model.model.layers:
        layer.self_attn.__class__ = Doubling
    with pytest.warns(RuntimeWarning, match="kvx copies"):
        assert_same_generation(model, **prompt(), fused=False, max_new_tokens=4)
