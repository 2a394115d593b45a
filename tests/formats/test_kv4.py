"""What is particular to kv4: centres, balances, and rows whose bytes depend on their history."""

import kvx
import numpy as np
import pytest
from support import model
from support.model import contents, normal

pytestmark = pytest.mark.conformance
HEADS, DIM = 2, 64
# One rounding of unit normal data costs 0.11 of its norm.
ONE_ROUNDING = 0.115


def make_cache(layers=1, **options):
    return kvx.Cache(layers, HEADS, DIM, **{"format": "kv4", **options})


def tokens(seed, count):
    """Returns q, k and v. As in a model, the keys and the values have a large common part."""
    common = 3 * normal(99, 2, 1, HEADS, DIM)
    return normal([seed, 0], count, 2 * HEADS, DIM), *(
        normal([seed, 1], 2, count, HEADS, DIM) + common
    )


def with_outliers(q, k, v):
    """The scores stay the same, but one pair of key channels becomes 30 times as large."""
    factors = np.where(np.arange(DIM) % 32 == 5, np.float32(30), np.float32(1))
    return q / factors, k * factors, v


def error_of(seq, k, v, layer=0):
    """Returns the root mean square error, which compares with the 1 of the part that varies."""
    return np.sqrt(np.mean((np.array(seq.read(layer)) - [k, v]) ** 2))


def score_error(seq, q, k):
    rows = q.reshape(len(q), HEADS, -1, DIM)
    return np.std(np.einsum("qhgd,thd->qhgt", rows, np.asarray(seq.read(0)[0]) - k)) / np.sqrt(DIM)


def loose_rows(cache, seq):
    return model.stored_kv4(cache, seq, 0, "key")[1][:, 0]


def feed(seq, q, k, v, sizes, fused=True):
    for part in np.split(np.arange(len(q)), np.cumsum(sizes)[:-1]):
        if fused:
            seq.attend(0, q[part], k=k[part], v=v[part], out=np.empty_like(q[part]))
        else:
            seq.append(0, k[part], v[part])
            seq.attend(0, q[part])
    return seq


def test_the_size():
    for block_size, bits in (None, 4.4375), (64, 4.4375), (16, 4.6875):
        cache = kvx.Cache(1, 1, 128, format="kv4", block_size=block_size)
        assert cache.block_size == (block_size or 32)
        assert 8 * cache.buffers(0).keys.shape[2] / 128 == bits


@pytest.mark.parametrize("block_size", [16, 32])
def test_a_common_part_costs_no_precision(isa, block_size):
    cache, (q, k, v) = make_cache(block_size=block_size), tokens(0, 200)
    seq = feed(cache.sequence(), q, k, v, [200])
    assert error_of(seq, k, v) < ONE_ROUNDING
    assert loose_rows(cache, seq).tolist() == [False] * 192 + [True] * 8
    model.assert_close(seq.read(0), model.stored(cache, seq, 0), 1e-5)


def test_every_back_end_makes_the_same_bytes(isa, monkeypatch):
    q, k, v = with_outliers(*tokens(0, 90))
    seq = feed(make_cache().sequence(), q, k, v, [40, 50])
    monkeypatch.setenv("KVX_ISA", "portable")
    plain = feed(make_cache(device="cpu").sequence(), q, k, v, [40, 50])
    for each in seq, plain:
        each.keep([*range(10), *range(13, 90)])
    assert contents(seq, 1) == contents(plain, 1)


@pytest.mark.sampled
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("sizes", [[1] * 70, [5, 26, 1, 38], [33, 37], [70]], ids=len)
def test_the_bytes_do_not_depend_on_how_tokens_arrive(sizes, fused):
    q, k, v = with_outliers(*tokens(0, 70))
    at_once = feed(make_cache().sequence(), q, k, v, [70])
    assert contents(feed(make_cache().sequence(), q, k, v, sizes, fused), 1) == contents(at_once, 1)


def test_a_long_first_chunk_is_balanced_when_its_queries_come():
    q, k, v = with_outliers(*tokens(0, 600))
    seq = make_cache().sequence()
    seq.append(0, k, v)
    fork, before = seq.fork(), contents(seq, 1)
    seq.attend(0, q[:, ::2])
    fused = make_cache().sequence()
    fused.attend(0, q[:, ::2], k=k, v=v)
    assert contents(seq, 1) == contents(fused, 1) and contents(fork, 1) == before


