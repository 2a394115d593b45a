"""Whatever no sequence uses can be evicted, however it was published."""

import warnings

import kvx
import numpy as np
import pytest
from support.caches import filled, step

BLOCK_BYTES = 16 * 2 * 32 * 2 * 2


@pytest.mark.conformance
@pytest.mark.parametrize("options", [{}, {"format": "int4"}, {"window": [None, 20]}], ids=str)
@pytest.mark.parametrize("salts, offsets", [("abc", [0]), ("a", [0, 500]), ("ab", [0, 500])])
def test_blocks_that_several_prefixes_hold_are_evicted(salts, offsets, options):
    cache = kvx.Cache(2, 2, 32, memory_limit=24 * BLOCK_BYTES, **options)
    for request in range(12):
        with cache.sequence() as seq:
            step(cache, seq, 64, seed=request)
            for salt in salts:
                for first in offsets:
                    seq.publish([request + first] * 64, salt=salt)
    assert all(len(cache.match([11] * 65, salt=salt)) == 64 for salt in salts)
    cache.release_memory()
    stats = cache.stats()
    assert stats.used_bytes == stats.exact_bytes == stats.prefix_blocks == 0


def test_a_block_stays_while_a_sequence_uses_it_under_any_salt():
    cache, seq = filled(64)
    for salt in "ab":
        seq.publish(range(64), salt=salt)
    seq.free()
    in_use = cache.match(range(40), salt="a")
    cache.release_memory()
    assert len(cache.match(range(65), salt="b")) == len(in_use) == 32


def test_a_window_moves_on_at_the_limit_under_two_salts():
    cache, seq = filled(96, window=16, max_rollback=0, memory_limit=6 * BLOCK_BYTES)
    for salt in "ab":
        seq.publish(range(96), salt=salt)
    step(cache, seq, 1, seed=1)
    assert len(seq) == 97


def test_the_index_forgets_its_oldest_salts_before_it_outgrows_the_limit():
    cache, seq = filled(4000, heads=1, dim=8, block_size=1, memory_limit="1MiB")
    for tenant in range(20):
        seq.publish(range(4000), salt=str(tenant))
    assert len(cache.match(range(4001), salt="0")) == 0
    assert len(cache.match(range(4001), salt="19")) == 4000


@pytest.mark.parametrize("call", ["fork", "match"])
def test_bookkeeping_past_the_limit_warns_once_and_only_blocks_are_refused(call):
    cache, seq = filled(8000, heads=1, dim=32, block_size=2, memory_limit=8100 * 128)
    ids = np.arange(8001)
    seq.publish(ids[:-1])
    with pytest.warns(RuntimeWarning, match="memory_limit for the bookkeeping") as caught:
        others = [seq.fork() if call == "fork" else cache.match(ids) for _ in range(400)]
        step(cache, seq, 100, seed=1)
    assert len(caught) == 1 and all(len(other) == 8000 for other in others)
    with pytest.raises(kvx.CacheFullError, match="needs 256 "):
        step(cache, seq, 1, seed=2)


def test_the_handles_of_freed_sequences_are_not_charged():
    cache = kvx.Cache(32, 1, 64, format="int4", memory_limit="1MiB")
    rows, handles = np.ones((16, 1, 64), "f"), []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(4000):
            handles.append(seq := cache.sequence())
            seq.append(0, rows, rows)
            seq.free()
