"""Paging: forks, rollback, views, growth and the memory limit."""

import copy
import gc

import kvx
import numpy as np
import pytest
from support import model
from support.caches import filled, step
from support.capsules import address
from support.model import FORMATS, contents, normal

pytestmark = pytest.mark.conformance

BLOCK_BYTES = 16 * 2 * 32 * 2 * 2  # of `filled`, for each layer


def test_a_step_counts_once_every_layer_has_it():
    cache, seq = filled(10, layers=3)
    x = normal(1, 30, 2, 32)
    seq.append(1, x, x)
    assert (len(seq), [seq.length(layer) for layer in range(3)]) == (10, [10, 40, 10])
    model.check_attend(cache, seq, 1, normal(2, 30, 2, 32))
    model.check_attend(cache, seq, 0, normal(2, 1, 2, 32))
    with pytest.raises(ValueError, match=r"mid-step: layer 1 holds 40.*truncate\(10\)"):
        seq.fork()


def test_truncate_undoes_an_interrupted_step():
    cache, seq = filled(20, layers=30, format="int8")
    before, used = contents(seq, 30), cache.stats().used_bytes
    for layer in range(3):
        seq.append(layer, *normal(1, 2, 50, 2, 32))
    seq.truncate(len(seq))
    assert contents(seq, 30) == before and cache.stats().used_bytes == used
    step(cache, seq.fork(), 5, seed=1)


@pytest.mark.parametrize("format", FORMATS)
def test_edits_never_change_a_kept_bit(format):
    cache, seq = filled(40, layers=2, format=format)
    before = contents(seq, 2)
    beams = cache.batch([seq, seq.fork(), copy.deepcopy(seq)])
    for index, beam in enumerate(beams):
        step(cache, beam, 3, seed=index + 1)
    third = contents(beams[2], 2)
    beams.reorder([2, 0, 2])
    assert contents(beams[0], 2) == contents(beams[2], 2) == third
    for beam in beams:
        beam.truncate(40)
        step(cache, beam, 1, seed=9)
        beam.truncate(40)
        assert contents(beam, 2) == before


def test_forks_share_blocks_and_copy_only_the_one_they_write():
    cache, seq = filled(100)
    forks = [seq.fork() for _ in range(5)]
    assert cache.stats().used_blocks == 7
    for index, fork in enumerate([seq, *forks]):
        step(cache, fork, 1, seed=index + 1)
    assert cache.stats().used_blocks == 7 + 5
    assert len({contents(fork, 1)[0] for fork in forks}) == 5


def test_sequences_free_themselves():
    cache, seq = filled(40)
    with seq.fork() as fork:
        step(cache, fork, 40, seed=1)
    assert (cache.stats().used_blocks, cache.stats().sequences) == (3, 1)
    fork.free()
    for use in len, kvx.Sequence.fork, lambda s: s.read(0), lambda s: step(cache, s, 1, 0):
        with pytest.raises(ValueError, match="was freed"):
            use(fork)
    del seq
    assert (cache.stats().used_bytes, cache.stats().sequences) == (0, 0)


def test_read_takes_a_range_and_a_dtype(device):
    _, seq = filled(50, format="float32")
    k, v = seq.read(0, 15, 35)
    assert isinstance(k, kvx.Array) and (k.shape, k.dtype, k.device) == (
        (20, 2, 32),
        "float32",
        device,
    )
    np.testing.assert_array_equal(v, normal([0, 0, 1], 50, 2, 32)[15:35])
    for dtype in "float16", "FP16", np.float16, np.dtype("f2"):
        np.testing.assert_array_equal(seq.read(0, 15, 35, dtype=dtype)[0], np.asarray(k, "f2"))
    like = seq.read(0, like=np.zeros(1, "f2"))[0]
    assert isinstance(like, np.ndarray) and like.dtype == "f2"


@pytest.mark.parametrize("format", model.PLAIN_FORMATS)
def test_a_view_is_the_stored_memory_and_never_changes(format):
    cache, seq = filled(20, format=format)
    cache.reserve(100)
    view = seq.view(0)[0]
    assert address(view) == address(cache.buffers(0).keys)
    assert cache.device.startswith("cuda") or not np.asarray(view).flags.writeable
    before = np.asarray(seq.read(0)[0])
    seq.truncate(3)
    step(cache, seq, 17, seed=1)
    np.testing.assert_array_equal(np.asarray(view).astype("f"), before)
    step(cache, seq, 5000, seed=2)
    seq.free()
    assert cache.stats().used_blocks == 2
    cache.clear()
    step(cache, other := cache.sequence(), 40, seed=3)
    np.testing.assert_array_equal(np.asarray(view).astype("f"), before)
    del view
    assert cache.stats().used_blocks == 3 and len(other) == 40


def test_a_lone_sequence_can_be_viewed_at_every_step():
    cache, seq = filled(0, layers=2, format="float32")
    x, views = normal(0, 70, 2, 32), []
    for token in range(70):
        for layer in range(2):
            seq.append(layer, x[token : token + 1], x[token : token + 1])
            views.append(seq.view(layer)[1])
    assert all(np.array_equal(view, x[: view.shape[0]]) for view in views)
    assert cache.stats().used_blocks == 5


