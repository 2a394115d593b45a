"""Models whose layers differ in shape, share keys, repeat, or do not use the cache as most do."""

import copy

import kvx
import pytest
import torch
import transformers
from kvx.transformers import Cache
from support.every_model import build, tiny_config
from support.stock_comparison import (
    assert_same_logits,
    empty_cache,
    generate,
    loaded_cache,
    matched_cache,
    outcome,
    repeating_prompt,
)
from support.tiny_models import assert_same_generation, prompt

pytestmark = pytest.mark.filterwarnings("ignore:kvx copies")


@pytest.mark.parametrize(
    "name",
    [
        "mimo_v2_flash",  # more KV heads in sliding layers
        "gemma4_text",  # wider heads in full layers, and layers that read the keys of others
        "bart",  # a decoder whose config also has an encoder's sizes
        "falcon",  # one KV head, which the oldest transformers gives only as a flag
        "dory",  # layers that run twice
    ],
)
@pytest.mark.parametrize("make_cache", [empty_cache, matched_cache, loaded_cache])
def test_layers_that_the_usual_settings_do_not_describe(name, make_cache):
    model = build(name)
    assert outcome(model, make_cache, prompt(), generate(model, prompt())) == "equal"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("dory", {}),
        ("dory", {"recurrent_kv_cache_mode": "last_loop"}),
        ("inkling2_loop_text", {}),
    ],
    ids=str,
)
def test_beams_reorder_every_pass_of_a_looping_model(name, changes):
    model = build(name, **changes)
    expected = generate(model, prompt(), num_beams=3)
    assert outcome(model, empty_cache, prompt(), expected, num_beams=3) == "equal"


def test_a_model_that_copies_single_layers_is_refused():
    model = build("llama")
    cache = Cache(model.config)
    model.model.norm.register_forward_pre_hook(lambda *_: copy.deepcopy(cache.layers[0]))
    with pytest.raises(ValueError, match="LlamaModel copies single layers"):
        model(**prompt(), cache=cache)


def test_a_decoder_with_fewer_layers_than_its_encoder():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_heads": 2, "vocab_size": 128}
    config = transformers.T5Config(
        num_layers=3, num_decoder_layers=2, decoder_start_token_id=0, **sizes
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    assert_same_generation(model, **prompt(padded=True), max_new_tokens=4)


def with_a_wider_layer(name):
    """A model whose third layer has other heads than its config says."""
    model = build(name)
    donor = build(name, num_key_value_heads=4)
    model.model.layers[2] = donor.model.layers[2]
    return model


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize(("padded", "beams"), [(False, 3), (True, 1)])
def test_the_cache_follows_a_layer_that_differs_from_the_config(name, padded, beams):
    model = with_a_wider_layer(name)
    cache = Cache(model.config, block_size=4, max_rollback=0)
    assert_same_generation(model, cache, **prompt(padded), num_beams=beams, max_new_tokens=4)


def test_match_names_a_layer_that_differs_from_the_config():
    model = with_a_wider_layer("llama")
    cache = kvx.transformers.match(model, prompt()["input_ids"])
    with pytest.raises(ValueError, match=r"layer 2 has 4 KV heads.*per_layer_config"):
        generate(model, prompt(), cache=cache)


def test_a_filled_layer_keeps_its_shape():
    model = build("llama")
    cache = Cache(model.config)
    model(**prompt(), cache=cache)
    with pytest.raises(ValueError, match="layer 0 takes"):
        cache.update(*torch.randn(2, 1, 4, 1, 16), 0)


def gemma_4_assistant():
    text_config = tiny_config(
        "gemma4_text",
        hidden_size_per_layer_input=0,
        vocab_size_per_layer_input=0,
        num_kv_shared_layers=4,
    )
    config = transformers.Gemma4AssistantConfig(text_config=text_config, backbone_hidden_size=64)
    assistant = transformers.AutoModelForCausalLM.from_config(config).eval()
    assistant.generation_config.num_assistant_tokens = 3
    return assistant


@pytest.mark.parametrize("name", ["gemma3n_text", "gemma4_text"])
@pytest.mark.parametrize("draft", ["lookup", "assistant"])
def test_shared_keys_with_drafts(name, draft):
    model, inputs = build(name), repeating_prompt()
    options = {"prompt_lookup_num_tokens": 3}
    if draft == "assistant":
        options = {"assistant_model": build("llama")}
    cache = Cache(model.config, block_size=1, max_rollback=0)
    logits = generate(model, inputs, cache=cache, **options)
    assert_same_logits(logits, generate(model, inputs))
    assert cache.dense_fallbacks == 0


def test_an_assistant_may_read_the_models_keys_after_a_crop():
    model = build("gemma4_text")
    cache = Cache(model.config, block_size=1, max_rollback=0)
    options = {"assistant_model": gemma_4_assistant(), "max_new_tokens": 8}
    assert_same_generation(model, cache, fused=False, **prompt(), **options)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mamba", "only linear_attention layers"),
        ("rwkv", "only recurrent layers"),
        ("blt", "no single stack of layers"),
    ],
)
def test_a_model_that_would_not_use_the_cache_is_refused(name, cause):
    model = build(name)
    with pytest.raises(ValueError, match=cause):
        Cache(model.config)
    with pytest.raises(ValueError, match=cause):
        kvx.transformers.match(model, [1, 2, 3])


@pytest.mark.parametrize(
    ("name", "cause"), [("xlnet", "a state of its own kind"), ("openai-gpt", "takes no cache")]
)
def test_a_model_with_attention_but_no_such_cache_gets_a_warning(name, cause):
    model = build(name)
    with pytest.warns(RuntimeWarning, match=f"kvx will not be used.*{cause}"):
        Cache(model.config)
    with pytest.raises(ValueError, match=cause):
        kvx.transformers.match(model, [1, 2, 3])


def test_a_config_without_attention_is_refused():
    config = transformers.PreTrainedConfig(num_hidden_layers=2, hidden_size=64)
    with pytest.raises(ValueError, match="only recurrent layers"):
        Cache(config)


@torch.no_grad()
def test_a_model_can_tell_a_later_turn_from_the_prefill():
    model = build("hrm_text", num_hidden_layers=1, H_cycles=1, L_cycles=1, L_bp_cycles=[1])
    tokens = prompt()["input_ids"]
    types = torch.ones_like(tokens)
    logits = []
    for cache in transformers.DynamicCache(config=model.config), Cache(model.config):
        assert not cache.is_initialized
        model(tokens[:, :10], token_type_ids=types[:, :10], cache=cache)
        assert cache.is_initialized
        logits.append(model(tokens[:, 10:], token_type_ids=types, cache=cache).logits)
    assert_same_logits(*logits)
    cache.reset()
    cache.early_initialization(1, 4, 16, torch.float32, "cpu")
    assert not cache.is_initialized
