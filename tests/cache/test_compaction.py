"""Blocks that slide together, so that pages and spill files can be given back."""

import os
import sys

import kvx
import numpy as np
import pytest
from support.caches import filled, step
from support.model import contents, normal
from support.programs import run_python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
MIB = 2**20


def interleaved(cache, count, turns, dim=32):
    """Returns sequences that have taken their blocks in turn."""
    sequences = [cache.sequence() for _ in range(count)]
    for turn in range(turns):
        for layer in range(cache.layers):
            rows = normal([turn, layer], 2, count, cache.block_size, 2, dim)
            cache.batch(sequences).append(layer, *rows)
    return sequences


def file_bytes(folder):
    paths = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    spilled = [path for path in paths if os.path.realpath(path).startswith(f"{folder}/")]
    return sum(os.stat(path).st_size for path in spilled)


def everything(cache, seq):
    """All that a caller can see of a sequence, with its copies and its anchors."""
    q = normal(0, 1, 4, 32)
    parts = [seq.read_anchors(0)]
    for layer in range(cache.layers):
        parts += [*seq.read(layer, exact=True), seq.attend(layer, q)]
    return [np.asarray(part).tobytes() for part in parts]


def test_pages_that_free_blocks_share_count_as_resident_until_they_are_gone():
    cache = kvx.Cache(4, 2, 32, format="int8")
    sequences = interleaved(cache, 16, 200)
    full = cache.stats().resident_bytes
    del sequences[1::2], sequences[1::2]
    assert cache.stats().used_bytes == full // 4
    assert cache.stats().resident_bytes > 0.99 * full
    assert cache.release_memory() > 0.74 * full
    assert cache.stats().resident_bytes == full // 4


def test_sequences_forks_and_prefixes_follow_their_blocks():
    options = {"format": "int4", "window": [None, 5000, None], "sparse": True}
    cache = kvx.Cache(3, 2, 32, exact_tokens=(20, 100), **options)
    sequences = interleaved(cache, 24, 20)[1::2]
    sequences[0].publish(range(320))
    sequences.append(sequences[3].fork())
    sequences[-1].truncate(301)
    before = [everything(cache, seq) for seq in sequences]
    matched = everything(cache, cache.match(range(100)))
    generation, used_blocks = cache.generation, cache.stats().used_blocks

    cache.release_memory()
    assert cache.generation != generation and cache.stats().used_blocks == used_blocks
    assert max(np.max(seq.block_table(0)) for seq in sequences) == used_blocks // 2 - 1
    # New tokens take the blocks that the old ones have left.
    others = interleaved(cache, 12, 20)
    step(cache, sequences[-1], 5, seed=1)
    sequences[-1].free()
    assert [everything(cache, seq) for seq in sequences[:-1]] == before[:-1]
    del sequences, others
    assert everything(cache, cache.match(range(100))) == matched


def test_a_view_stays_put_and_a_contiguous_sequence_stays_so():
    cache = kvx.Cache(2, 2, 32)
    below = interleaved(cache, 4, 100)
    step(cache, viewed := cache.sequence(), 100, seed=1)
    above = interleaved(cache, 4, 100)
    step(cache, lone := cache.sequence(), 1000, seed=2)
    keys, table = np.asarray(viewed.view(0)[0]), np.array(viewed.block_table(0))
    expected, lone_keys = keys.copy(), np.asarray(lone.read(0)[0])
    first_block = np.asarray(lone.block_table(0))[0]
    del below[::2], above[::2]
    cache.release_memory()
    assert np.asarray(lone.block_table(0))[0] == first_block - 200
    np.testing.assert_array_equal(viewed.block_table(0), table)
    np.testing.assert_array_equal(lone.view(0)[0], lone_keys)
    interleaved(cache, 4, 100)
    np.testing.assert_array_equal(keys, expected)


