"""Sparse attention by sketches."""

import runpy
import sys

import kvx
import numpy as np
import pytest
from support import model, sketch_model
from support.caches import compute, filled, step
from support.model import FORMATS, normal
from support.paths import ROOT
from support.sketch_model import check_step

# With this threshold, normal keys leave most tokens out even at the tests' lengths.
RULE = kvx.Sparse("sketch", threshold=8, pick_tokens=8)
TOKENS = 715


def sketch_cache(tokens=TOKENS, sparse=RULE, **options):
    return filled(tokens, sparse=sparse, **{"precision": "exact", "dim": 64} | options)


def query(seed, heads=6, dim=64):
    return 1.5 * normal(seed, 1, heads, dim)


def tokens_read(seq, layer=0):
    return np.asarray(seq.tokens_read(layer)).tolist()


def holding(k, v, sparse=RULE, **options):
    seq = kvx.Cache(1, *k.shape[1:], sparse=sparse, **{"precision": "exact"} | options).sequence()
    seq.append(0, k, v)
    return seq


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rotate", [False, True])
def test_picks_and_attention_equal_the_model(isa, format, rotate):
    cache, seq = sketch_cache(format=format, rotate=rotate)
    seen = check_step(cache, seq, 0, query(1), RULE)
    assert tokens_read(seq) == seen.is_read.sum(1).tolist()


@pytest.mark.parametrize("format", ["float16", "int8", "kv4"])
@pytest.mark.parametrize(
    ("dim", "value_dim", "group", "block_size"),
    [(32, 96, 1, 16), (80, 24, 2, 48), (128, 128, 4, 128), (256, 32, 5, 80), (40, 64, 16, 64)],
)
def test_other_shapes(isa, format, dim, value_dim, group, block_size):
    sparse = kvx.Sparse("sketch", threshold=6 + group, pick_tokens=8)
    shape = {"dim": dim, "value_dim": value_dim, "block_size": block_size}
    cache, seq = sketch_cache(sparse=sparse, format=format, **shape)
    check_step(cache, seq, 0, query(2, 2 * group, dim), sparse)


@pytest.mark.parametrize(("keys", "values"), [("kv4", "float16"), ("int8", "kv4"), ("kv4", "q8_0")])
def test_keys_and_values_in_different_formats(isa, keys, values):
    cache, seq = sketch_cache(key_format=keys, value_format=values)
    check_step(cache, seq, 0, query(1), RULE)


def test_kv4_with_loose_rows_among_the_picks(isa):
    cache, seq = sketch_cache(format="kv4")
    for token in range(100, 600, 7):
        seq.write(0, token, *normal(token, 2, 1, 2, 64))
    is_loose = model.stored_kv4(cache, seq, 0, "key")[1]
    seen = check_step(cache, seq, 0, query(1), RULE)
    assert (seen.is_read.T & is_loose)[100:600].sum() > 5


@pytest.mark.parametrize("format", ["float16", "bfloat16", "int8", "kv4"])
def test_the_default_precision_is_near_the_exact_one(isa, format):
    k, v = normal(0, 2, 6000, 2, 128)
    q, sparse = 2 * query(1, 8, 128), kvx.Sparse("sketch", threshold=24)
    fast, exact = (holding(k, v, sparse, format=format, precision=x) for x in (None, "exact"))
    model.assert_near(fast.attend(0, q), exact.attend(0, q))
    assert max(tokens_read(fast)) < 6000


def test_the_tail_brings_the_result_near_the_dense_one():
    # The values have a common part, as a model's do, and the tail has a fifth of the weight.
    k, v = normal(0, 2, 2000, 1, 64)
    v += np.repeat(3 * normal(1, 10, 1, 64), 200, 0)
    q = query(2, heads=1)
    seen = sketch_model.observe(k, 64, kvx.Sparse("sketch", threshold=2), q)
    dense = sketch_model.dense_weights(q, k)[0]
    without_tail = dense * seen.is_read / (dense * seen.is_read).sum()
    errors = [np.linalg.norm((x - dense) @ v[:, 0]) for x in (seen.weights, without_tail)]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("format", ["float16", "int8", "kv4"])
