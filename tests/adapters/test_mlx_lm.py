"""kvx.mlx_lm against mlx-lm's own cache."""

import copy

import kvx
import mlx.core as mx
import numpy as np
import pytest
from kvx.mlx_lm import make_prompt_cache
from mlx_lm.generate import BatchGenerator, speculative_generate_step
from mlx_lm.models import cache as own
from support.tiny_mlx import assert_same_generation, generate, prompt, tiny

FUSED = ["llama", "qwen3", "gemma3_text", "gpt_oss", "lfm2"]
dense = pytest.mark.filterwarnings("ignore:kvx copies")
EVERY = [*FUSED, pytest.param("deepseek_v3", marks=dense)]


@pytest.mark.parametrize("name", [*EVERY, pytest.param("gemma2", marks=dense)])
@pytest.mark.parametrize("chunk", [5, 2048])
def test_greedy_tokens(name, chunk):
    model = tiny(name)
    assert_same_generation(model, make_prompt_cache(model), prompt(), prefill_step_size=chunk)


def test_a_model_that_bypasses_attention_warns():
    with pytest.warns(RuntimeWarning, match="kvx copies the cache into dense arrays"):
        generate(tiny("gemma2"), prompt(), 1, prompt_cache=make_prompt_cache(tiny("gemma2")))


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_second_turn_on_a_copy(name):
    model = tiny(name)
    cache = make_prompt_cache(model)
    history = prompt() + assert_same_generation(model, cache, prompt())
    for seed in 2, 3:
        turn = history + prompt(9, seed)
        assert_same_generation(model, copy.deepcopy(cache), turn, fed=len(history))
    assert own.trim_prompt_cache(cache, 25) == 25 and cache[1].offset == 16
    assert_same_generation(model, cache, prompt(), fed=16)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
@pytest.mark.parametrize("draft_seed", [0, 1])
def test_speculative_decoding(name, draft_seed):
    model, draft = tiny(name), tiny(name, draft_seed)
    cache = make_prompt_cache(model) + make_prompt_cache(draft)
    steps = list(
        speculative_generate_step(
            mx.array(prompt()), model, draft, max_tokens=30, num_draft_tokens=4, prompt_cache=cache
        )
    )
    assert [token for token, *_ in steps] == generate(model, prompt(), 30)[0]
    assert (sum(drafted for *_, drafted in steps) > 20) == (draft_seed == 0)


@pytest.mark.parametrize("name", EVERY)
def test_batches_that_requests_join_and_leave(name):
    model = tiny(name)
    prompts = [prompt(length, length) for length in (30, 3, 17, 12, 25)]
    counts, caches = [9, 14, 4, 11, 7], [make_prompt_cache(model) for _ in prompts]
    mx.eval(model(mx.array([prompts[4][:10]]), cache=caches[4]))  # one comes with a history
    batch = BatchGenerator(
        model, completion_batch_size=3, prefill_batch_size=2, prefill_step_size=7
    )
    uids = batch.insert([*prompts[:4], prompts[4][10:]], counts, caches=caches)
    answers, finished = {uid: [] for uid in uids}, {}
    while responses := batch.next_generated():
        for response in responses:
            answers[response.uid].append(response.token)
            finished[response.uid] = response.prompt_cache
    batch.close()
    for uid, tokens, count in zip(uids, prompts, counts, strict=True):
        assert answers[uid] == generate(model, tokens, count)[0]
    history = prompts[0] + answers[uids[0]]
    assert_same_generation(model, finished[uids[0]], history + prompt(3), fed=len(history))
    assert caches[4][1].offset == 10


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_masks_as_arrays_on_a_padded_batch(name, monkeypatch):
    model, prompts = tiny(name), [prompt(n, n) for n in (14, 3, 9)]
    layer = type(make_prompt_cache(model)[0])
    make_mask = layer.make_mask
    monkeypatch.setattr(
        layer, "make_mask", lambda self, N, return_array, **x: make_mask(self, N, True, **x)
    )
    assert_same_generation(model, make_prompt_cache(model), prompt(), prefill_step_size=6)
    cache = [layer.merge(x) for x in zip(*(make_prompt_cache(model) for _ in prompts), strict=True)]
    for entry in cache:
        entry.prepare(lengths=[14, 3, 9], right_padding=[0, 11, 5])
    padded = mx.array([tokens + [0] * (14 - len(tokens)) for tokens in prompts])
    for start in 0, 5, 10:
        model(padded[:, start : start + 5], cache=cache)
    for entry in cache:
        entry.finalize()
    logits = model(mx.array([[7, 8]] * 3), cache=cache)
    for row, tokens in enumerate(prompts):
        np.testing.assert_allclose(
            logits[row], model(mx.array([[*tokens, 7, 8]]))[0, -2:], atol=5e-4
        )


