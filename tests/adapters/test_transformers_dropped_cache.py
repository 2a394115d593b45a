"""Models that would throw a cache away, replace a part of it, or misread a filled one."""

import warnings

import pytest
import torch
import transformers
from kvx.transformers import Cache
from support.every_model import build, tiny_config
from support.stock_comparison import assert_same_logits, generate, loaded_cache, outcome
from support.tiny_models import assert_same_generation, prompt

pytestmark = pytest.mark.filterwarnings("ignore:kvx copies")
SHORT_ROPE_LENGTH = 24


def rescaling_model(name):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
        "short_mscale": 1.0,
        "long_mscale": 1.0,
        "original_max_position_embeddings": SHORT_ROPE_LENGTH,
    }
    return build(name, original_max_position_embeddings=SHORT_ROPE_LENGTH, rope_parameters=rope)


@pytest.mark.parametrize("name", ["phi3", "phimoe"])
@pytest.mark.parametrize("held", [0, 16])
def test_a_prompt_past_the_short_rope_stays_in_kvx(name, held):
    model, inputs = rescaling_model(name), prompt(length=30)
    cache = Cache(model.config)
    assert cache
    if held:
        model(inputs["input_ids"][:, :held], cache=cache)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "kvx")
        assert_same_generation(model, cache, **inputs, max_new_tokens=4)
    assert cache.get_seq_length() == 33


def test_a_text_that_outgrows_the_short_rope_warns_and_can_go_on():
    model, inputs = rescaling_model("phi3"), prompt()
    cache = Cache(model.config)
    with pytest.warns(RuntimeWarning, match="kvx holds only the first 24 tokens") as caught:
        tokens = model.generate(**inputs, cache=cache, max_new_tokens=8)
    assert len(caught) == 1
    assert tokens.tolist() == model.generate(**inputs, max_new_tokens=8).tolist()
    assert_same_generation(model, cache, input_ids=tokens, max_new_tokens=4)


def test_t5gemma_keeps_the_cross_attention_cache_and_its_options():
    torch.manual_seed(0)
    part = tiny_config("gemma2", cross_attention_hidden_size=64).to_dict()
    del part["model_type"]
    config = transformers.T5GemmaConfig(encoder=part, decoder=part, vocab_size=128)
    auto_class = transformers.AutoModelForSeq2SeqLM
    model = auto_class.from_config(config, attn_implementation="kvx").eval()
    cache = Cache(model.config)
    cross_attention = cache.cross_attention_cache
    options = {"max_new_tokens": 4, "decoder_start_token_id": 1}
    assert_same_generation(model, cache, **prompt(padded=True), **options)
    assert cache.cross_attention_cache is cross_attention
    assert cross_attention.get_seq_length() == 21


@pytest.mark.parametrize("name", ["moshi", "prophetnet"])
def test_a_model_that_cannot_go_on_from_a_snapshot_starts_again(name):
    model = build(name)
    assert outcome(model, loaded_cache, prompt(), generate(model, prompt())) == "equal"


@pytest.mark.parametrize("name", ["cpmant", "xlm", "jamba", "zamba", "recurrent_gemma"])
def test_a_model_that_would_misread_an_earlier_turn_starts_again(name):
    model, inputs = build(name), prompt(length=60)
    cache = Cache(model.config)
    model.generate(inputs["input_ids"][:, :16], cache=cache, max_new_tokens=1)
    assert_same_logits(generate(model, inputs, cache=cache), generate(model, inputs))