def test_view_says_why_it_cannot():
    with pytest.raises(ValueError, match=r"values are q8_0.*Use read"):
        filled(5, value_format="q8_0")[1].view(0)
    with pytest.raises(ValueError, match="keys are rotated float16"):
        filled(5, rotate=True)[1].view(0)
    cache, seq = filled(16)
    step(cache, other := cache.sequence(), 1, seed=1)
    step(cache, seq, 1, seed=2)
    with pytest.raises(ValueError, match="not contiguous from token 16"):
        seq.view(0)
    assert other.view(0)[0].shape == (1, 2, 32) and filled(0)[1].view(0)[0].shape == (0, 2, 32)


def test_buffers_are_live_until_the_generation_changes_and_safe_after(device):
    cache, seq = filled(3, format="float32")
    keys, table = cache.buffers(0).keys, np.asarray(seq.block_table(0))
    generation = cache.generation
    step(cache, seq, 5, seed=1)
    assert cache.generation == generation
    if device == "cuda:0":
        kvx.cuda.synchronize()  # the step ran in another stream
    np.testing.assert_array_equal(np.asarray(keys)[:8], seq.read(0)[0])
    before = np.asarray(keys).copy()
    step(cache, seq, 9000, seed=2)
    assert cache.generation != generation
    np.testing.assert_array_equal(np.asarray(seq.read(0)[0])[:8], before[:8])
    del cache, seq
    gc.collect()
    # A CUDA plane grows in place, so its later slots stay live.
    assert np.array_equal(np.asarray(keys)[:8], before[:8])
    assert device == "cuda:0" or np.array_equal(keys, before)
    assert table.tolist() == [0] and not table.flags.writeable


def test_reserve_keeps_the_planes_in_place_and_uses_no_memory():
    cache, seq = filled(16)
    cache.reserve(1000)
    assert cache.stats().resident_bytes == BLOCK_BYTES
    assert cache.stats().reserved_bytes >= 1016 * BLOCK_BYTES / 16
    keys = cache.buffers(0).keys
    step(cache, seq, 1000, seed=1)
    assert address(keys) == address(cache.buffers(0).keys)


def test_clear_empties_everything():
    cache, seq = filled(100)
    cache.clear()
    assert cache.stats() == kvx.Stats(0, 0, 0, 0, 0, sequences=1) and len(seq) == 0
    step(cache, seq, 7, seed=1)
    model.check_attend(cache, seq, 0, normal(1, 1, 2, 32))


def test_freed_pages_go_back_without_touching_their_neighbours():
    cache, before = filled(5, 3, 100, format="int8", block_size=5)
    step(cache, large := cache.sequence(), 20_001, seed=1)
    step(cache, after := cache.sequence(), 5, seed=2)
    held = contents(before, 1), contents(after, 1)
    large.free()
    assert cache.stats().resident_bytes == cache.stats().used_bytes
    assert (contents(before, 1), contents(after, 1)) == held


def test_the_limit_is_met_exactly_and_only_before_a_step():
    cache, seq = filled(40, layers=2, memory_limit=4 * 2 * BLOCK_BYTES)
    before = contents(seq, 2)
    x = normal(1, 25, 2, 32)
    for call in lambda: seq.append(1, x, x), lambda: seq.attend(0, x, k=x, v=x):
        with pytest.raises(kvx.CacheFullError, match="memory_limit is 32 KiB"):
            call()
        assert contents(seq, 2) == before and cache.stats().used_blocks == 3
    step(cache, seq, 24, seed=1)
    assert cache.stats().used_bytes == cache.stats().reserved_bytes == 8 * BLOCK_BYTES
    with pytest.raises(MemoryError):
        cache.reserve(1)


def test_a_copy_on_write_counts_against_the_limit():
    cache, seq = filled(30, memory_limit=2 * BLOCK_BYTES)
    fork, before = seq.fork(), contents(seq, 1)
    fork.truncate(20)
    with pytest.raises(kvx.CacheFullError):
        step(cache, fork, 1, seed=1)
    assert contents(seq, 1) == before and len(fork) == 20
    seq.free()
    step(cache, fork, 1, seed=1)


def test_more_than_the_machine_has_is_refused_at_once():
    cache, seq = filled(5, 64, 1024, layers=64)
    huge = np.broadcast_to(np.float32(0), (2**30, 64, 1024))
    for call in lambda: seq.append(0, huge, huge), lambda: cache.reserve(2**62):
        with pytest.raises(kvx.CacheFullError, match="the device has room for"):
            call()
    assert len(seq) == 5


@pytest.mark.cpu_only("Metal may keep all of those buffers in memory")
def test_offsets_past_4_gib():
    # Blocks of 1 GiB. Only the pages that hold a token are ever touched in the last.
    cache = kvx.Cache(
        1, 8, 2048, key_format="float32", value_format="fp8", value_dim=1, block_size=2**14
    )
    k, v = normal(0, 3, 8, 2048), normal(1, 3, 8, 1)
    sequences = [cache.sequence() for _ in range(5)]
    for seq in sequences[:-1]:
        seq.append(0, k[:1] * 0, v[:1])
    sequences[-1].append(0, k, v)
    assert model.slots(cache, sequences[-1], 0)[0] * 8 * 2048 * 4 >= 2**32
    np.testing.assert_array_equal(sequences[-1].read(0)[0], k)
    for group in 1, 16:
        model.check_attend(cache, sequences[-1], 0, normal(2, 1, 8 * group, 2048))
