"""accept, keep, and writing in place."""

import kvx
import numpy as np
import pytest
from support import model
from support.caches import filled, quantized, step
from support.model import ROW_FORMATS, contents, normal

pytestmark = pytest.mark.conformance


def codes(seq, layer=0):
    return [
        np.asarray(x).view(np.uint8).reshape(x.shape[0], -1) for x in seq.read_codes(layer) if x
    ]


@pytest.mark.parametrize("format", ROW_FORMATS)
@pytest.mark.parametrize("shared", [False, True])
def test_accept_and_keep_move_codes_and_scales_together(format, shared):
    cache, seq = filled(40, layers=2, format=format)
    other, before = seq.fork() if shared else None, codes(seq, 1)
    whole = contents(seq, 2)
    seq.accept(12, [0, 3, 4, 11])
    kept = np.array([*range(28), 28, 31, 32, 39])
    assert all(map(np.array_equal, codes(seq, 1), (x[kept] for x in before)))
    seq.keep(np.arange(1, 32, 3))
    assert all(map(np.array_equal, codes(seq, 1), (x[kept[1::3]] for x in before)))
    assert cache.stats().used_blocks == (4 if shared else 1)
    assert other is None or contents(other, 2) == whole


def test_position_survives_eviction():
    cache, seq = filled(20)
    seq.keep([0, 1, 15, 16, 17])
    assert (len(seq), seq.position) == (5, 20)
    step(cache, seq, 6, seed=1)
    seq.accept(6, [0, 2])
    assert (len(seq), seq.position, seq.fork().position) == (7, 22, 22)
    for length, position in (6, 21), (5, 20), (3, 16), (1, 1):
        seq.truncate(length)
        assert seq.position == position
    seq.keep([])
    assert (len(seq), seq.position) == (0, 1)
    seq.truncate(len(seq))
    assert seq.position == 1
    step(cache, seq, 10, seed=2)
    seq.keep([0, 1, 8, 9])
    seq.accept(4, range(4))
    assert seq.position == 11
    seq.truncate(0)
    assert seq.position == 0


def test_the_last_holder_of_a_block_accepts_in_place():
    cache, seq = filled(10, memory_limit=2 * 4096)
    batch, keys = cache.batch([seq, seq.fork()]), np.asarray(seq.read(0)[0])
    batch.accept(kvx.from_dlpack(np.array([4, 4])), [[1], [2]])
    assert np.array_equal([own.read(0, 6)[0] for own in batch], [keys[7:8], keys[8:9]])


def test_eviction_needs_no_room():
    cache, seq = filled(64, memory_limit=4 * 4096)
    seq.keep(range(0, 64, 2))
    assert cache.stats().used_blocks == 2


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda b: b.accept(4, [[1], [4]]), IndexError, "indices holds 4 but there are 4 drafted"),
        (lambda b: b.accept(4, [[1], [-1]]), IndexError, "indices holds -1"),
        (lambda b: b.accept(4, [[1], [2, 1]]), ValueError, "has 1 after 2, but must increase"),
        (lambda b: b.accept([4, 21], [[1], []]), ValueError, "drafted is 21 .* from 0 to 20"),
        (lambda b: b.accept([4], [[1], []]), ValueError, "drafted has 1 entries"),
        (lambda b: b.accept(4, [0, 1]), TypeError, r"indices\[0\] is 0 but must be a list"),
        (lambda b: b.keep([[1], [3, 3]]), ValueError, "has 3 after 3"),
        (lambda b: b.keep([[1]]), ValueError, "indices has 1 entries"),
        (lambda b: b[0].keep(np.ones(20, bool)), TypeError, "indices is True but must be an int"),
        (lambda b: b.keep([[1, 19], [2, 19]]), kvx.CacheFullError, "memory_limit"),
        (lambda b: b[0].write(0, 3, *normal(0, 2, 1, 2, 32)), kvx.CacheFullError, "memory_limit"),
        (lambda b: b[0].write(0, 19, *normal(0, 2, 2, 2, 32)), IndexError, "stop is 21"),
        (lambda b: b[0].write(0, 0, normal(0, 2, 2, 32), normal(0, 1, 2, 32)), ValueError, "v has"),
        (
            lambda b: b[0].write_codes(0, 0, *b[0].read_codes(0)[:2]),
            ValueError,
            "scales is missing",
        ),
        (lambda b: b[0].write_codes(0, 0, *b[0].read(0)), TypeError, "float32 but layer 0 stores"),
    ],
)
def test_a_bad_edit_changes_no_sequence(edit, error, message):
    cache, seq = filled(20, format="int8", memory_limit=2 * 16 * 4 * 36)
    batch, before = cache.batch([seq, seq.fork()]), contents(seq, 1)
    with pytest.raises(error, match=message):
        edit(batch)
    assert contents(batch[0], 1) == contents(batch[1], 1) == before


