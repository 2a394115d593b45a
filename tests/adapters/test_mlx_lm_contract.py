"""What mlx-lm expects of any prompt cache: trimming, drafts, max_kv_size, and unusual models."""

import copy
import functools

import kvx.mlx_lm
import mlx.core as mx
import pytest
from kvx.mlx_lm import make_prompt_cache
from mlx_lm.generate import speculative_generate_step
from mlx_lm.models import cache as stock
from support import every_mlx_model as every
from support.every_mlx_model import PREFIX, PROMPT, assert_same, feed, uncompiled  # noqa: F401
from support.tiny_mlx import generate, prompt

pytestmark = pytest.mark.usefixtures("uncompiled")
dense = pytest.mark.filterwarnings("ignore:kvx copies")
build = functools.cache(every.build)

WINDOWS = [
    ("gemma3_text", {}),
    ("qwen3", {"window": 8}),
    ("qwen3", {"window": 8, "sink_tokens": 4}),
    ("qwen3", {"max_kv_size": 8}),
]


# Trimming


@pytest.mark.parametrize(("name", "options"), WINDOWS)
@pytest.mark.parametrize("steps", [[6], [1, 40], [5, 40], [40, 1], [10, 10, 10, 10]])
def test_is_trimmable_says_whether_every_count_works(name, options, steps):
    model = build(name)
    cache = make_prompt_cache(model, max_rollback=4, **options)
    for step in steps:
        feed(model, cache, prompt(step))

    def can_trim(count):
        try:
            return all(layer.trim(count) == count for layer in copy.deepcopy(cache))
        except ValueError:
            return False

    every_count_works = all(map(can_trim, range(sum(steps) + 1)))
    assert every_count_works == (steps == [6])
    assert {layer.is_trimmable() for layer in cache} == {every_count_works}
    assert stock.can_trim_prompt_cache(cache) == every_count_works
    assert stock.trim_prompt_cache(cache, 4) == 4 and cache[0].offset == sum(steps) - 4


@pytest.mark.parametrize(("name", "left_to_feed"), [("gemma3_text", 6), ("qwen3", 1)])
def test_the_servers_prompt_cache_finds_an_entry_that_works(name, left_to_feed):
    model, chat, entries = build(name), prompt(120), stock.LRUPromptCache()
    cache = make_prompt_cache(model)
    for start, stop in (0, 20), (20, 120):
        feed(model, cache, chat[start:stop])
        entries.insert_cache("model", chat[:stop], copy.deepcopy(cache))
    request = [*chat[:25], 1]
    found, rest = entries.fetch_nearest_cache("model", request)
    assert len(rest) == left_to_feed
    assert_same(feed(model, found, rest), feed(model, None, request)[-left_to_feed:])


def test_a_loaded_cache_knows_what_its_windows_have_freed(tmp_path):
    model = build("gemma3_text")
    for length, is_trimmable in (20, True), (100, False):
        feed(model, cache := make_prompt_cache(model), prompt(length))
        kvx.mlx_lm.save(model, cache, tmp_path / "snapshot")
        loaded = kvx.mlx_lm.load(model, tmp_path / "snapshot")
        assert stock.can_trim_prompt_cache(loaded) == is_trimmable


# Drafts


def test_drafts_go_on_from_a_cache_whose_windows_have_freed_tokens():
    model, draft, tokens = build("gemma3_text"), build("gemma3_text", 1), prompt(100)
    cache, draft_cache = make_prompt_cache(model), make_prompt_cache(draft)
    feed(model, cache, tokens[:95])
    feed(draft, draft_cache, tokens[:95])
    assert not stock.can_trim_prompt_cache(cache)
    steps = speculative_generate_step(
        mx.array(tokens[95:]), model, draft, max_tokens=8, prompt_cache=cache + draft_cache
    )
    assert [token for token, *_ in steps] == generate(model, tokens, 8)[0]
    assert cache[0].offset == 107


