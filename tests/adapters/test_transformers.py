"""The adapter against transformers' own DynamicCache."""

import copy
import functools

import kvx
import pytest
import torch
import transformers
from kvx.transformers import Cache, _first_chunk
from support.hub import GPT2, SMOLLM2, model_folder
from support.model import FORMATS
from support.paths import ROOT
from support.tiny_models import assert_same_generation, prompt, tiny

architectures = pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2"])


@functools.cache
def pretrained(name):
    folder = model_folder(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), tokenizer


@pytest.mark.parametrize("name", [SMOLLM2, GPT2])
@pytest.mark.parametrize(
    "texts",
    [["The history of the bicycle begins"], ["Once", "A short list of the largest rivers:"]],
)
def test_real_models_give_the_same_greedy_tokens(name, texts):
    model, tokenizer = pretrained(name)
    inputs = tokenizer(texts, return_tensors="pt", padding=True)
    assert_same_generation(model, **inputs, max_new_tokens=32)


@pytest.mark.parametrize(
    ("format", "allowed"), [("float16", 1e-4), ("int8", 2e-3), ("q8_0", 2e-3), ("fp8", 0.05)]
)
def test_a_real_model_stays_close_in_smaller_formats(format, allowed):
    model, tokenizer = pretrained(GPT2)
    text = "Rivers carry water from the mountains to the sea, and towns grow up on their banks. "
    tokens = tokenizer(text * 3, return_tensors="pt").input_ids
    with torch.no_grad():
        exact = model(tokens).logits.log_softmax(-1)
        own = model(tokens, cache=Cache(model.config, format=format)).logits.log_softmax(-1)
    assert 0 < (exact.exp() * (exact - own)).sum(-1).abs().mean() < allowed


def test_kv4_is_as_close_with_outlier_channels_planted_in_the_weights():
    plain, tokenizer = pretrained(SMOLLM2)
    planted = copy.deepcopy(plain)
    for layer in planted.model.layers:  # This changes no score.
        for projection, factor in (layer.self_attn.k_proj, 30), (layer.self_attn.q_proj, 1 / 30):
            projection.weight.data.view(-1, 64, projection.in_features)[:, [20, 52]] *= factor
    tokens = tokenizer((ROOT / "LICENSE").read_text()[:4000], return_tensors="pt").input_ids[
        :, :256
    ]
    with torch.no_grad():
        exact = plain(tokens).logits.log_softmax(-1)

        def divergence(model, format):
            own = model(tokens, cache=Cache(model.config, format=format)).logits.log_softmax(-1)
            return (exact.exp() * (exact - own)).sum(-1).mean()

        assert 0 < divergence(plain, "kv4") < 0.002
        assert divergence(planted, "kv4") < 0.003 < divergence(planted, "int4")


@pytest.mark.parametrize(
    ("options", "is_torchs"),
    [
        ({}, True),
        ({"format": "int8"}, False),
        ({"value_format": "float16"}, False),
        ({"rotate": True}, False),
        ({"window": 100}, False),
    ],
)
@pytest.mark.parametrize("padded", [False, True])
def test_torch_takes_a_first_chunk_where_it_has_matrix_instructions(
    options, is_torchs, padded, monkeypatch
):
    model, inputs = tiny("llama", dtype=torch.bfloat16), prompt(padded, length=70)
    chunks = []
    attend = _first_chunk.attend
    monkeypatch.setattr(
        _first_chunk, "attend", lambda q, *rest: chunks.append(q.shape[2]) or attend(q, *rest)
    )
    logits = []
    for has_them in False, True:
        monkeypatch.setattr(
            _first_chunk, "has_matrix_instructions", lambda _, answer=has_them: answer
        )
        cache = Cache(model.config, **options)
        with torch.no_grad():
            first = model(**inputs, cache=cache).logits[:, -1:]
            mask = inputs["attention_mask"].repeat(1, 2)
            second = model(inputs["input_ids"], attention_mask=mask, cache=cache).logits[:, -1:]
        logits.append(torch.cat([first, second]).float())
        assert chunks == [70] * model.config.num_hidden_layers * (has_them and is_torchs)
    assert (logits[0] - logits[1]).norm() / logits[0].norm() < 0.03


