"""Sparse attention, anchors and importance."""

import kvx
import numpy as np
import pytest
from support import model, sparse_model
from support.caches import compute, filled, step
from support.model import FORMATS, normal

pytestmark = pytest.mark.conformance
ANCHORS = ["quest", "mean", "max", "fixed", "dynamic"]
RETRIEVALS = ["layer", "kv_head", "q_head"]
BUDGET = {"pick_tokens": 30, "init_tokens": 5, "local_tokens": 33}


def sparse_cache(tokens=203, block_size=8, sparse=None, **options):
    block_size = model.usable_block_size(block_size, options.get("format"))
    return filled(tokens, block_size=block_size, sparse=sparse or kvx.Sparse(**BUDGET), **options)


def expected_anchors(cache, seq, layer=0):
    keys, importance = model.stored(cache, seq, layer)[0], np.asarray(seq.read_importance(layer))
    return sparse_model.anchors(keys, cache.block_size, cache._shared.sparse, importance)


def assert_anchors_are_right(cache, seq):
    for layer in range(cache.layers):
        expected = expected_anchors(cache, seq, layer)
        np.testing.assert_allclose(seq.read_anchors(layer), expected, rtol=5e-4, atol=2e-6)


def assert_attends_to(cache, seq, layer, q, chosen, results, mask=True, **options):
    mask = sparse_model.mask_of(chosen, q.shape[1], seq.length(layer), cache.block_size) & mask
    exact = model.exact_part(cache, seq, layer, 1)
    expected = model.attention(
        q, *model.stored(cache, seq, layer), mask=mask, exact=exact, **options
    )
    model.assert_close(results, expected, model.tolerance(cache.buffers(layer).key_format))


def fresh_choice(cache, seq, layer, q, sparse):
    scores = sparse_model.scores(q[0], expected_anchors(cache, seq, layer), sparse.retrieval)
    return sparse_model.choose(scores, seq.length(layer), cache.block_size, sparse)


def check_step(cache, seq, q, sparse, layer=0):
    results = seq.attend(layer, q, return_lse=True)
    chosen = np.asarray(seq.chosen_blocks(layer))
    np.testing.assert_array_equal(chosen, fresh_choice(cache, seq, layer, q, sparse))
    assert_attends_to(cache, seq, layer, q, chosen, results)


@pytest.mark.sampled
@pytest.mark.parametrize("anchor", ANCHORS)
@pytest.mark.parametrize("retrieval", RETRIEVALS)
@pytest.mark.parametrize("format", FORMATS)
def test_selection_and_attention_equal_the_model(isa, anchor, retrieval, format):
    sparse = kvx.Sparse(anchor, retrieval, anchor_samples=3, **BUDGET)
    cache, seq = sparse_cache(sparse=sparse, format=format)
    seq.add_importance(0, 0, normal(1, 203, 2))
    assert_anchors_are_right(cache, seq)
    check_step(cache, seq, normal(2, 1, 6, 32), sparse)


