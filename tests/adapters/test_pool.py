"""kvx.transformers.Pool against the model's own generate."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import kvx
import pytest
import torch
import transformers
from kvx.transformers import Pool
from support import tiny_models
from support.pool_models import (
    MEDIA_KINDS,
    TEXT_KINDS,
    build,
    check_generate,
    encoder_of,
    ids,
    left_padded,
    media_inputs,
    picture,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
# One of each way in which reuse differs.
FEW_KINDS = ["llama", "gemma3_text", "qwen3_5_text", "deepseek_v3"]


def cat(*parts):
    return torch.cat(parts, 1)


@pytest.mark.parametrize("kind", TEXT_KINDS)
def test_a_conversation_with_a_regenerated_and_an_edited_turn(kind):
    model = build(kind)
    pool = Pool(model)
    first, reused = check_generate(pool, model, ids(70), max_new_tokens=20)
    assert reused == 0
    assert check_generate(pool, model, ids(70))[1] >= 64
    assert check_generate(pool, model, cat(first, ids(25, 1)))[1] >= 80
    edited = cat(first[:, :75], ids(9, 2), first[:, 80:], ids(25, 1))
    assert check_generate(pool, model, edited)[1] >= 64
    assert check_generate(pool, model, ids(70), salt="another tenant")[1] == 0
    assert pool.stats().sequences == 0


@pytest.mark.parametrize("kind", [*TEXT_KINDS, *MEDIA_KINDS])
def test_ten_questions_on_one_document(kind):
    """One answer of 200 tokens is enough to push the document out of every window."""
    model = build(kind)
    pool, document = Pool(model), ids(2000)
    if kind in MEDIA_KINDS:
        document = cat(ids(500), picture(), ids(1482, 1))
    for question in range(10):
        tokens = cat(document, ids(90, 10 + question))
        media = media_inputs(kind, tokens, [0]) if kind in MEDIA_KINDS else {}
        before = pool.stats().prefix_hit_tokens
        if question == 9:
            check_generate(pool, model, tokens, **media)
        else:
            count = 200 if question == 1 else 1
            pool.generate(tokens, min_new_tokens=count, max_new_tokens=count, **media)
        assert question < 2 or pool.stats().prefix_hit_tokens - before >= 1800


def test_windows_are_kept_only_at_stops():
    model = build("gemma3_text")
    pool = Pool(model)
    pool.generate(ids(2000), max_new_tokens=2)
    one_layer = 2000 * 2 * 2 * 32 * 4
    assert one_layer < pool.stats().used_bytes < 1.1 * one_layer


@pytest.mark.parametrize("kind", FEW_KINDS)
@pytest.mark.parametrize(
    "settings",
    [{}, {"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}],
    ids=["greedy", "beams", "samples"],
)
def test_each_row_of_a_padded_batch_reuses_its_own(kind, settings):
    model = build(kind)
    pool = Pool(model)
    check_generate(pool, model, ids(65))
    rows = [cat(ids(65), ids(20, 1)), ids(1, 2), ids(40, 3), cat(ids(40, 3), ids(4))]
    _, reused = check_generate(pool, model, **left_padded(rows), **settings)
    assert reused >= 64 + 32
    assert check_generate(pool, model, cat(rows[2], ids(3, 4)))[1] >= 32


@pytest.mark.parametrize("kind", FEW_KINDS)
def test_padding_is_not_stored_even_if_every_row_has_some(kind):
    model = build(kind)
    pool = Pool(model)
    batch = left_padded([ids(500), ids(20, 1), ids(9, 2)])
    inputs = {name: x[1:] for name, x in batch.items()}
    check_generate(pool, model, **inputs)
    held = pool.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True)
    assert held.cache.get_seq_length() == 502 and pool.stats().used_blocks < 16


@pytest.mark.parametrize(
    "options", [{"window": 24, "sink_tokens": 4}, {"format": "int4"}, {"format": "kv4"}]
)
def test_padding_spoils_neither_sinks_nor_exact_tokens(options):
    model = build("llama")
    rows = [ids(70), ids(45, 1)]
    settings = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    together = Pool(model, **options).generate(**left_padded(rows), **settings)
    for index, row in enumerate(rows):
        unpadded = Pool(model, **options).generate(**left_padded([row, row]), **settings)
        for own, expected in zip(together.logits, unpadded.logits, strict=True):
            torch.testing.assert_close(own[index], expected[0], rtol=0, atol=2e-2)


@pytest.mark.parametrize("kind", FEW_KINDS)
@pytest.mark.parametrize("drafter", ["lookup", "assistant"])
def test_drafts_go_on_from_a_hit(kind, drafter):
    model = build(kind)
    pool = Pool(model)
    drafts = {"prompt_lookup_num_tokens": 3}
    if drafter == "assistant":
        drafts = {"assistant_model": tiny_models.built("llama", seed=1)}
    prompt = cat(ids(35), ids(35))
    first, _ = check_generate(pool, model, prompt, max_new_tokens=14, **drafts)
    fed = []
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: fed.append(x[0].numel())
    ):
        pool.generate(cat(first, ids(3)), max_new_tokens=2, **drafts)
    assert sum(fed) < 30
    assert check_generate(pool, model, cat(first, ids(9, 1)), **drafts)[1] >= 80


def test_a_streamer_gets_the_whole_prompt_and_the_answer():
    class Streamer(transformers.generation.BaseStreamer):
        def put(self, value):
            seen.extend(value.flatten().tolist())

        def end(self):
            seen.append("end")

    pool = Pool(build("lfm2"))
    for _ in range(2):
        seen = []
        tokens = pool.generate(ids(40), streamer=Streamer(), max_new_tokens=3)
        assert seen == [*tokens[0].tolist(), "end"]


def test_rows_that_end_early_publish_no_padding():
    model = build("llama")
    rows = left_padded([ids(30), ids(30, 1)])
    end = int(model.generate(**rows, max_new_tokens=2)[0, -1])
    pool = Pool(model)
    tokens, _ = check_generate(pool, model, **rows, eos_token_id=end, max_new_tokens=40)
    assert tokens[0, -1] == 0 and pool.match(tokens[0]).get_seq_length() <= 32


@pytest.mark.parametrize("kind", MEDIA_KINDS)
def test_images_and_sounds_are_a_part_of_the_key_and_are_encoded_once(kind):
    model = build(kind)
    pool, encoded = Pool(model), []

    def ask(tokens, seeds):
        inputs = media_inputs(kind, tokens, seeds)
        _, reused = check_generate(pool, model, tokens, **inputs)
        # Qwen2-VL keeps the position offset of its latest request.
        model.generate(ids(5), max_new_tokens=1)
        return reused

    def count_encoded(tokens, seeds):
        encoded.clear()
        with encoder_of(model).register_forward_hook(lambda *_: encoded.append(1)):
            pool.generate(tokens, max_new_tokens=1, **media_inputs(kind, tokens, seeds))
        return len(encoded)

    start = cat(ids(20), picture())
    assert ask(cat(start, ids(30, 1)), [0]) == 0
    assert ask(cat(start, ids(30, 1)), [0]) >= 64
    # The block boundary at 32 is within the image.
    assert ask(cat(start, ids(5, 2)), [0]) == 37
    assert ask(cat(start, ids(30, 1)), [1]) == 16
    two = cat(start, ids(30, 1), picture(), ids(4, 3))
    assert ask(two, [0, 2]) >= 64
    assert count_encoded(cat(two, ids(4, 4)), [0, 2]) == 0
    assert count_encoded(two, [0, 3]) == 1

    batch = left_padded([two, ids(30, 5), cat(ids(3), picture(), ids(2))])
    media = media_inputs(kind, batch["input_ids"], [0, 2, 4])
    # For beams, transformers itself repeats the sounds of a row that has two in the wrong order.
    beams = 1 if kind == "qwen2_audio" else 2
    assert check_generate(pool, model, **batch, **media, num_beams=beams)[1] >= 80


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_a_model_with_eager_attention_is_fused_unasked(kind):
    model = copy.deepcopy(tiny_models.tiny(kind, attn_implementation="eager"))
    expected = model.generate(ids(30), max_new_tokens=8)
    result = Pool(model).generate(ids(30), max_new_tokens=8, return_dict_in_generate=True)
    assert torch.equal(result.sequences, expected) and result.cache.dense_fallbacks == 0


@pytest.mark.parametrize("kind", FEW_KINDS)
def test_random_conversations_under_a_tight_limit(kind):
    model, chance = build(kind), random.Random(kind)
    limit = 120_000 if kind == "deepseek_v3" else 400_000
    pool, texts, reused = Pool(model, memory_limit=limit), [ids(60, 1), ids(60, 2)], 0

    def next_prompt():
        text = chance.choice(texts[-6:])
        kept = min(chance.choice([text.shape[1], chance.randint(1, text.shape[1])]), 90)
        return cat(text[:, :kept], ids(chance.randint(1, 25), chance.randrange(99)))

    for _ in range(30):
        rows = [next_prompt() for _ in range(chance.choice([1, 1, 2]))]
        salt, count = chance.choice([None, None, "a", "b"]), chance.randint(1, 8)
        inputs = left_padded(rows)
        tokens, hit = check_generate(pool, model, **inputs, salt=salt, max_new_tokens=count)
        texts += [x[None, -row.shape[1] - count :] for x, row in zip(tokens, rows, strict=True)]
        reused += hit
        assert pool.stats().used_bytes <= limit
    assert reused > 200 and pool.stats().used_bytes > limit / 2


@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2"])
def test_threads_share_a_pool(kind):
    model = build(kind)
    pool = Pool(model)
    prompts = [cat(ids(60), ids(20, seed % 3)) for seed in range(9)]
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda x: pool.generate(x, max_new_tokens=8), prompts))
    for result, prompt in zip(results, prompts, strict=True):
        assert torch.equal(result, model.generate(prompt, max_new_tokens=8))
    assert pool.stats().prefix_hit_tokens >= 6 * 48


@pytest.mark.parametrize("writes_to_data", [False, True])
def test_the_weights_are_hashed_again_only_after_a_change(monkeypatch, writes_to_data):
    model = tiny_models.built("llama")
    pool, hashed, fingerprint = Pool(model), [], kvx._core.fingerprint
    monkeypatch.setattr(kvx._core, "fingerprint", lambda x: (hashed.append(1), fingerprint(x))[1])
    for _ in range(2):
        check_generate(pool, model, ids(40))
    assert not hashed
    weight = model.model.layers[0].self_attn.k_proj.weight
    with torch.no_grad():
        (weight.data if writes_to_data else weight).mul_(-1)
    check_generate(pool, model, ids(40))
    assert hashed and pool.stats().prefix_hit_tokens == 0


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_the_cache_in_a_result_serves_an_edited_turn(kind, is_padded):
    model = build(kind)
    inputs = left_padded([ids(40), ids(30 if is_padded else 40, 1)])
    result = Pool(model).generate(**inputs, max_new_tokens=4, return_dict_in_generate=True)
    tokens = result.sequences.clone()
    tokens[:, 35] = 5
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 4), value=1)
    tiny_models.assert_same_generation(model, result.cache, input_ids=tokens, attention_mask=mask)


@pytest.mark.parametrize(
    ("make_inputs", "reason"),
    [
        (lambda model: {"inputs_embeds": model.model.embed_tokens(ids(40))}, "inputs_embeds"),
        (lambda _: {"input_ids": ids(40), "attention_mask": (ids(40) > 9).long()}, "hides more"),
        (lambda _: {"input_ids": ids(40), "is_causal": False}, "is_causal"),
        (lambda _: {"input_ids": ids(40), "position_ids": 2 * torch.arange(40)[None]}, "position"),
    ],
)
def test_a_call_that_cannot_share_warns_and_is_right(make_inputs, reason):
    model = build("llama")
    pool = Pool(model)
    check_generate(pool, model, ids(40))
    with pytest.warns(RuntimeWarning, match=f"reuses nothing here, because .*{reason}"):
        assert check_generate(pool, model, **make_inputs(model))[1] == 0
    assert check_generate(pool, model, ids(40))[1] > 0


def test_drafts_that_pass_a_change_of_rope_are_not_published():
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "factor": 4.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 64, **factors}
    model = tiny_models.built("llama", tiny_models.GROUPED | {"rope_parameters": rope})
    pool, prompt = Pool(model), cat(ids(30), ids(30))
    with pytest.warns(RuntimeWarning, match="RoPE"):
        check_generate(pool, model, prompt, prompt_lookup_num_tokens=10, max_new_tokens=12)
    check_generate(pool, model, prompt[:, :50])


def test_keys_from_autocast_serve_only_autocast():
    model = build("llama")
    pool = Pool(model)
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(2):
            pool.generate(ids(40), max_new_tokens=1)
    assert pool.stats().prefix_hit_tokens > 0 and check_generate(pool, model, ids(40))[1] == 0


def test_a_compiled_model_reuses_too():
    model = build("llama")
    pool = Pool(torch.compile(model, backend="eager"))
    assert [check_generate(pool, model, ids(40))[1] for _ in range(2)] == [0, 32]


@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2"])
def test_no_pass_is_longer_than_the_prefill_chunk(kind):
    model, fed = build(kind), []
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: fed.append(x[0].numel())
    ):
        check_generate(Pool(model), model, ids(100), prefill_chunk_size=16)
    assert max(fed) == 16


def test_match_publish_and_load_work_within_the_pool(tmp_path):
    model = build("qwen3_5_text")
    pool = Pool(model)
    cache = pool.match(ids(40))
    tokens = model.generate(ids(40), cache=cache, max_new_tokens=5)
    kvx.transformers.publish(cache, tokens)
    kvx.transformers.save(model, cache, tmp_path / "x")
    assert check_generate(pool, model, cat(tokens, ids(4)))[1] == 44
    before = pool.stats().used_bytes
    loaded = pool.load(tmp_path / "x")
    assert pool.stats().used_bytes > before
    tiny_models.assert_same_generation(model, loaded, input_ids=cat(tokens, ids(4)))


@pytest.mark.parametrize("format", ["int8", "int4", "kv4"])
def test_a_quantized_hybrid_goes_on_from_a_stop_as_it_did_before(format):
    pool = Pool(build("qwen3_5_text"), format=format)
    settings = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    first, second = (pool.generate(ids(75), **settings).logits[0] for _ in range(2))
    assert pool.stats().prefix_hit_tokens == 74
    torch.testing.assert_close(first, second, rtol=0, atol=1e-3 if format == "int8" else 0.5)


def test_quantized_formats_are_fast_by_default():
    def precisions(**options):
        cache = Pool(build("llama"), **options)._shared.memory().model_cache.cache
        return set(kvx._core.precisions(cache._native))

    assert precisions(format="int8") == {"fast"}
    assert precisions() == precisions(format="int8", precision="exact") == {"exact"}


def test_refusals(tmp_path):
    model = build("llama")
    with pytest.raises(TypeError, match="Pool: model is of type"):
        Pool(model.config)
    with pytest.raises(ValueError, match="format"):
        Pool(model, format="int7")
    with pytest.raises(ValueError, match="a prefix store does not hold this model's recurrent"):
        Pool(build("lfm2"), prefix_store=tmp_path)
    with pytest.raises(ValueError, match="cache is given, but a pool has its own"):
        Pool(model).generate(ids(3), cache=kvx.transformers.Cache(model.config))
    with pytest.raises(TypeError, match="salt"):
        Pool(model).generate(ids(3), salt=3)