def test_the_balance_undoes_outlier_channels():
    plain = tokens(0, 128)
    q, k, v = with_outliers(*plain)
    usual = score_error(feed(make_cache().sequence(), *plain, [128]), *plain[:2])
    assert score_error(feed(make_cache().sequence(), q, k, v, [128]), q, k) < 1.1 * usual


def test_without_queries_the_keys_alone_tame_them():
    q, k, v = with_outliers(*tokens(0, 128))
    errors = {}
    for format in "kv4", "int4":
        seq = make_cache(format=format).sequence()
        seq.append(0, k, v)
        errors[format] = score_error(seq, q, k)
    assert errors["kv4"] < errors["int4"] / 4


@pytest.mark.parametrize("exact_tokens", [None, (0, 0)])
def test_rollbacks_build_up_no_error(exact_tokens):
    q, k, v = tokens(0, 62)
    seq = feed(make_cache(exact_tokens=exact_tokens).sequence(), q, k, v, [62])
    for turn in range(40):  # The drafts complete a cohort, and are then taken back.
        feed(seq, *tokens(1 + turn, 5), [5])
        seq.truncate(62)
    assert error_of(seq, k, v) < ONE_ROUNDING


def test_accepted_drafts_are_rounded_once():
    q, k, v = tokens(0, 400)
    seq = feed(make_cache().sequence(), q[:40], k[:40], v[:40], [40])
    kept = [*range(40)]
    for start in range(40, 400, 6):
        drafts = slice(start, start + 6)
        seq.attend(0, q[drafts], k=k[drafts], v=v[drafts])
        seq.accept(6, [0, 2, 5])
        kept += [start, start + 2, start + 5]
    assert error_of(seq, k[kept], v[kept]) < 1.1 * ONE_ROUNDING


def test_evictions_round_a_row_at_most_once_more():
    cache, (q, k, v) = make_cache(), tokens(0, 200)
    seq, kept = feed(cache.sequence(), q, k, v, [200]), np.arange(200)
    for turn in range(40):
        chosen = np.delete(np.arange(len(seq)), 4 + 7 * turn % 30)
        before, was_loose = np.array(seq.read(0))[:, chosen], loose_rows(cache, seq)[chosen]
        seq.keep(chosen)
        kept = kept[chosen]
        np.testing.assert_array_equal(np.array(seq.read(0))[:, was_loose], before[:, was_loose])
    assert error_of(seq, k[kept], v[kept]) < np.sqrt(2) * ONE_ROUNDING


def test_evicting_whole_cohorts_changes_no_row():
    seq = feed(make_cache().sequence(), *tokens(0, 150), [150])
    before, kept = np.array(seq.read(0)), [*range(32), *range(96, 150)]
    seq.keep(kept)
    np.testing.assert_array_equal(seq.read(0), before[:, kept])


@pytest.mark.sampled
@pytest.mark.parametrize("length", [10, 31, 50, 64])
@pytest.mark.parametrize("edit", ["append", "rewind", "keep", "write"])
def test_no_edit_changes_a_fork(length, edit):
    seq = feed(make_cache().sequence(), *with_outliers(*tokens(0, length)), [length])
    fork, before = seq.fork(), contents(seq, 1)
    if edit == "rewind":
        seq.truncate(length - 7)
    elif edit == "keep":
        seq.keep(range(1, length))
    elif edit == "write":
        _, k, v = tokens(2, 5)
        seq.write(0, 3, k, v)
        assert np.std(np.array(seq.read(0, 3, 8)) - [k, v]) < 1
    feed(seq, *tokens(1, 40), [40])
    assert contents(fork, 1) == before


def test_a_sequence_that_is_emptied_finds_a_new_balance():
    seq = feed(make_cache().sequence(), *with_outliers(*tokens(0, 40)), [40])
    seq.truncate(0)
    fresh = feed(make_cache().sequence(), *tokens(1, 40), [40])
    assert contents(feed(seq, *tokens(1, 40), [40]), 1) == contents(fresh, 1)


def two_prompts(shared):
    """Returns two prompts' ids and tensors. They start alike, but their queries differ."""
    first = with_outliers(*tokens(0, 130))
    second = [
        np.concatenate([x[:shared], y[shared:]]) for x, y in zip(first, tokens(1, 130), strict=True)
    ]
    second[0] = tokens(1, 130)[0]
    return ([*range(130)], first), ([*range(shared), *range(500 + shared, 630)], second)