def test_edits_are_refused_in_mid_step():
    _, seq = filled(5, layers=2)
    seq.append(0, *normal(0, 2, 1, 2, 32))
    for edit in lambda: seq.accept(1, [0]), lambda: seq.keep([0]):
        with pytest.raises(ValueError, match="mid-step"):
            edit()


@pytest.mark.parametrize("format", ROW_FORMATS)
def test_writing_values_and_codes_leaves_forks_alone(format):
    _, seq = filled(40, layers=2, format=format)
    fork, before = seq.fork(), contents(seq, 2)
    k, v = normal(5, 2, 10, 2, 32)
    seq.write(1, 12, k, v)
    expected = np.array(fork.read(1))
    expected[:, 12:22] = quantized(k, v, format=format)
    assert np.array_equal(seq.read(1), expected) and contents(seq, 1) == before[:2]
    assert contents(fork, 2) == before
    strided = [x if x is None else np.asfortranarray(x) for x in fork.read_codes(1, 10, 30)]
    seq.write_codes(1, 10, *strided)
    assert contents(seq, 2) == before


def test_writing_from_the_planes_themselves():
    cache, seq = filled(40, format="float32")
    before, buffers = np.array(seq.read(0)), cache.buffers(0)
    seq.write(0, 1, np.asarray(buffers.keys)[:39], np.asarray(buffers.values)[:39])
    np.testing.assert_array_equal(seq.read(0, 1), before[:, :39])
    backwards = np.asarray(buffers.keys)[:40][::-1]
    expected = backwards.copy()
    seq.truncate(0)
    seq.append(0, backwards, backwards)
    np.testing.assert_array_equal(seq.read(0), [expected, expected])


def test_a_tree_verifies_as_each_of_its_paths_would(isa):
    _, seq = filled(30, format="float32")
    mask, _ = model.tree([-1, 0, 0, 1, 2, 2, 5])
    q, k, v = normal(1, 3, 7, 2, 32)
    together = seq.fork().attend(0, q, k=k, v=v, mask=mask)
    for path in mask:
        alone = seq.fork().attend(0, q[path], k=k[path], v=v[path])
        np.testing.assert_allclose(together[path], alone, atol=1e-6)


def test_overwriting_shared_blocks_keeps_resident_memory_within_the_limit():
    block_bytes = 16 * 2 * 32 * 2 * 2
    limit = 8 * block_bytes
    cache = kvx.Cache(2, 2, 32, window=[1000, None], memory_limit=limit)
    seq = cache.sequence()
    step(cache, seq, 64, seed=0)
    seq.truncate(48)  # Each layer group is left with an idle block.
    fork = seq.fork()
    k, v = normal(1, 2, 32, 2, 32)
    fork.write(1, 0, k, v)  # Layer 1 copies two blocks, so the other's idle one has to go.
    assert cache.stats().used_bytes == limit
    assert cache.stats().resident_bytes == limit
