"""Every model of mlx-lm, built tiny: kvx gives the logits of the stock cache, or says why not."""

import collections
import copy
import functools
import re

import kvx.mlx_lm
import mlx.core as mx
import pytest
from kvx.mlx_lm import make_prompt_cache
from mlx_lm.models import cache as stock
from support import every_mlx_model as every
from support.every_mlx_model import PREFIX, assert_same, uncompiled  # noqa: F401
from support.paths import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("uncompiled"),
    pytest.mark.filterwarnings("ignore:kvx copies"),
    pytest.mark.filterwarnings("ignore:make_prompt_cache returns mlx-lm's own cache"),
]

NAMES = every.model_names()
MODES = "plain", "padded", "matched", "loaded"
EQUAL, STEPS_ASIDE, REFUSED, STOCK_FAILS = OUTCOMES = "equal", "aside", "refused", "stock fails"

# What mlx-lm cannot do with its own cache on a CPU, and the error that it gives.
CANNOT_RUN = {
    "bitnet": "No Metal back-end",  # Its linear layers are a Metal kernel.
    "muse_spark": "No Metal back-end",  # So is its RoPE.
    "olmo": "addition on an mlx.core.array and str",  # It adds the mask "causal" to its scores.
}
CANNOT_BATCH = {
    "deepseek_v41": "does not yet support batching",
    "gpt_bigcode": "Only length-1 arrays",  # It takes a batch's offsets for one number.
    "llama4": "does not yet support batching",
    "phi3small": "cannot be broadcast",  # Its mask lacks an axis for the groups of heads.
}

# The models in which kvx holds no layer.
LEFT_TO_MLX_LM = {
    *("mamba", "mamba2", "rwkv7"),  # They have no attention.
    *("deepseek_v32", "glm_moe_dsa", "minimax_m3_vl"),  # They assign to their caches' arrays.
    "deepseek_v41",  # It has a cache class of its own.
}
# The models whose padded batches are wrong with the stock cache.
TAKE_IN_PADDING = {
    "baichuan_m1",
    "bailing_moe_linear",
    "jamba",
    "longcat_flash_ngram",
    "olmo_hybrid",
    "recurrent_gemma",
}
PADDING_REFUSAL = "padding of a batch changes this model's answers"
# Its masks are a token wider than its cache, so even the stock logits change with the steps' sizes.
NO_REFERENCE_FOR_DRAFTS = {"plamo3"}

# The tests of one model follow each other.
build = functools.lru_cache(maxsize=1)(every.build)


def has_only(model, *further_kinds):
    kinds = {type(part) for part in every.parts(stock.make_prompt_cache(model))}
    return kinds <= {stock.KVCache, stock.RotatingKVCache, *further_kinds}


def expected_outcome(name, mode):
    if name in CANNOT_RUN or (mode == "padded" and name in CANNOT_BATCH):
        return STOCK_FAILS
    if mode in ("matched", "loaded"):
        is_held = name not in LEFT_TO_MLX_LM and has_only(build(name), stock.ArraysCache)
        return EQUAL if is_held else REFUSED
    if name in LEFT_TO_MLX_LM:
        return STEPS_ASIDE
    return REFUSED if mode == "padded" and name in TAKE_IN_PADDING else EQUAL


def held_layers(cache):
    return [index for index, part in enumerate(every.parts(cache)) if hasattr(part, "stats")]


def check_plain(name, model, expected):
    if expected_outcome(name, "plain") == STEPS_ASIDE:
        with pytest.warns(RuntimeWarning, match="returns mlx-lm's own cache, because"):
            cache = make_prompt_cache(model)
        assert held_layers(cache) == []
    else:
        cache = make_prompt_cache(model)
        assert held_layers(cache)
    assert_same(every.run_plain(model, cache), expected)
    for index in held_layers(cache):
        assert every.parts(cache)[index].offset == len(every.PROMPT)


def check_that_each_layer_matters(model, expected):
    """Keys that are one token off, in any one layer, are far outside the tolerance."""
    filled = stock.make_prompt_cache(model)
    every.start(model, filled)
    for index in held_layers(make_prompt_cache(model)):
        cache = copy.deepcopy(filled)
        layer = every.parts(cache)[index]
        layer.keys = mx.roll(layer.keys, 1, axis=2)
        assert every.distance(every.go_on(model, cache), expected) > 100 * every.TOLERANCE