@pytest.mark.parametrize(
    ("dim", "group", "block_size", "tokens"), [(7, 1, 1, 300), (80, 16, 5, 400), (128, 4, 16, 9000)]
)
@pytest.mark.parametrize("retrieval", RETRIEVALS)
def test_other_shapes(isa, dim, group, block_size, tokens, retrieval):
    sparse = kvx.Sparse(retrieval=retrieval, **BUDGET | {"pick_tokens": tokens // 10})
    cache, seq = sparse_cache(tokens, block_size, sparse, dim=dim, value_dim=24)
    check_step(cache, seq, normal(2, 1, 2 * group, dim), sparse)


@pytest.mark.parametrize("format", model.ROW_FORMATS)
def test_a_budget_that_covers_everything_and_prefill_are_dense(format):
    (_, seq), (_, dense) = sparse_cache(format=format), filled(203, block_size=8, format=format)
    q = normal(0, 3, 4, 32)
    for queries, options in [
        (q, {}),
        (q[:1], {"sparse": False}),
        (q[:1], {"sparse": kvx.Sparse(pick_tokens=145)}),
    ]:
        np.testing.assert_array_equal(seq.attend(0, queries, **options), dense.attend(0, queries))
        assert seq.chosen_blocks(0) is None
    assert (
        seq.attend(0, q[:1], sparse=kvx.Sparse(pick_tokens=144)) != dense.attend(0, q[:1])
    ).any()


def test_a_call_changes_only_what_it_names():
    own = kvx.Sparse("mean", "layer", **BUDGET)
    (cache, seq), q = sparse_cache(sparse=own), normal(0, 1, 4, 32)
    for change in {"pick_tokens": 0}, {"init_tokens": 0, "local_tokens": 0, "retrieval": "Q-head"}:
        seq.attend(0, q, sparse=kvx.Sparse(**change))
        merged = kvx.Sparse(**{"anchor": "mean", "retrieval": "layer", **BUDGET, **change})
        np.testing.assert_array_equal(seq.chosen_blocks(0), fresh_choice(cache, seq, 0, q, merged))
    check_step(cache, seq, q, own)


def test_masks_soft_caps_and_sinks_and_nan_in_unchosen_blocks(isa):
    (cache, seq), q = sparse_cache(block_size=5), normal(0, 1, 4, 32)
    options = {"softcap": 3.0, "sink_logits": normal(1, 4), "scale": 0.3}
    for width in 203, 51:
        mask = np.ones((4, 1, 203), bool)
        mask[..., -width:] = normal(2, 4, 1, width) > 0
        results = seq.attend(0, q, mask=mask[..., -width:], return_lse=True, **options)
        chosen = np.asarray(seq.chosen_blocks(0))
        assert_attends_to(cache, seq, 0, q, chosen, results, mask, **options)
    unchosen = ~np.isin(np.arange(203) // 5, chosen)
    np.asarray(cache.buffers(0).values)[:203][unchosen] = np.nan
    assert np.isfinite(seq.attend(0, q, scale=0.3)).all()


def test_a_ragged_batch_decodes_sparsely_and_prefills_densely():
    sparse = kvx.Sparse(**BUDGET)
    cache, seq = sparse_cache(format="int8")
    batch, counts = cache.batch([seq, seq.fork(), cache.sequence(), seq.fork()]), [1, 5, 1, 0]
    q, (k, v) = normal(0, 7, 4, 32), normal(1, 2, 7, 2, 32)
    out = batch.attend(0, q, k=k, v=v, counts=counts)
    np.testing.assert_array_equal(seq.chosen_blocks(0), fresh_choice(cache, seq, 0, q[:1], sparse))
    for own, rows in zip(batch, np.split(np.arange(7), [1, 6]), strict=False):
        np.testing.assert_array_equal(out[rows], own.attend(0, q[rows]))
    assert [own.chosen_blocks(0) is None for own in batch] == [False, True, True, True]


@pytest.mark.parametrize(
    ("layer_step", "layer_offset", "token_step"),
    [(1, 0, 3), (2, 0, 1), (2, 0, 2), (2, 1, 1), (4, 2, 2)],
)
def test_choices_are_reused_over_layers_and_tokens(layer_step, layer_offset, token_step):
    steps = {"layer_step": layer_step, "layer_offset": layer_offset, "token_step": token_step}
    sparse = kvx.Sparse(**BUDGET, **steps)
    cache, seq = sparse_cache(sparse=sparse, layers=4)
    picks, latest = {}, None
    for token in range(7):
        for layer in range(4):
            q, k, v = normal([token, layer], 3, 1, 2, 32)
            results = seq.attend(layer, q, k=k, v=v, return_lse=True)
            expected = fresh_choice(cache, seq, layer, q, sparse)
            chooser = layer_offset + max(layer - layer_offset, 0) // layer_step * layer_step
            if layer == chooser and token % token_step == 0:
                picks[chooser] = expected[:, 1:5]
            latest = picks.get(chooser, expected[:, 1:5] if latest is None else latest)
            expected[:, 1:5] = latest
            np.testing.assert_array_equal(seq.chosen_blocks(layer), expected)
            assert_attends_to(cache, seq, layer, q, expected, results)


def test_a_rollback_ends_a_choice():
    sparse = kvx.Sparse(token_step=100, **BUDGET)
    cache, seq = sparse_cache(sparse=sparse)
    for seed, edit in enumerate([lambda: seq.truncate(120), lambda: seq.keep(range(9, 128))]):
        check_step(cache, seq, normal(seed, 1, 4, 32), sparse)
        edit()
        assert seq.chosen_blocks(0) is None
        step(cache, seq, 90, seed=seed + 1)
    check_step(cache, seq, normal(9, 1, 4, 32), sparse)


@pytest.mark.parametrize("anchor", ANCHORS)
@pytest.mark.parametrize("format", ["float16", "int4"])
def test_anchors_and_importance_follow_every_edit(anchor, format, tmp_path):
    options = {"format": format, "sparse": kvx.Sparse(anchor, **BUDGET), "model_id": "m"}
    options |= {"prefix_store": tmp_path, "memory_limit": 40_000, "spill_dir": tmp_path}
    cache = kvx.Cache(2, 2, 32, block_size=8, **options)
    seq, importance = compute(cache, range(150), chunk=7), normal(0, 150, 2)
    seq.write_importance(1, 0, importance.astype("d"))
    seq.publish(range(150))
    seq.save(tmp_path / "a")
    fork, kept, cut, written = (seq.fork() for _ in range(4))
    fork.accept(30, [2, 3, 11, 12, 13, 14, 15, 16, 29])
    kept.keep([*range(8, 24), *range(30, 150, 3)])
    cut.truncate(21)
    step(cache, cut, 20, seed=1)
    written.write(1, 13, *normal(1, 2, 9, 2, 32))
    written.add_importance(1, 100, np.ones((3, 2), "f2"))
    other, elsewhere = (kvx.Cache(2, 2, 32, block_size=size, **options) for size in (5, 8))
    for own, sequence, expected in [
        (cache, seq, importance),
        (cache, fork, importance[[*range(120), 122, 123, *range(131, 137), 149]]),
        (cache, kept, importance[[*range(8, 24), *range(30, 150, 3)]]),
        (cache, cut, np.concatenate([importance[:21], np.zeros((20, 2))])),
        (cache, written, importance + np.isin(np.arange(150), [100, 101, 102])[:, None]),
        (cache, cache.match(range(150)), importance[:144]),
        (elsewhere, elsewhere.match(range(150)), importance[:144]),
        (other, other.load(tmp_path / "a"), importance),
    ]:
        np.testing.assert_array_equal(sequence.read_importance(1), expected)
        assert not np.asarray(sequence.read_importance(0)).any()
        assert_anchors_are_right(own, sequence)
    assert cache.stats().spilled_bytes > 0
    changed = options | {"sparse": kvx.Sparse(anchor, pick_tokens=8)}
    assert len(kvx.Cache(2, 2, 32, block_size=8, **changed).match(range(150))) == 0


def test_sparse_and_dense_caches_load_each_others_snapshots(tmp_path):
    (cache, seq), (dense, plain) = sparse_cache(), filled(203)
    seq.add_importance(0, 0, np.ones((203, 2), "f"))
    seq.save(tmp_path / "sparse")
    plain.save(tmp_path / "dense")
    seq.free()
    loaded = cache.load(tmp_path / "dense")
    assert_anchors_are_right(cache, loaded)
    assert not np.asarray(loaded.read_importance(0)).any()
    assert model.contents(dense.load(tmp_path / "sparse"), 1) == model.contents(plain, 1)


def test_written_anchors_steer_the_choice_until_they_are_rebuilt():
    (cache, seq), q = sparse_cache(), np.ones((1, 2, 32), "f")
    before = seq.fork()
    seq.write_anchors(0, 7, np.full((2, 2, 2, 32), 50.0))
    after = seq.fork()
    after.add_importance(0, 0, np.ones((203, 2), "f"))  # so its blocks are copied
    with pytest.raises(ValueError, match=r"Call rebuild_anchors\(\) first"):
        seq.publish(range(100))
    seq.rebuild_anchors()
    seq.publish(range(100))
    after.attend(0, q)
    assert np.isin([7, 8], np.asarray(after.chosen_blocks(0))[1]).all()
    assert (np.asarray(after.read_anchors(0, 7, 9)) == 50).all()
    assert_anchors_are_right(cache, before)
    assert_anchors_are_right(cache, seq)


@pytest.mark.parametrize("format", ["float32", "int8"])
@pytest.mark.parametrize("retrieval", RETRIEVALS)
def test_attend_gathers_importance(isa, format, retrieval):
    sparse = kvx.Sparse("dynamic", retrieval, **BUDGET)
    cache, seq = sparse_cache(800, sparse=sparse, format=format)
    fork, q, mask = seq.fork(), normal(0, 90, 6, 32), normal(1, 90, 803) > -1
    mask[5] = False
    seq.attend(0, q, k=q[:3, :2], v=q[:3, :2], mask=mask, importance=True)
    keys = model.stored(cache, seq, 0)[0]
    expected = sparse_model.importance(q, keys, mask)
    seq.attend(0, q[:1], importance=True)
    chosen = sparse_model.mask_of(np.asarray(seq.chosen_blocks(0)), 6, 803, 8)
    expected += sparse_model.importance(q[:1], keys, chosen)
    np.testing.assert_allclose(seq.read_importance(0), expected, rtol=model.tolerance(format))
    assert_anchors_are_right(cache, seq)
    assert not np.asarray(fork.read_importance(0)).any()
    seq.clear_importance()
    np.testing.assert_array_equal(seq.read_anchors(0), fork.read_anchors(0))


def test_importance_adds_up_to_the_queries_with_exact_tokens():
    _, seq = sparse_cache(format="int4")
    seq.attend(0, normal(0, 50, 6, 32) * 3, importance=True)
    np.testing.assert_allclose(np.asarray(seq.read_importance(0)).sum(0), 150, rtol=1e-5)


@pytest.mark.parametrize(
    "blocks", [[25, 0, 3], [[0, 9], [4, 25]], [[1], [2], [3], [4]], []], ids=str
)
@pytest.mark.parametrize("format", ["float16", "int8"])
def test_named_blocks_and_their_mass(blocks, format):
    (cache, seq), q = filled(203, block_size=8, format=format), normal(0, 1, 4, 32)
    results = seq.attend(0, q, blocks=blocks, return_lse=True)
    assert_attends_to(cache, seq, 0, q, np.atleast_2d(blocks), results)
    _, whole = model.attention(q, *model.stored(cache, seq, 0))
    mass = seq.retained_mass(0, q, blocks=blocks)
    np.testing.assert_allclose(mass, np.exp(results[1] - whole)[0], rtol=1e-4)


def test_named_blocks_hide_the_exact_tokens_of_others():
    (cache, seq), q = filled(203, block_size=8, format="int4"), normal(0, 1, 4, 32)
    for blocks in [[3, 4]], [[0, 7, 24, 25]], [[0, 24, 25], [1, 2, 3]]:
        results = seq.attend(0, q, blocks=blocks, return_lse=True)
        assert_attends_to(cache, seq, 0, q, blocks, results)


def test_a_planted_key_is_found_and_holds_the_mass(tmp_path):
    sparse = kvx.Sparse(pick_tokens=32, init_tokens=0, local_tokens=0)
    options = {"format": "int8", "memory_limit": 150_000, "spill_dir": tmp_path}
    cache, seq = sparse_cache(4000, 16, sparse, **options)
    for depth in range(7, 4000, 499):
        q = normal(depth, 1, 2, 32)
        seq.write(0, depth, 6 * q, np.full_like(q, depth))
        np.testing.assert_allclose(seq.attend(0, q), depth, rtol=0.01)
        assert (seq.retained_mass(0, q) > 0.99).all()
    assert cache.stats().resident_bytes == 250 * (2 * 2 * 32 * 2 + 16 * 2 * 4)
    step(cache, seq, 4000, seed=1)
    assert cache.stats().resident_bytes == 0
    assert_anchors_are_right(cache, seq)


def test_only_the_cpu_takes_the_sketch(device):
    if device == "cpu":
        assert filled(200, sparse=kvx.Sparse("sketch"))[1].tokens_read(0) is None
        return
    with pytest.raises(
        ValueError, match=r"'sketch' runs only on the CPU .* device is '(cuda|metal)"
    ):
        filled(0, sparse=kvx.Sparse("sketch"))


def test_mistakes():
    (_, seq), (_, dense), q = sparse_cache(), filled(20), normal(0, 1, 4, 32)
    _, mixed = sparse_cache(layers=2, window=[8, None])
    for call, error, message in [
        (lambda: kvx.Sparse("best"), ValueError, "anchor is 'best'. Choose one of quest"),
        (lambda: kvx.Sparse(pick_tokens=0.5), TypeError, "Sparse: pick_tokens is 0.5"),
        (lambda: filled(0, sparse="quest"), TypeError, "must be a kvx.Sparse"),
        (lambda: filled(0, sparse=kvx.Sparse(pick_tokens=-1)), ValueError, "pick_tokens is -1"),
        (lambda: filled(0, sparse=kvx.Sparse("mean", "layer", 0, 0, 0)), ValueError, "all 0"),
        (lambda: filled(0, sparse=kvx.Sparse(layer_offset=1)), ValueError, "layer_offset is 1"),
        (lambda: filled(0, sparse=kvx.Sparse(anchor_samples=0)), ValueError, "anchor_samples"),
        (lambda: filled(0, sparse=True, window=4), ValueError, "layers without a window"),
        (lambda: seq.attend(0, q, sparse=kvx.Sparse("max")), ValueError, "made with 'quest'"),
        (lambda: seq.attend(0, q, sparse=kvx.Sparse(anchor_samples=9)), ValueError, "samples is 9"),
        (lambda: seq.attend(0, q, sparse=kvx.Sparse(token_step=0)), ValueError, "token_step is 0"),
        (lambda: seq.attend(0, q, blocks=[0], sparse=False), ValueError, "one of them"),
        (lambda: seq.attend(0, q, blocks=[26]), IndexError, "holds 26 but .* 0 to 25"),
        (lambda: seq.attend(0, q, blocks=[2, 2]), ValueError, "2 twice"),
        (lambda: seq.attend(0, q, blocks=[[0]] * 3), ValueError, r"shape \(3, 1\)"),
        (lambda: seq.attend(0, normal(0, 2, 4, 32), blocks=[0]), ValueError, "one query"),
        (lambda: seq.retained_mass(0, q, k=q), TypeError, "takes no k"),
        (lambda: seq.read_anchors(0, 0, 26), IndexError, "holds 25 full blocks"),
        (lambda: seq.write_anchors(0, 0, np.ones((1, 1, 2, 32))), ValueError, r"\(1, 2, 2, 32\)"),
        (lambda: seq.add_importance(0, 200, np.ones((4, 2))), IndexError, "stop is 204"),
        (lambda: dense.attend(0, q, sparse=True), ValueError, "Build it with sparse="),
        (lambda: dense.attend(0, q, importance=True), ValueError, "Build it with sparse="),
        (lambda: dense.rebuild_anchors(), ValueError, "Build it with sparse="),
        (lambda: mixed.read_importance(0), ValueError, "layer 0 has a window"),
    ]:
        with pytest.raises(error, match=message):
            call()
