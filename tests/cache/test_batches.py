"""Batches, equal and ragged."""

import kvx
import numpy as np
import pytest
from support import model
from support.caches import step
from support.model import contents, normal

pytestmark = pytest.mark.conformance


def ragged(lengths, **options):
    cache = kvx.Cache(1, 2, 32, **options)
    sequences = [cache.sequence() for _ in lengths]
    for index, seq in enumerate(sequences):
        step(cache, seq, lengths[index], seed=index)
    return cache, cache.batch(sequences)


@pytest.mark.parametrize("format", model.FORMATS)
@pytest.mark.parametrize("tokens", [1, 20])
def test_equal_steps_on_unequal_lengths(isa, format, tokens):
    cache, batch = ragged([0, 700, 33], format=format)
    q, k, v = normal(1, 3, tokens, 4, 32), *normal(2, 2, 3, tokens, 2, 32)
    out, lse = batch.attend(0, q, k=k, v=v, return_lse=True)
    assert [len(seq) for seq in batch] == [tokens, 700 + tokens, 33 + tokens]
    for i, seq in enumerate(batch):
        alone = model.check_attend(cache, seq, 0, q[i])
        assert np.array_equal(out[i], alone[0]) and np.array_equal(lse[i], alone[1])


def test_packed_steps_mix_prefill_and_decode(isa):
    cache, batch = ragged([5, 600, 0, 40], format="float32")
    counts, starts = [50, 1, 0, 3], [0, 50, 51, 51, 54]
    q, k, v = normal(1, 54, 4, 32), *normal(2, 2, 54, 2, 32)
    batch.append(0, k, v, counts=np.array(counts))
    mask = normal(3, 4, 1, 50, 601) > -1
    out, lse = batch.attend(0, q, counts=counts, mask=mask, return_lse=True)
    for i, seq in enumerate(batch):
        own = slice(starts[i], starts[i + 1])
        np.testing.assert_array_equal(seq.read(0, len(seq) - counts[i])[1], v[own])
        rows = mask[i, :, 50 - counts[i] :]
        expected = model.attention(q[own], *model.stored(cache, seq, 0), mask=rows)
        model.assert_close((out[own], lse[own]), expected, 2e-5)


@pytest.mark.parametrize("shape", [(3, 4, 2, 90), (1, 4, 1, 90), (3, 1, 1, 90), (1, 1, 2, 7)])
def test_masks_broadcast_and_align_with_the_last_token(shape):
    cache, batch = ragged([90, 20, 2])
    q, mask = normal(1, 3, 2, 4, 32), normal(2, *shape)
    out = batch.attend(0, q, mask=mask)
    for i, seq in enumerate(batch):
        expected, _ = model.attention(q[i], *model.stored(cache, seq, 0), mask=mask[i % len(mask)])
        model.assert_close([out[i]], [expected], 2e-5)


def test_an_empty_sequence_gives_zero_and_minus_infinity():
    _, batch = ragged([9, 0])
    out, lse = batch.attend(0, normal(1, 2, 1, 4, 32), return_lse=True)
    assert np.isfinite(lse[0]).all() and (lse[1] == -np.inf).all() and (out[1] == 0).all()


def test_an_empty_batch_does_nothing():
    assert ragged([])[1].attend(0, normal(1, 0, 1, 4, 32)).shape == (0, 1, 4, 32)


def test_a_batch_too_large_for_one_wave():
    cache, batch = ragged([4100])
    batch = cache.batch([batch[0].fork() for _ in range(70)])
    q, mask = normal(1, 70, 1, 16, 32), np.ones((1, 1, 1, 4100), bool)  # which prevents sharing
    expected, _ = model.attention(q[:, 0], *model.stored(cache, batch[0], 0), causal=False)
    model.assert_close([batch.attend(0, q, mask=mask)[:, 0]], [expected], 2e-5)


def family(**options):
    """Two prompts, with forks at several depths, between strangers."""
    cache, roots = ragged([600, 300, 5, 290], **options)
    sequences = list(roots)
    for parent, kept, own in (0, 600, 3), (1, 300, 1), (0, 330, 280), (6, 610, 2), (0, 100, 200):
        sequences.append(fork := sequences[parent].fork())
        fork.truncate(kept)
        step(cache, fork, own, seed=len(sequences))
    return cache, cache.batch([*sequences, cache.sequence()])


@pytest.mark.sampled
@pytest.mark.parametrize("format", model.FORMATS)
@pytest.mark.parametrize("block_size", [7, 16])
@pytest.mark.parametrize("kind", ["decode", "tree", "packed", "wide mask", "not causal"])
def test_sequences_that_share_prefixes(isa, format, block_size, kind):
    cache, batch = family(format=format, block_size=model.usable_block_size(block_size, format))
    counts = {"decode": [1] * 10, "packed": [1, 0, 2, 9, 3, 1, 0, 1, 2, 1]}.get(kind, [4] * 10)
    options = {
        "tree": {"mask": model.tree([-1, 0, 0, 2])[0], "sink_logits": normal(3, 4), "softcap": 3},
        "wide mask": {"mask": normal(4, 4, 300) > -1},
        "not causal": {"causal": False},
    }.get(kind, {})
    q, k, v = normal(1, sum(counts), 4, 32), *normal(2, 2, sum(counts), 2, 32)
    given = {name: x[None, None] if name == "mask" else x for name, x in options.items()}
    if kind == "packed":
        out, lse = batch.attend(0, q, k=k, v=v, counts=counts, return_lse=True)
    else:
        padded = (x.reshape(10, -1, *x.shape[1:]) for x in (q, k, v))
        out, lse = batch.attend(
            0, next(padded), k=next(padded), v=next(padded), return_lse=True, **given
        )
    out, lse = out.reshape(q.shape), lse.reshape(q.shape[:2])
    for seq, stop, count in zip(batch, np.cumsum(counts), counts, strict=True):
        own = slice(stop - count, stop)
        expected = model.attention_over_stored(cache, seq, 0, q[own], **options)
        model.assert_close((out[own], lse[own]), expected, model.tolerance(format))


def test_a_batch_that_does_not_fit_changes_no_sequence():
    cache, batch = ragged([16, 16, 16], memory_limit=5 * 4096)
    before = [contents(seq, 1) for seq in batch]
    with pytest.raises(kvx.CacheFullError):
        batch.append(0, *normal(1, 2, 3, 1, 2, 32))
    assert [contents(seq, 1) for seq in batch] == before and cache.stats().used_blocks == 3


@pytest.mark.parametrize("kept", [10, 7])
def test_forks_that_fill_the_cache_exactly(kept):
    cache, batch = ragged([10], memory_limit=3 * 4096)
    batch = cache.batch([batch[0], batch[0].fork(), batch[0].fork()])
    for seq in batch:
        seq.truncate(kept)
    k = normal(1, 3, 1, 2, 32).astype("f2")
    batch.append(0, k, k)
    assert all(np.array_equal(seq.read(0, kept)[0], k[i]) for i, seq in enumerate(batch))


def test_reorder_moves_no_data_and_checks_every_index_first():
    cache, batch = ragged([10, 20, 40])
    before = [contents(seq, 1) for seq in batch]
    for indices, error in ([1, 0, 3], IndexError), ([1, 0, -1], IndexError), ([0], ValueError):
        with pytest.raises(error, match="reorder: indices"):
            batch.reorder(indices)
    batch.reorder(np.array([2, 0, 2]))
    assert [contents(seq, 1) for seq in batch] == [before[2], before[0], before[2]]
    assert cache.stats().used_blocks == 4