def test_a_long_sequence_in_several_waves_and_parts(format, threads, tmp_path):
    k, v = normal(0, 2, 40_000, 3, 32)
    q, sparse = 4 * query(1, 48, 32), kvx.Sparse("sketch")
    options = {"format": format, "precision": "exact"}
    if format == "kv4":  # In memory, it would be dense with so many picks.
        options |= {"memory_limit": 0, "spill_dir": tmp_path}
    kvx.set_num_threads(2)
    alone = [
        holding(k[:, [head]], v[:, [head]], sparse, **options).attend(0, own)
        for head, own in enumerate(np.split(q, 3, 1))
    ]
    kvx.set_num_threads(threads)
    cache = kvx.Cache(1, 3, 32, sparse=sparse, **options)
    seq = cache.sequence()
    out = seq.attend(0, q, k=k, v=v)
    np.testing.assert_array_equal(out, np.concatenate(alone, 1))
    dense = model.attention_over_stored(cache, seq, 0, q)[0]
    errors = np.linalg.norm(out - dense, axis=2) / np.linalg.norm(dense, axis=2)
    assert np.median(errors) < 0.01
    assert max(tokens_read(seq)) < 10_000


OPTIONS = {
    "softcap": {"softcap": 4.0, "scale": 0.2},
    "sink logits": {"sink_logits": 4 + 2 * normal(1, 6)},
    "alibi": {"alibi": 40.0},
    "additive mask": {"mask": normal(2, 6, 1, TOKENS)},
    "short mask": {"mask": normal(2, 1, 300)},
    "hidden tiles": {"mask": (np.arange(TOKENS) // 64 % 3 != 1)[None]},
    "hidden from one head": {"mask": np.arange(TOKENS) // 128 != np.arange(6)[:, None, None]},
    "not causal": {"causal": False},
}


@pytest.mark.parametrize("format", ["float16", "int8", "kv4"])
@pytest.mark.parametrize("name", OPTIONS)
def test_options_of_the_scores(isa, format, name):
    cache, seq = sketch_cache(format=format)
    check_step(cache, seq, 0, query(1), RULE, **OPTIONS[name])


@pytest.mark.parametrize("format", ["float16", "int8"])
@pytest.mark.parametrize("hiding", [False, -np.inf, np.finfo("f").min, -1e4, -30])
def test_hidden_tokens_do_not_reach_the_result(format, hiding):
    k, v = normal(0, 2, 2000, 2, 64)
    is_hidden = np.isin(np.arange(2000), [70, 200, 201, *range(500, 700)])
    mask = np.where(is_hidden, hiding, True if hiding is False else 0.0)[None]
    out = holding(k, v, format=format).attend(0, query(1), mask=mask)
    k[is_hidden], v[is_hidden] = k[is_hidden][::-1], 1000
    seq = holding(k, v, format=format)
    assert abs(seq.attend(0, query(1), mask=mask) - out).max() < 0.05
    assert max(tokens_read(seq)) < 1000


@pytest.mark.parametrize("padding", [5, 64, 190])
def test_the_first_tokens_are_those_after_the_left_padding(padding):
    cache, seq = sketch_cache(format="int8")
    mask = (np.arange(TOKENS) >= padding)[None]
    seen = check_step(cache, seq, 0, query(1), RULE, padding=padding, mask=mask)
    assert seen.is_read[:, padding : padding + 4].all() and not seen.weights[:, :padding].any()


@pytest.mark.parametrize("shown", [0, 1, 100])
def test_a_sequence_that_is_nearly_all_padding(shown):
    cache, seq = sketch_cache()
    model.check_attend(cache, seq, 0, query(1), mask=(np.arange(TOKENS) >= TOKENS - shown)[None])


def test_kv4_is_dense_sooner_in_memory_than_on_the_disk(tmp_path):
    k, v = normal(0, 2, 8000, 1, 64)
    sparse, q = kvx.Sparse("sketch", threshold=2), query(1, heads=1)
    counts = []
    for options in {}, {"memory_limit": 200_000, "spill_dir": tmp_path}:
        seq = holding(k, v, sparse, format="kv4", **options)
        seq.attend(0, q)
        counts += tokens_read(seq)
    assert counts[0] == 8000 and 8000 / 24 < counts[1] < 8000 / 4


def test_a_ragged_batch_with_a_window_in_one_layer():
    cache, seq = sketch_cache(layers=2, window=[None, 100], format="int8")
    longer = seq.fork()
    step(cache, longer, 200, seed=1)
    batch, counts = cache.batch([seq, seq.fork(), cache.sequence(), longer]), [1, 5, 1, 1]
    q, (k, v) = 1.5 * normal(0, 8, 6, 64), normal(1, 2, 8, 2, 64)
    for layer, window in enumerate([None, 100]):
        results = batch.attend(layer, q, k=k, v=v, counts=counts, return_lse=True)
        for own, rows in zip(batch, np.split(np.arange(8), [1, 6, 7]), strict=True):
            found = [x[rows] for x in results]
            if layer == 0 and own.length(0) > 1 and len(rows) == 1:
                check_step(cache, own, 0, q[rows], RULE, found)
            else:
                expected = model.attention_over_stored(cache, own, layer, q[rows], window=window)
                model.assert_close(found, expected, model.tolerance("int8"))


def test_prefill_short_sequences_and_a_threshold_of_0_are_dense():
    cache, seq = sketch_cache()
    assert seq.tokens_read(0) is None
    model.check_attend(cache, seq, 0, normal(0, 3, 4, 64))
    assert seq.tokens_read(0) is None
    expected = seq.attend(0, query(1), sparse=False)
    for change in {"threshold": 0}, {"pick_tokens": 600}, {"local_tokens": 10**6}:
        np.testing.assert_array_equal(
            seq.attend(0, query(1), sparse=kvx.Sparse(**change)), expected
        )
        assert tokens_read(seq) == [TOKENS] * 2


@pytest.mark.parametrize(
    "change",
    [{"threshold": 1e6, "pick_tokens": 50}, {"init_tokens": 0, "local_tokens": 0}],
    ids=["the least picks", "no ends"],
)
def test_a_call_changes_only_what_it_names(change):
    cache, seq = sketch_cache(704)
    results = seq.attend(0, query(1), sparse=kvx.Sparse(**change), return_lse=True)
    merged = kvx.Sparse("sketch", **{"threshold": 8, "pick_tokens": 8} | change)
    seen = check_step(cache, seq, 0, query(1), merged, results)
    if "pick_tokens" in change:
        assert seen.is_read.sum(1).tolist() == [128 + 50] * 2


@pytest.mark.parametrize("format", ["float16", "int8", "kv4"])
def test_flat_heads_run_dense_beside_the_others_and_then_rest(format):
    sparse = kvx.Sparse("sketch")
    cache, seq = sketch_cache(2000, sparse, heads=5, format=format)
    sharp, is_flat = 4 * query(1, heads=10), np.array([True, False, True, True, False])
    rows = np.repeat(is_flat, 2)
    mixed = np.where(rows[:, None], sharp / 100, sharp)
    expected = seq.attend(0, sharp)
    for _ in range(2):
        out = seq.attend(0, mixed)
        assert [count == 2000 for count in tokens_read(seq)] == is_flat.tolist()
        dense = model.attention_over_stored(cache, seq, 0, mixed)[0]
        model.assert_close([out[:, rows]], [dense[:, rows]], model.tolerance(format))
        np.testing.assert_array_equal(out[:, ~rows], expected[:, ~rows])

    # For 16 steps, those heads do not look at their sketches.
    for _ in range(16):
        seq.attend(0, sharp)
        assert [count == 2000 for count in tokens_read(seq)] == is_flat.tolist()
    np.testing.assert_array_equal(seq.attend(0, sharp), expected)


@pytest.mark.parametrize("format", ["float16", "int8", "kv4"])
def test_sketches_follow_every_edit(format, tmp_path):
    options = {"format": format, "sparse": RULE, "model_id": "m", "precision": "exact"}
    options |= {"prefix_store": tmp_path, "memory_limit": 200_000, "spill_dir": tmp_path}
    cache = kvx.Cache(2, 2, 64, **options)
    seq = compute(cache, range(TOKENS), chunk=50)
    seq.publish(range(TOKENS))
    seq.save(tmp_path / "a")
    accepted, kept, cut, written = (seq.fork() for _ in range(4))
    accepted.accept(300, [2, 3, *range(11, 300)])
    kept.keep([*range(8, 24), *range(90, TOKENS)])
    cut.truncate(221)
    written.write(1, 130, *normal(1, 2, 200, 2, 64))
    other = kvx.Cache(2, 2, 64, block_size=96, **options)
    elsewhere = kvx.Cache(2, 2, 64, **options)
    for own, sequence in [
        *((cache, x) for x in (seq, accepted, kept, cut, written, cache.match(range(TOKENS)))),
        (elsewhere, elsewhere.match(range(TOKENS))),
        (other, other.load(tmp_path / "a")),
    ]:
        assert len(sequence) > 200
        step(own, sequence, 800 - len(sequence), seed=2)
        check_step(own, sequence, 1, query(1), RULE)
    assert cache.stats().spilled_bytes > 0
    changed = options | {"sparse": kvx.Sparse("sketch", threshold=7, pick_tokens=8)}
    assert len(kvx.Cache(2, 2, 64, **changed).match(range(TOKENS))) == 0


def test_sketches_survive_decoding_written_codes_and_compaction():
    cache, other = sketch_cache(64, format="int8", block_size=16)
    seq = cache.sequence()
    for seed in range(TOKENS):
        step(cache, seq, 1, seed)
        step(cache, other, 3, seed + TOKENS)
    seq.write_codes(0, 100, *other.read_codes(0, 0, 300))
    before = np.asarray(seq.block_table(0)).max()
    other.free()
    cache.release_memory()
    assert np.asarray(seq.block_table(0)).max() < before
    check_step(cache, seq, 0, query(1), RULE)


def test_caches_with_other_anchors_load_each_others_snapshots(tmp_path):
    caches = [sketch_cache(sparse=sparse) for sparse in (RULE, kvx.Sparse(), None)]
    for index, (_, seq) in enumerate(caches):
        seq.save(tmp_path / str(index))
    cache, seq = caches[0]
    for index, (other, own) in enumerate(caches):
        loaded = cache.load(tmp_path / str(index))
        np.testing.assert_array_equal(loaded.attend(0, query(1)), seq.attend(0, query(1)))
        assert model.contents(other.load(tmp_path / "0"), 1) == model.contents(own, 1)


@pytest.mark.parametrize("format", ["bfloat16", "int8", "kv4"])
def test_planted_keys_are_found_on_the_disk(format, tmp_path):
    options = {"format": format, "memory_limit": 500_000, "spill_dir": tmp_path}
    cache, seq = sketch_cache(8000, kvx.Sparse("sketch"), **options)
    for depth in range(7, 8000, 499):
        q = normal(depth, 1, 2, 64)
        seq.write(0, depth, 2 * q, q)
        np.testing.assert_allclose(seq.attend(0, 3 * q), q, atol=0.4 if format == "kv4" else 0.03)
        assert max(tokens_read(seq)) < 400
    stats = cache.stats()
    assert stats.spilled_bytes > stats.resident_bytes >= 8000 * 2 * 64 // 4


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_step_that_has_to_read_the_disk(tmp_path):
    page_cache = runpy.run_path(str(ROOT / "benchmarks/page_cache.py"))
    options = {"format": "int8", "memory_limit": "8 MiB", "spill_dir": tmp_path}
    cache, seq = sketch_cache(20_000, kvx.Sparse("sketch"), heads=4, dim=128, **options)
    planted = 3 * np.asarray(seq.read(0, 5000, 5001)[0])
    for q in 3 * query(1, 4, 128), planted:
        expected = seq.attend(0, q)
        page_cache["drop"](tmp_path)
        before = page_cache["bytes_read"]()
        np.testing.assert_array_equal(seq.attend(0, q), expected)
    assert page_cache["bytes_read"]() - before < cache.stats().spilled_bytes / 4


def test_outlier_channels_change_no_pick():
    k, q = normal(0, TOKENS, 2, 64), query(1)
    sizes = np.where(np.arange(64) % 16 == 3, 64, 1).astype("f")
    plain = sketch_model.observe(k, 64, RULE, q)
    outlying = sketch_model.observe(k * sizes, 64, RULE, q / sizes)
    np.testing.assert_array_equal(outlying.is_read, plain.is_read)


def test_a_tile_that_one_huge_key_spoils_is_read_whole():
    k, q = normal(0, TOKENS, 2, 64), query(1, heads=2)
    k[200] = -40 * np.sign(q[0])
    assert sketch_model.observe(k, 64, RULE, q).is_read[:, 192:256].all()


def test_a_key_that_only_its_sketch_makes_look_good_hides_no_other():
    # Token 300 is just over the middle of each range, and gets the level of those well over it.
    k, q = 0.01 * normal(0, TOKENS, 1, 64), np.full((1, 1, 64), 10, "f")
    k[256:320, 0] = np.tile(
        np.array([-1, -1, -1, 0.45], "f")[np.indices((4, 4)).sum(0) % 4], (16, 16)
    )
    k[256:258, 0] = np.tile([[1, -1], [-1, 1]], 32)
    k[300] = 0.02
    k[400:460] += 0.03
    assert sketch_model.sketched(k, 64, q)[300].min() > 0.3
    seen = sketch_model.observe(k, 64, kvx.Sparse("sketch", threshold=2, pick_tokens=1), q)
    assert seen.is_read[0, 400:460].all()


@pytest.mark.parametrize("format", ["float32", "int8", "kv4"])
@pytest.mark.parametrize("side", [0, 1])
def test_nan_spoils_only_the_heads_that_see_it(isa, format, side):
    rows = normal(0, 2, TOKENS, 2, 64)
    rows[side, 300, 1, 5] = np.nan
    seq = holding(*rows, format=format)
    assert np.isnan(seq.attend(0, query(1))).any(2)[0].tolist() == [False] * 3 + [True] * 3
    assert np.isfinite(seq.attend(0, query(1), mask=(np.arange(TOKENS) != 300)[None])).all()


@pytest.mark.parametrize("size", [0, 1e-30, 1e-6, 1e6, 1e18])
def test_keys_of_any_size(isa, size):
    k, q = normal(0, TOKENS, 2, 64), query(1)
    seen = sketch_model.observe(k * size, 64, RULE, q / (size or 1))
    assert seen.weights.sum(1) == pytest.approx(1, abs=1e-4)
    if size > 1e-30:
        expected = sketch_model.observe(k, 64, RULE, q)
        assert (seen.is_read != expected.is_read).mean() < 0.01


def test_sketches_add_under_16_percent_to_int8():
    caches = [
        filled(6400, heads=8, dim=128, format="int8", sparse=sparse)
        for sparse in (kvx.Sparse("sketch"), None)
    ]
    used = [cache.stats().used_bytes for cache, _ in caches]
    assert 1.12 < used[0] / used[1] < 1.16


def test_mistakes():
    (_, seq), q = sketch_cache(), query(1)
    (_, quest), (_, dense) = filled(20, dim=64, sparse=True), filled(20, dim=64)
    _, mixed = sketch_cache(layers=2, window=[8, None])

    def make(**options):
        return filled(0, sparse=kvx.Sparse("sketch", **options))

    for call, error, message in [
        (lambda: kvx.Sparse(threshold="0.8"), TypeError, "threshold is '0.8' but must be a number"),
        (lambda: make(threshold=-1), ValueError, "threshold is -1 but must be from 0"),
        (lambda: make(threshold=np.nan), ValueError, "threshold is nan"),
        (lambda: make(retrieval="layer"), ValueError, "retrieval must be 'kv_head'"),
        (lambda: make(token_step=2), ValueError, "token_step is 2, but .* no use for it"),
        (lambda: make(layer_step=2), ValueError, "layer_step is 2"),
        (lambda: make(anchor_samples=2), ValueError, "anchor_samples is 2"),
        (lambda: filled(0, sparse=kvx.Sparse(threshold=0.8)), ValueError, "only the anchor"),
        (lambda: quest.attend(0, q, sparse=kvx.Sparse(threshold=2)), ValueError, "only the anchor"),
        (lambda: quest.attend(0, q, sparse=RULE), ValueError, "made with 'quest'"),
        (lambda: seq.attend(0, q, sparse=kvx.Sparse("max")), ValueError, "'sketch'"),
        (lambda: seq.attend(0, q, importance=True), ValueError, "keeps no importance"),
        (lambda: seq.clear_importance(), ValueError, "keeps no importance"),
        (lambda: seq.read_anchors(0), ValueError, "Use another anchor"),
        (lambda: seq.chosen_blocks(0), ValueError, "or tokens_read"),
        (lambda: quest.tokens_read(0), ValueError, "call chosen_blocks"),
        (lambda: dense.tokens_read(0), ValueError, "has no sketches"),
        (lambda: mixed.tokens_read(0), ValueError, "layer 0 has a window"),
        (lambda: seq.tokens_read(1), IndexError, "layer"),
    ]:
        with pytest.raises(error, match=message):
            call()