def check_padded(name, model):
    outcome = expected_outcome(name, "padded")
    if outcome == STOCK_FAILS:
        with pytest.raises(ValueError, match=CANNOT_BATCH[name]):
            every.run_padded(model, stock.make_prompt_cache)
        with pytest.raises(ValueError, match=f"{CANNOT_BATCH[name]}|{PADDING_REFUSAL}"):
            every.run_padded(model, make_prompt_cache)
        return
    expected = every.run_padded(model, stock.make_prompt_cache)
    if outcome != REFUSED:
        assert_same(every.run_padded(model, make_prompt_cache), expected)
        return
    with pytest.raises(ValueError, match=PADDING_REFUSAL):
        every.run_padded(model, make_prompt_cache)
    # The refusal is due, and its advice works.
    unpadded = every.run_padded(model, stock.make_prompt_cache, prefill_batch_size=1)
    assert every.distance(expected, unpadded) > 100 * every.TOLERANCE
    assert_same(every.run_padded(model, make_prompt_cache, prefill_batch_size=1), unpadded)


def check_reuse(name, model, expected, path):
    if expected_outcome(name, "matched") == REFUSED:
        cause = "which kvx does not hold|that kvx does not offer"
        with pytest.raises(ValueError, match=cause):
            every.matched_cache(model)
        with pytest.raises(ValueError, match=cause):
            every.loaded_cache(model, path)
        with pytest.raises(ValueError, match=cause):
            kvx.mlx_lm.load(model, path)
        return
    for cache in every.matched_cache(model), every.loaded_cache(model, path):
        assert cache[0].offset == PREFIX
        assert_same(every.go_on(model, cache), expected)


def check_max_kv_size(name, model):
    ours = functools.partial(make_prompt_cache, max_kv_size=every.MAX_KV_SIZE)
    theirs = functools.partial(stock.make_prompt_cache, max_kv_size=every.MAX_KV_SIZE)
    assert_same(every.run_plain(model, ours(model)), every.run_plain(model, theirs(model)))
    if name not in CANNOT_BATCH:
        assert_same(every.run_padded(model, ours), every.run_padded(model, theirs))


def check_drafts(model):
    draft = every.build("llama")
    cache = make_prompt_cache(model) + make_prompt_cache(draft)
    assert_same(*every.run_with_drafts(model, draft, cache))


@pytest.mark.parametrize("name", sorted(set(NAMES) - set(CANNOT_RUN)))
def test_a_model_gives_the_stock_logits_or_is_refused(name, tmp_path):
    model = build(name)
    expected = every.run_plain(model, stock.make_prompt_cache(model))
    check_plain(name, model, expected)
    check_that_each_layer_matters(model, expected[PREFIX:])
    check_padded(name, model)
    check_reuse(name, model, expected[PREFIX:], tmp_path / "snapshot")
    # Only a model's own make_cache gives it windows, or other than one cache for each layer.
    if not hasattr(model, "make_cache"):
        check_max_kv_size(name, model)
    elif has_only(model) and name not in LEFT_TO_MLX_LM | NO_REFERENCE_FOR_DRAFTS:
        check_drafts(model)


@pytest.mark.skipif(mx.metal.is_available(), reason="the list is for MLX's CPU build")
@pytest.mark.parametrize("name", CANNOT_RUN)
def test_a_model_is_left_out_only_if_it_fails_with_the_stock_cache(name):
    model = build(name)
    with pytest.raises((RuntimeError, ValueError), match=CANNOT_RUN[name]):
        every.run_plain(model, stock.make_prompt_cache(model))


def test_the_docs_give_the_counts():
    assert {*CANNOT_RUN, *CANNOT_BATCH, *LEFT_TO_MLX_LM, *TAKE_IN_PADDING} <= set(NAMES)
    counts = collections.Counter(
        (mode, expected_outcome(name, mode)) for name in NAMES for mode in MODES
    )
    page = (ROOT / "docs/mlx.md").read_text()
    assert f"all {len(NAMES)} models" in page
    for mode in MODES:
        row = re.search(rf"^\| {mode}\b[^|]*\|(.*)\|$", page, re.MULTILINE)
        assert [int(cell) for cell in row[1].split("|")] == [counts[mode, x] for x in OUTCOMES]