@pytest.mark.parametrize("shared", [20, 70])
@pytest.mark.parametrize("through_store", [False, True])
def test_blocks_with_different_balances_never_join(shared, through_store, tmp_path):
    options = {
        "block_size": 16,
        "model_id": "m",
        "prefix_store": tmp_path if through_store else None,
    }
    cache, published = make_cache(**options), []
    for ids, tensors in two_prompts(shared):
        seq = feed(cache.sequence(), *tensors, [130])
        seq.publish(ids)
        published.append((ids, np.array(seq.read(0))))
    frames = {model.frame(cache, cache.match(ids), 0, "key").tobytes() for ids, _ in published}
    assert len(frames) == 2
    reader = make_cache(**options) if through_store else cache
    for ids, rows in published:
        np.testing.assert_array_equal(reader.match(ids).read(0), rows[:, :128])
    common = np.array(reader.match([*range(shared), 999]).read(0))
    assert common.shape[1] >= shared // 64 * 64
    assert any(np.array_equal(common, rows[:, : common.shape[1]]) for _, rows in published)


def test_a_second_publisher_does_not_hide_a_longer_prefix_for_good(tmp_path):
    options = {"model_id": "m", "prefix_store": tmp_path}
    longer = feed(make_cache(**options).sequence(), *tokens(0, 225), [225])
    longer.publish(range(225))
    feed(make_cache(**options).sequence(), *tokens(1, 128), [128]).publish(range(128))
    assert len(make_cache(**options).match(range(225))) == 224

    parting = [*range(128), *range(500, 540)]
    feed(make_cache(**options).sequence(), *tokens(1, 168), [168]).publish(parting)
    assert len(make_cache(**options).match(parting)) == 160
    assert len(make_cache(**options).match(range(225))) == 128
    longer.publish(range(225))
    assert len(make_cache(**options).match(range(225))) == 224


def test_damaged_frames_in_a_store_are_a_miss_and_are_replaced(tmp_path):
    options = {"model_id": "m", "prefix_store": tmp_path}
    seq = feed(make_cache(**options).sequence(), *tokens(0, 70), [70])
    seq.publish(range(70))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    for entry in files:
        if b"kvxfram1" in entry.read_bytes():
            entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert len(make_cache(**options).match(range(70))) == 0
    seq.publish(range(70))
    assert len(make_cache(**options).match(range(70))) == 64


@pytest.mark.parametrize("length", [0, 5, 32, 77])
def test_a_snapshot_goes_on_as_its_sequence_does(length, tmp_path):
    q, k, v = with_outliers(*tokens(0, 120))
    cache = make_cache()
    feed(cache.sequence(), *tokens(5, 120), [120]).free()  # Its bytes stay in the unused slots.
    files = []
    for index, source in enumerate([cache, make_cache(block_size=64, device="cpu")]):
        seq = source.sequence()
        seq.append(0, k[:length], v[:length])
        seq.save(tmp_path / str(index))
        files.append((tmp_path / str(index)).read_bytes())
    assert files[0] == files[1]
    loaded = make_cache(block_size=96).load(tmp_path / "0")
    for each in seq, loaded:
        feed(each, q[length:], k[length:], v[length:], [120 - length])
    assert contents(loaded, 1) == contents(seq, 1)


def test_what_needs_a_tokens_own_bytes_is_refused(tmp_path):
    seq = feed(make_cache().sequence(), *tokens(0, 40), [40])
    seq.save(tmp_path / "snapshot")
    with pytest.raises(ValueError, match="kv4, whose tokens have no codes of their own"):
        seq.read_codes(0)
    with pytest.raises(ValueError, match="block_size is 24, but kv4 needs a multiple of 16"):
        make_cache(block_size=24)
    with pytest.raises(kvx.SnapshotError, match="in cohorts of"):
        make_cache(block_size=16).load(tmp_path / "snapshot")
    pool = np.zeros((1, 32, HEADS, 36), np.uint8)
    with pytest.raises(ValueError, match="kv4"):
        kvx.ops.paged_attention(normal(0, 1, 1, HEADS, DIM), pool, pool, [[0]], [1], format="kv4")
