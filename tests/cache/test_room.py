"""What still fits: `available_tokens`, and the fields of CacheFullError."""

import contextlib
import pickle

import kvx
import numpy as np
import pytest

pytestmark = pytest.mark.conformance


def grow(seq, count, layers=2):
    tokens = np.ones((count, 1, 32), "f")
    for layer in range(layers):
        seq.append(layer, tokens, tokens)


@pytest.mark.parametrize(
    "options", [{}, {"window": [None, 20]}, {"format": "kv4"}, {"sparse": True, "block_size": 8}]
)
@pytest.mark.parametrize("seed", range(3))
def test_exactly_the_available_tokens_fit_after_any_history(options, seed):
    rng = np.random.default_rng(seed)
    cache = kvx.Cache(2, 1, 32, memory_limit=60_000, **options)
    live = []
    for turn in range(60):
        action, count = rng.integers(6) if live else 0, int(rng.integers(1, 70))
        seq = live[rng.integers(len(live))] if live else None
        with contextlib.suppress(kvx.CacheFullError):
            if action == 0:
                live.append(cache.match(range(count), salt=str(turn % 2)))
            elif action in (1, 2):
                grow(seq, count)
                seq.publish(range(len(seq)), salt=str(turn % 2))
            elif action == 3:
                live.append(seq.fork())
            else:
                live.remove(seq)
                seq.free()
        if turn % 6 == 5:  # This evicts, so the turns between let prefixes gather.
            available = cache.stats().available_tokens
            with cache.sequence() as probe:
                with pytest.raises(kvx.CacheFullError) as raised:
                    grow(probe, available + 1)
                assert 0 <= raised.value.available_bytes < raised.value.needed_bytes
                grow(probe, available)
                assert cache.stats().available_tokens == 0


def test_prefixes_count_as_room_until_a_sequence_uses_them():
    cache = kvx.Cache(2, 1, 32, memory_limit=10 * 4096 + 5)
    with cache.sequence() as seq:
        grow(seq, 64)
        seq.publish(range(64))
        assert cache.stats().available_tokens == 96
    assert (cache.stats().available_tokens, cache.stats().used_bytes) == (160, 4 * 4096)
    held = cache.match(range(40))
    assert cache.stats().available_tokens == 128

    with pytest.raises(kvx.CacheFullError) as raised:
        grow(held, 200)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.needed_bytes, error.available_bytes) == (13 * 4096, 8 * 4096 + 5)


def test_there_is_no_figure_without_a_limit(tmp_path):
    assert kvx.Cache(1, 1, 32).stats().available_tokens is None
    assert kvx.Cache(1, 1, 32, memory_limit=0, spill_dir=tmp_path).stats().available_tokens is None
    with pytest.raises(kvx.CacheFullError) as raised:
        kvx.Cache(1, 1, 32).reserve(2**40)
    assert (raised.value.needed_bytes, raised.value.available_bytes) == (2**47, None)
    assert kvx.CacheFullError("made by hand").needed_bytes is None