@pytest.mark.parametrize(
    ("options", "is_torchs"),
    [
        ({}, True),
        ({"format": "int8"}, False),
        ({"format": "int8", "precision": " Fast"}, True),
        ({"format": "kv4"}, False),
        ({"format": "kv4", "precision": "fast"}, True),
        ({"precision": "fast", "window": 100}, False),
    ],
)
def test_on_cuda_torch_also_takes_the_first_chunk_of_a_fast_cache(options, is_torchs, monkeypatch):
    model, tokens = tiny("llama"), prompt(False, length=70)["input_ids"]
    chunks = []
    attend = _first_chunk.attend
    monkeypatch.setattr(_first_chunk, "is_on_cuda", lambda _: True)
    monkeypatch.setattr(_first_chunk, "attend", lambda *all: chunks.append(1) or attend(*all))
    caches = [Cache(model.config, **options) for _ in range(2)]
    with torch.no_grad():
        with _first_chunk.left_to_kvx():
            model(tokens, cache=caches[0])
        assert not chunks
        model(tokens, cache=caches[1])
    assert len(chunks) == model.config.num_hidden_layers * is_torchs
    # The first layer has the same inputs either way, and kv4's bytes depend on its queries.
    stored = [cache._batch.sequences[0].read(0)[0] for cache in caches]
    assert torch.equal(*map(torch.from_dlpack, stored))


@architectures
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 20},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 4, "num_return_sequences": 2},
        {"prefill_chunk_size": 8},
    ],
    ids=str,
)
def test_ways_to_generate(name, padded, options):
    assert_same_generation(tiny(name), **prompt(padded), **options)


@architectures
@pytest.mark.parametrize("padded", [False, True])
def test_a_second_turn_and_deep_copies(name, padded):
    model, inputs = tiny(name), prompt(padded)
    first, cache = assert_same_generation(model, **inputs)
    used = cache.stats().used_bytes
    copies = [copy.deepcopy(cache) for _ in range(2)]
    assert cache.stats().used_bytes == used
    for turn, own in enumerate([*copies, cache]):
        tokens = torch.cat([first, inputs["input_ids"][:, -5 - turn :]], 1)
        mask = torch.ones_like(tokens)
        mask[:, : inputs["input_ids"].shape[1]] = inputs["attention_mask"]
        assert_same_generation(model, own, input_ids=tokens, attention_mask=mask)


def test_beams_on_a_filled_cache():
    model, inputs = tiny("llama"), prompt()
    cache = Cache(model.config)
    model(inputs["input_ids"][:, :-1], cache=cache)
    with pytest.raises(ValueError, match="batch_repeat_interleave"):
        model.generate(**inputs, cache=cache, num_beams=3, max_new_tokens=2)
    used = cache.stats().used_bytes
    cache.batch_repeat_interleave(3)
    assert cache.stats().used_bytes == used
    assert_same_generation(model, cache, **inputs, num_beams=3)


def test_crop_select_and_reset():
    model, inputs = tiny("llama"), prompt(padded=True)
    _, cache = assert_same_generation(model, **inputs)
    cache.crop(15 - cache.get_seq_length())
    cache.batch_select_indices(torch.tensor([2, 0]))
    assert_same_generation(model, cache, **{name: x[[2, 0]] for name, x in inputs.items()})
    with pytest.raises(ValueError, match="0 or negative"):
        cache.crop(3)
    cache.reset()
    assert cache.get_seq_length() == cache.stats().used_bytes == 0
    assert_same_generation(model, cache, **prompt())


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_default_format_is_the_models_dtype(dtype):
    model = copy.deepcopy(tiny("llama")).to(getattr(torch, dtype))
    tokens, cache = prompt()["input_ids"][:, :16], Cache(model.config)
    logits = model(tokens, cache=cache).logits
    assert cache.stats().used_bytes == 2 * 2 * 16 * 2 * 32 * model.dtype.itemsize
    expected = model(tokens).logits
    assert (logits - expected).norm() / expected.norm() < 0.03


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_generates_as_if_its_stored_values_were_dense(format):
    model, tokens = tiny("llama"), prompt()["input_ids"]
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    with torch.no_grad():
        fused = model(tokens, cache=Cache(model.config, format=format, precision="exact")).logits
        with pytest.warns(RuntimeWarning, match="kvx copies"):
            dense = eager(tokens, cache=Cache(model.config, format=format)).logits
    assert (fused - dense).norm() / dense.norm() < 2e-3