@pytest.mark.parametrize("name", ["gemma4_text", "gemma3n", "nemotron-nas", "nanbeige"])
@pytest.mark.parametrize("make_draft_cache", [make_prompt_cache, stock.make_prompt_cache])
def test_drafts_for_a_model_with_fewer_or_more_caches_than_layers(name, make_draft_cache):
    model, draft = build(name), build("qwen3")
    cache = make_prompt_cache(model)
    assert len(cache) == len(stock.make_prompt_cache(model)) != len(model.layers)
    joined = [*cache, *make_draft_cache(draft)]
    before = list(joined)
    assert_same(*every.run_with_drafts(model, draft, joined))
    assert joined == before


# max_kv_size


@pytest.mark.parametrize("size", [5, 10, 17, 27, 64])
def test_max_kv_size_shows_each_query_what_mlx_lm_does(size):
    model = build("qwen3")
    expected = every.run_plain(model, stock.make_prompt_cache(model, size))
    cache = make_prompt_cache(model, size)
    every.start(model, cache)
    assert_same(every.go_on(model, copy.deepcopy(cache)), expected[PREFIX:])
    assert_same(every.run_plain(model, make_prompt_cache(model, max_kv_size=size)), expected)
    is_unbounded = every.distance(feed(model, None, PROMPT), expected) < every.TOLERANCE
    assert is_unbounded == (size > len(PROMPT))


def test_max_kv_size_in_a_batch_and_after_it():
    model, results = build("qwen3"), []
    for make_cache in make_prompt_cache, stock.make_prompt_cache:
        bounded = functools.partial(make_cache, max_kv_size=10)
        feed(model, short := bounded(model), PROMPT[:7])
        batch = [x.merge([x, y]) for x, y in zip(short, bounded(model), strict=True)]
        model(mx.array([PROMPT[7:PREFIX]] * 2), cache=batch)
        extracted = [layer.extract(0) for layer in batch]
        results.append((every.run_padded(model, bounded), every.go_on(model, extracted)))
    for result, expected in zip(*results, strict=True):
        assert_same(result, expected)


def test_max_kv_size_bounds_the_memory():
    model = build("qwen3")
    cache, sizes = make_prompt_cache(model, 16, format="int8", max_rollback=0), []
    for _ in range(12):
        feed(model, cache, prompt(16))
        sizes.append(cache[0].nbytes)
    assert sizes[3] == sizes[-1]


def test_max_kv_size_warns_where_mlx_lm_ignores_it():
    model = build("llama")
    with pytest.warns(RuntimeWarning, match="max_kv_size=5 has no effect"):
        cache = make_prompt_cache(model, 5)
    expected = every.run_plain(model, stock.make_prompt_cache(model, 5))
    assert_same(every.run_plain(model, cache), expected)


@pytest.mark.parametrize("name", ["gemma2", "mistral3"])
def test_max_kv_size_is_left_to_mlx_lm_where_kvx_would_differ(name):
    with pytest.warns(RuntimeWarning, match="mlx-lm's own cache, because kvx applies max_kv_size"):
        cache = make_prompt_cache(build(name), 10)
    assert {(type(layer), layer.max_size) for layer in cache} == {(stock.RotatingKVCache, 10)}


def test_what_max_kv_size_cannot_do_is_refused():
    model = build("qwen3")
    feed(model, rotated := make_prompt_cache(model, 10), PROMPT)
    same_window = make_prompt_cache(model, window=10, sink_tokens=4)
    for call, error, message in [
        (lambda: make_prompt_cache(model, 4), ValueError, "max_kv_size is 4"),
        (lambda: make_prompt_cache(model, "int8"), TypeError, "max_kv_size is 'int8'"),
        (lambda: make_prompt_cache(model, 10, window=5), ValueError, "either it or them"),
        (lambda: rotated[0].merge([rotated[0]]), ValueError, "run past its max_kv_size of 10"),
        (lambda: rotated[0].merge([same_window[0], rotated[0]]), ValueError, "same model and"),
    ]:
        with pytest.raises(error, match=message):
            call()


# Unusual models


@pytest.mark.parametrize(
    "name", ["mimo_v2_flash", "openelm", pytest.param("longcat_flash", marks=dense)]
)
def test_heads_that_differ_by_layer_and_nested_caches(name, tmp_path):
    model = build(name)
    expected = every.run_plain(model, stock.make_prompt_cache(model))
    for cache in every.matched_cache(model), every.loaded_cache(model, tmp_path / "snapshot"):
        assert cache[0].offset == PREFIX
        assert_same(every.go_on(model, cache), expected[PREFIX:])