@on_linux
@pytest.mark.parametrize("edit", ["free", "truncate", "keep"])
def test_spill_files_shrink_when_tokens_go(edit, tmp_path):
    cache, first = filled(1500, heads=8, dim=64, memory_limit=0, spill_dir=tmp_path)
    step(cache, last := cache.sequence(), 100, seed=1)
    held = contents(last, 1)
    assert file_bytes(tmp_path) > 3 * MIB
    edits = {"free": [], "truncate": [20], "keep": [range(0, 1500, 75)]}
    getattr(first, edit)(*edits[edit])
    assert file_bytes(tmp_path) < 1.5 * cache.stats().spilled_bytes
    cache.release_memory()
    assert file_bytes(tmp_path) == cache.stats().spilled_bytes
    step(cache, first := cache.sequence(), 200, seed=2)
    assert contents(last, 1) == held


@on_linux
def test_files_keep_reserved_room_and_the_blocks_of_a_view(tmp_path):
    cache, first = filled(2000, heads=8, dim=64, memory_limit=0, spill_dir=tmp_path)
    step(cache, last := cache.sequence(), 96, seed=1)
    keys = np.asarray(last.view(0)[0])
    expected = keys.copy()
    first.free()
    np.testing.assert_array_equal(keys, expected)
    assert file_bytes(tmp_path) > 4e6
    del keys
    assert file_bytes(tmp_path) > 4e6
    cache.stats()
    assert file_bytes(tmp_path) < 3e5
    cache.reserve(2000)
    step(cache, last, 1900, seed=2)
    last.truncate(96)
    assert file_bytes(tmp_path) > 4e6


@pytest.mark.parametrize("call", ["stats", "release_memory", "append"])
def test_a_dropped_sequence_leaves_moving_blocks_to_the_next_call(call, tmp_path):
    cache, first = filled(2000, heads=8, dim=64, memory_limit=0, spill_dir=tmp_path)
    step(cache, last := cache.sequence(), 90, seed=1)
    table = np.asarray(last.block_table(0))
    del first
    assert table[0] == np.asarray(last.block_table(0))[0] == 125
    if call == "append":
        step(cache, last, 1, seed=2)
    else:
        getattr(cache, call)()
    assert np.asarray(last.block_table(0))[0] == 0


@pytest.mark.parametrize("plane", ["keys", "value_scales"])
@pytest.mark.parametrize("spills", [False, True])
def test_no_block_moves_while_a_plane_is_held(spills, plane, tmp_path):
    options = {"memory_limit": 0, "spill_dir": tmp_path} if spills else {}
    cache = kvx.Cache(4, 2, 32, format="int8", **options)
    *others, last = interleaved(cache, 4, 200)
    held, table = np.asarray(getattr(cache.buffers(1), plane)), np.array(last.block_table(0))
    for seq in others:
        seq.free()
    cache.release_memory()
    np.testing.assert_array_equal(last.block_table(0), table)
    del held
    cache.release_memory()
    np.testing.assert_array_equal(last.block_table(0), range(200))


@on_linux
def test_the_files_of_exact_copies_shrink_too(tmp_path):
    cache, seq = filled(3000, heads=8, dim=128, format="int4", memory_limit=0, spill_dir=tmp_path)
    assert file_bytes(tmp_path) > 3000 * 4096
    step(cache, seq, 1, seed=1)
    assert file_bytes(tmp_path) < 1.2 * (cache.stats().spilled_bytes + cache.stats().exact_bytes)


def test_a_forked_child_moves_nothing_in_its_parents_files(tmp_path):
    run_python(f"""
        import kvx, numpy as np, os
        cache = kvx.Cache(1, 8, 64, memory_limit=0, spill_dir={str(tmp_path)!r})
        first, last, x = cache.sequence(), cache.sequence(), np.ones((2000, 8, 64), "f")
        first.append(0, x, x)
        last.append(0, 2 * x[:20], 2 * x[:20])
        if os.fork() == 0:
            first.free()
            os._exit(0)
        os.wait()
        assert (np.asarray(first.read(0)[0]) == 1).all()
    """)