def test_a_batch_passed_straight_to_the_model():
    model, tokens = tiny("gemma3_text"), mx.array([prompt(20, seed) for seed in range(3)])
    cache = make_prompt_cache(model)
    parts = [model(tokens[:, i : i + 10], cache=cache) for i in (0, 10)]
    np.testing.assert_allclose(mx.concatenate(parts, 1), model(tokens), atol=5e-4)
    with pytest.raises(ValueError, match="holds 3 sequences but the model passed 1"):
        model(tokens[:1], cache=cache)


def test_int8_takes_about_half_the_memory_and_gives_nearly_the_same_scores():
    model, tokens = tiny("qwen3", dtype="float16"), mx.array([prompt(256)])
    caches = own.make_prompt_cache(model), make_prompt_cache(model, format="int8")
    expected, result = (np.array(model(tokens, cache=cache), "f") for cache in caches)
    assert np.linalg.norm(result - expected) < 0.03 * np.linalg.norm(expected)
    theirs, ours = (sum(layer.nbytes for layer in cache) for cache in caches)
    assert ours == caches[1][0].stats().used_bytes == theirs * (32 + 4) / 64


def test_a_sliding_layer_frees_its_memory():
    model = tiny("gemma3_text")
    cache = make_prompt_cache(model, max_rollback=8)
    generate(model, prompt(300), 2, prompt_cache=cache, prefill_step_size=20)
    assert cache[0].nbytes * 9 < cache[1].nbytes
    with pytest.raises(ValueError, match="max_rollback"):
        own.trim_prompt_cache(cache, 100)
    assert [layer.offset for layer in cache] == [302, 302]


def test_a_window_of_the_users_equals_a_rotating_cache():
    model = tiny("qwen3")
    cache = make_prompt_cache(model, window=8, sink_tokens=4)
    result = generate(model, prompt(5), prompt_cache=cache)[0]
    assert result == generate(model, prompt(5), max_kv_size=12)[0] != generate(model, prompt(5))[0]


def test_a_full_cache_and_an_interrupted_step_leave_it_usable(monkeypatch):
    model = tiny("llama")
    cache = make_prompt_cache(model, memory_limit="64KiB")
    model(mx.array([prompt()[:10]]), cache=cache)
    with pytest.raises(kvx.CacheFullError):
        model(mx.array([prompt(100)[10:]]), cache=cache)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(cache[1], "update_and_fetch", lambda *_: 1 / 0)
        model(mx.array([[5, 6]]), cache=cache)
    with pytest.raises(ValueError, match=r"interrupted.*trim_prompt_cache\(cache, 0\)"):
        model(mx.array([[5]]), cache=cache)
    own.trim_prompt_cache(cache, 0)
    assert_same_generation(model, cache, prompt(), fed=10)


def test_stale_keys_are_refused():
    layer, x = make_prompt_cache(tiny("llama"))[1], mx.ones((1, 2, 3, 32))
    keys, values = layer.update_and_fetch(x, x)
    layer.update_and_fetch(x, x)
    with pytest.raises(RuntimeError, match="before the kvx cache last changed"):
        mx.fast.scaled_dot_product_attention(x, keys, values, scale=1.0)


def test_what_kvx_cannot_do_is_refused_by_name(tmp_path):
    model = tiny("llama")
    cache = make_prompt_cache(model)
    with pytest.raises(ValueError, match="kv_bits is 8, but kvx quantizes by itself"):
        generate(model, prompt(), prompt_cache=cache, kv_bits=8, quantized_kv_start=0)
    with pytest.raises(ValueError, match="kvx holds these tokens in its own format"):
        own.save_prompt_cache(str(tmp_path / "cache"), cache)
    for other in own.KVCache(), make_prompt_cache(model, format="int8")[0]:
        with pytest.raises(ValueError, match="with the same model and options"):
            cache[0].merge([cache[0], other])
    with pytest.raises(ValueError, match="sliding windows of its own"):
        make_prompt_cache(tiny("gemma3_text"), window=4)
    with pytest.raises(TypeError, match="model is of type tuple"):
        make_prompt_cache((model, None))
    with pytest.raises(TypeError, match="formt"):
        make_prompt_cache(model, formt=None)