def test_a_model_that_assigns_to_its_weights_in_each_pass_is_still_the_same(tmp_path):
    model, path = every.build("gemma3n"), tmp_path / "snapshot"
    cache = make_prompt_cache(model)
    feed(model, cache, PROMPT[:3], PROMPT[3:4])
    kvx.mlx_lm.save(model, cache, path)
    assert kvx.mlx_lm.load(model, path)[0].offset == 4
    model.layers[0].altup.prediction_coefs.weight *= 2
    with pytest.raises(ValueError, match="a model that did not make them"):
        kvx.mlx_lm.save(model, cache, path)


def test_attention_and_a_recurrent_state_in_one_layer():
    model = build("falcon_h1")
    assert make_prompt_cache(model, format="int8")[0][1].stats().used_bytes == 0
    expected = every.run_padded(model, stock.make_prompt_cache)
    assert_same(every.run_padded(model, make_prompt_cache), expected)


@pytest.mark.parametrize(
    ("name", "cause"), [("mamba", "has only ArraysCache"), ("deepseek_v32", "reads cache.keys")]
)
def test_a_model_that_kvx_cannot_hold_gets_mlx_lms_cache(name, cause, tmp_path):
    model = build(name)
    with pytest.warns(RuntimeWarning, match=f"mlx-lm's own cache, because .*{cause}"):
        cache = make_prompt_cache(model)
    assert_same(every.start(model, cache), every.start(model, stock.make_prompt_cache(model)))
    with pytest.raises(ValueError, match=f"{cause}.*Leave out memory_limit"):
        make_prompt_cache(model, memory_limit="1GiB")
    with pytest.raises(ValueError, match=cause):
        kvx.mlx_lm.match(model, PROMPT)
    with pytest.raises(ValueError, match=cause):
        kvx.mlx_lm.save(model, cache, tmp_path / "snapshot")


def test_a_model_that_stores_twice_in_one_cache_gets_mlx_lms_cache():
    model = every.build("nanbeige")
    with pytest.MonkeyPatch.context() as patch:
        call = type(model).__call__
        patch.setattr(type(model), "__call__", lambda x, ids, cache: call(x, ids, cache[:2] * 2))
        with pytest.warns(RuntimeWarning, match="does not store each token once"):
            make_prompt_cache(model)


def test_padding_is_refused_where_it_would_change_the_answers():
    model = build("jamba")
    with pytest.raises(ValueError, match=r"padding of a batch.*prefill_batch_size=1"):
        every.run_padded(model, make_prompt_cache)
    expected = every.run_padded(model, stock.make_prompt_cache, prefill_batch_size=1)
    assert_same(every.run_padded(model, make_prompt_cache, prefill_batch_size=1), expected)


# Ways into mlx-lm, and round kvx


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_kvx_can_take_the_place_of_mlx_lms_own_functions(name, monkeypatch):
    model = every.build(name)
    expected = every.run_padded(model, stock.make_prompt_cache)
    monkeypatch.setattr(stock, "make_prompt_cache", make_prompt_cache)
    assert stock.make_prompt_cache(model)[0].stats().used_bytes == 0
    model.make_cache = lambda: make_prompt_cache(model)
    assert model.make_cache()[0].stats().used_bytes == 0
    assert_same(every.run_padded(model, lambda _: None), expected)


def test_a_batch_of_empty_caches_that_mlx_lms_own_leads_warns():
    with pytest.warns(RuntimeWarning, match="uses its own cache in place of kvx's"):
        stock.KVCache.merge([stock.KVCache(), make_prompt_cache(build("qwen3"))[0]])


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text"])
def test_tokens_cannot_join_a_batch_of_mlx_lms_own(name):
    model = build(name)
    ours, theirs = make_prompt_cache(model), stock.make_prompt_cache(model)
    for cache in ours, theirs:
        every.start(model, cache)
    with pytest.raises(ValueError, match="needs every prompt's cache from kvx"):
        theirs[0].merge([theirs[0], ours[0]])
    with pytest.raises(ValueError, match="needs every prompt's cache from kvx"):
        theirs[0].merge([theirs[0]]).extend(ours[0].merge([ours[0]]))
    assert not hasattr(ours[0], "keys")