def test_an_unknown_use_is_slow_but_right_and_warns_once():
    with pytest.warns(RuntimeWarning, match="kvx copies") as warned:
        assert_same_generation(
            tiny("llama", attn_implementation="eager"), **prompt(True), fused=False
        )
    assert len(warned) == 1


@pytest.mark.filterwarnings("ignore:kvx copies")
def test_handles_are_read_only_and_go_stale():
    cache = Cache(tiny("llama").config)
    k = torch.randn(2, 2, 5, 32)
    keys, values = cache.update(k, k, 0)
    assert (keys.shape, keys.size(2), keys.dtype, cache.dense_fallbacks) == (k.shape, 5, k.dtype, 0)
    cache.update(k, k, 1)
    for write in (
        keys.zero_,
        lambda: keys.__setitem__(0, 1),
        lambda: torch.neg(k, out=keys),
        lambda: keys[:, :, :4].transpose(0, 1).zero_(),
        lambda: keys.data[0].__setitem__(1, 0),
        lambda: torch.nn.init.normal_(keys),
    ):
        with pytest.raises(RuntimeError, match="the write would be lost"):
            write()
    cache.update(k + 1, k + 1, 0)
    cache.update(k + 1, k + 1, 1)
    attention = torch.nn.functional.scaled_dot_product_attention
    assert torch.equal(attention(k, keys, values), attention(k, k, k))
    keys, values, _ = next(iter(cache))
    dense = torch.cat([k, k + 1], 2)
    assert torch.equal(
        attention(k, keys, values, is_causal=True), attention(k, dense, dense, is_causal=True)
    )
    cache.reorder_cache(torch.tensor([1, 0]))
    with pytest.raises(RuntimeError, match="before the kvx cache was reordered"):
        attention(k, keys, values)


def test_backward_raises_rather_than_give_wrong_gradients():
    model = tiny("llama")
    logits = model(prompt()["input_ids"], cache=Cache(model.config)).logits
    with pytest.raises(RuntimeError, match="kvx computes no gradients"):
        logits.sum().backward()


@pytest.mark.filterwarnings("ignore:kvx copies")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_backward_also_raises_when_only_the_values_are_trained(attention):
    model = copy.deepcopy(tiny("llama", attn_implementation=attention)).requires_grad_(False)
    model.model.layers[-1].self_attn.v_proj.requires_grad_(True)
    logits = model(prompt()["input_ids"], cache=Cache(model.config)).logits
    with pytest.raises(RuntimeError, match="kvx computes no gradients"):
        logits.sum().backward()


def test_an_interrupted_forward_pass_is_noticed_and_undone():
    model, inputs = tiny("llama"), prompt()
    cache = Cache(model.config)
    model(inputs["input_ids"][:, :9], cache=cache)
    cache.update(*torch.randn(2, 1, 2, 3, 32), 0)
    with pytest.raises(ValueError, match=r"interrupted.*crop\(0\)"):
        model(inputs["input_ids"][:, 9:], cache=cache)
    cache.crop(0)
    assert_same_generation(model, cache, **inputs)


def test_options_are_checked_at_once_and_obeyed():
    model = tiny("llama")
    with pytest.raises(ValueError, match="format 'int7' is unknown"):
        Cache(model.config, format="int7")
    with pytest.raises(TypeError, match=r"Pass model\.config"):
        Cache(model)
    with pytest.raises(kvx.CacheFullError):
        model.generate(
            **prompt(), cache=Cache(model.config, memory_limit="32KiB"), max_new_tokens=30
        )
