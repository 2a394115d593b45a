"""The adapter on sliding, latent, hybrid and encoder-decoder models, and with speculation."""

import copy

import pytest
import torch
import transformers
from kvx.transformers import Cache
from support.hub import model_folder
from support.tiny_models import CONFIGS, assert_same_generation, prompt, tiny

pytestmark = pytest.mark.filterwarnings("ignore:kvx copies")
# docs/transformers.md has this as a table.
FUSED_ONLY_WITH_KVX_ATTENTION = {"gemma2", "gpt_oss"}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("own_attention", [False, True])
@pytest.mark.parametrize("way", ["greedy", "padded", "beams"])
def test_architectures(name, own_attention, way):
    needs_own = name in FUSED_ONLY_WITH_KVX_ATTENTION
    reference = tiny(name, attn_implementation="eager") if needs_own else tiny(name)
    assert_same_generation(
        tiny(name, attn_implementation="kvx") if own_attention else reference,
        Cache(reference.config, block_size=4, max_rollback=2),
        reference=reference,
        fused=own_attention or not needs_own,
        num_beams=3 if way == "beams" else 1,
        **prompt(padded=way == "padded"),
    )


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("padded", [False, True])
def test_kvx_attention_also_works_without_a_kvx_cache(name, padded):
    inputs = prompt(padded)
    own, eager = (tiny(name, attn_implementation=x)(**inputs).logits for x in ("kvx", "eager"))
    shown = inputs["attention_mask"].bool()
    torch.testing.assert_close(own[shown], eager[shown], rtol=1e-4, atol=5e-4)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text", "lfm2"])
@pytest.mark.parametrize("draft", ["lookup", "assistant"])
def test_speculation_gives_the_greedy_tokens(name, draft):
    model, tokens = tiny(name), prompt(length=6)["input_ids"].repeat(1, 5)
    assistant = copy.deepcopy(model)
    with torch.no_grad():
        assistant.lm_head.weight += 0.05 * torch.randn(128, 64, generator=torch.manual_seed(3))
    assistant.generation_config.assistant_confidence_threshold = 0
    options = (
        {"prompt_lookup_num_tokens": 5} if draft == "lookup" else {"assistant_model": assistant}
    )
    cache = Cache(model.config, block_size=1, max_rollback=0)
    result = model.generate(tokens, cache=cache, max_new_tokens=40, **options)
    assert result.tolist() == model.generate(tokens, max_new_tokens=40).tolist()
    assert cache.dense_fallbacks == 0 and cache.get_seq_length() == 69


@torch.no_grad()
def test_recording_keeps_a_sliding_layers_past_until_the_crop():
    model, tokens = tiny("mistral"), prompt(length=60)["input_ids"]
    cache = Cache(model.config, block_size=1, max_rollback=0)
    model(tokens[:, :20], cache=cache)
    cache.activate_past_recording()
    logits = [model(token, cache=cache).logits for token in tokens[:, 20:].split(1, 1)]
    cache.crop(-39)
    torch.testing.assert_close(model(tokens[:, 21:22], cache=cache).logits, logits[1])
    assert cache.stats().used_blocks == 8 + 1


def test_a_hybrid_cannot_crop_half_a_step():
    cache = Cache(tiny("falcon_h1").config)
    cache.update(*torch.randn(2, 1, 2, 3, 32), 0)
    with pytest.raises(ValueError, match=r"Call cache\.reset\(\)"):
        cache.crop(0)
    cache.reset()
    assert_same_generation(tiny("falcon_h1"), cache, **prompt())


def test_sliding_layers_free_their_memory():
    model, sizes = tiny("mistral"), []
    for new_tokens in 96, 288:
        cache = Cache(model.config)
        model.generate(**prompt(), cache=cache, max_new_tokens=new_tokens)
        sizes.append(cache.stats().used_bytes)
    assert sizes[0] == sizes[1]


def test_a_window_can_be_added_to_any_model():
    llama, mistral = tiny("llama"), copy.deepcopy(tiny("mistral"))
    mistral.load_state_dict(llama.state_dict())
    for padded in False, True:
        cache = Cache(llama.config, window=8, block_size=2, max_rollback=0)
        assert_same_generation(llama, cache, reference=mistral, **prompt(padded))
    llama.generate(**prompt(), cache=Cache(llama.config, window=8, sink_tokens=2), max_new_tokens=3)
    with pytest.raises(ValueError, match=r"padding for the first tokens.*out sink_tokens"):
        llama(**prompt(True), cache=Cache(llama.config, window=8, sink_tokens=2))
    with pytest.raises(ValueError, match="cannot apply the window"):
        tiny("llama", attn_implementation="eager")(**prompt(), cache=Cache(llama.config, window=8))
    with pytest.raises(ValueError, match="sliding windows of its own"):
        Cache(mistral.config, window=4)


def test_beams_store_their_prompt_once():
    model, inputs = tiny("llama"), prompt(length=160)
    blocks = 160 // 16 + 8 * 2
    cache = Cache(model.config, memory_limit=blocks * 16 * 2 * 2 * 2 * 32 * 4)
    assert_same_generation(model, cache, **inputs, num_beams=8)


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
@torch.no_grad()
def test_rows_that_only_start_equal_are_parted(name):
    model, tokens = tiny(name), prompt()["input_ids"].repeat(3, 1)
    mask = torch.ones_like(tokens)
    mask[1, 3] = 0  # the first layer gets equal keys, and the second does not
    cache = Cache(model.config, block_size=4)
    logits = [model(tokens[:, :-1], attention_mask=mask[:, :-1], cache=cache).logits]
    logits.append(model(tokens[:, -1:], attention_mask=mask, cache=cache).logits)
    expected = model(tokens, attention_mask=mask).logits
    torch.testing.assert_close(torch.cat(logits, 1), expected, rtol=1e-4, atol=5e-4)


@pytest.mark.parametrize("attention", ["sdpa", "kvx"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=str)
def test_t5(attention, options):
    folder = model_folder("google-t5/t5-small")
    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    texts = [
        "translate English to German: The house is wonderful.",
        "translate English to French: Hi",
    ]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        texts, return_tensors="pt", padding=True
    )
    model = load(folder, attn_implementation=attention)
    _, cache = assert_same_generation(model, reference=load(folder), **inputs, **options)
    assert isinstance(cache, Cache) and copy.deepcopy(cache).stats().used_bytes > 0
