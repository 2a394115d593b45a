"""Sliding windows and sink tokens."""

import kvx
import numpy as np
import pytest
from support import model
from support.caches import filled, quantized, step
from support.model import normal

pytestmark = pytest.mark.conformance


@pytest.mark.parametrize("format", ["float32", "int8"])
@pytest.mark.parametrize(("window", "sinks"), [(1, 0), (20, 0), (20, 4), (100, 70), (600, 3)])
@pytest.mark.parametrize("masked", [False, True])
def test_chunks_of_any_size_see_the_window_and_the_sinks(isa, format, window, sinks, masked):
    rule = {"window": window, "sink_tokens": sinks}
    cache, seq = filled(0, format=format, max_rollback=5, **rule)
    q, (k, v) = normal(0, 1000, 4, 32), normal(1, 2, 1000, 2, 32)
    stored, start = quantized(k, v, format=format), 0
    for count in 300, 1, 3, 500, 1, 40, 150, 1, 4:
        own = slice(start, start := start + count)
        mask = normal(start, count, start) > -0.5 if masked else None
        results = seq.attend(0, q[own], k=k[own], v=v[own], mask=mask, return_lse=True)
        expected = model.attention(q[own], *(x[:start] for x in stored), mask=mask, **rule)
        model.assert_close(results, expected, model.tolerance(format))
        model.poison_free_slots(cache, [seq], 0)


@pytest.mark.cpu_only("a GPU has no thread setting")
def test_results_do_not_depend_on_the_threads():
    _, seq = filled(900, window=130, sink_tokens=3)
    results = []
    for threads in 1, 7:
        kvx.set_num_threads(threads)
        results.append(seq.attend(0, normal(0, 200, 2, 32)))
    assert np.array_equal(*results)


def test_memory_stays_flat_within_a_tight_limit(device):
    # One block of sinks, and five for the window, the rollback and the ends of both.
    cache, seq = filled(0, window=40, sink_tokens=4, max_rollback=20, memory_limit=6 * 4096)
    x = normal(0, 1, 2, 32)
    tokens = 5000 if device == "cpu" else 500
    for _ in range(tokens):
        seq.append(0, x, x)
    assert len(seq) == seq.position == tokens and cache.stats().reserved_bytes == 6 * 4096
    table = np.asarray(seq.block_table(0))
    assert len(table) == -(-tokens // 16) and (table >= 0).sum() == cache.stats().used_blocks


def test_only_windowed_layers_free_their_blocks():
    cache, seq = filled(0, layers=3, window=[16, None, 16], max_rollback=0)
    for turn in range(20):
        step(cache, seq, 16, seed=turn)
    assert cache.stats().used_bytes == (2 + 20 + 2) * 4096
    assert seq.read(1)[0].shape[0] == 320 and seq.view(1)[0].shape[0] == 320
    with pytest.raises(IndexError, match=r"token 0 has left the window of layer 0.*from 288 on"):
        seq.read(0)
    with pytest.raises(IndexError, match="token 5 has left the window"):
        seq.keep([5, 319])
    with pytest.raises(ValueError, match="Use read from token 288 on"):
        seq.view(0)
    with pytest.raises(ValueError, match="needs tokens that the window has freed"):
        seq.attend(0, normal(0, 18, 2, 32))


@pytest.mark.parametrize("chunk", [1, 100])
@pytest.mark.parametrize("block_size", [1, 16, 256])
def test_rolling_back_too_far_says_how_far_it_can_go(chunk, block_size):
    _, seq = filled(0, window=16, block_size=block_size, format="float32")
    x = normal(0, 100, 2, 32)
    for start in range(0, 100, chunk):
        seq.append(0, x[start : start + chunk], x[start : start + chunk])
    with pytest.raises(ValueError, match=r"can go back to 36 at most.*max_rollback, which is 64"):
        seq.truncate(10)
    seq.truncate(36)
    expected, _ = model.attention(x[35:36], x[:36], x[:36], window=16)
    model.assert_close([seq.attend(0, x[35:36])], [expected], 2e-5)
    seq.truncate(0)


def test_the_latest_step_can_always_be_undone():
    cache, seq = filled(100, layers=2, window=8, max_rollback=0)
    step(cache, seq, 1, seed=1)
    before = seq.attend(0, q := normal(0, 1, 2, 32))
    for layers in [0], [0, 1]:
        for layer in layers:
            seq.append(layer, *normal(2, 2, 200, 2, 32))
        seq.truncate(101)
        assert np.array_equal(seq.attend(0, q), before)


def test_undoing_a_long_step_gives_the_earlier_reach_back():
    cache, seq = filled(200, window=16, block_size=1)
    step(cache, seq, 100, seed=1)
    seq.accept(100, [0, 5])
    with pytest.raises(ValueError, match="can go back to 136"):
        seq.truncate(135)
    seq.truncate(136)
    assert np.isfinite(seq.attend(0, normal(0, 1, 2, 32))).all()


def test_positions_are_rope_positions_after_an_eviction():
    _, seq = filled(20, window=6)
    kept, q = [0, 1, 2, 3, 16, 17, 18, 19], normal(0, 8, 2, 32)
    seq.keep(kept)
    np.testing.assert_array_equal(seq.attend(0, q, positions=kept), seq.attend(0, q))
    with pytest.raises(ValueError, match=r"positions holds 4.*Count from seq\.position"):
        seq.attend(0, q, positions=range(8))


@pytest.mark.parametrize("group", [1, 8])
def test_a_tree_on_a_window_goes_by_positions(isa, group):
    _, seq = filled(60, window=3, sink_tokens=1, format="float32")
    seq.keep([0, *range(30, 60)])
    mask, depths = model.tree([-1, 0, 0, 0, 1, 3, 3, 4, 7, 8])
    q, (k, v) = normal(1, 10, 2 * group, 32), normal(2, 2, 10, 2, 32)
    with pytest.raises(ValueError, match="Pass their positions="):
        seq.attend(0, q, k=k, v=v, mask=mask)
    with pytest.raises(ValueError, match="positions has 9 entries"):
        seq.attend(0, q, k=k, v=v, mask=mask, positions=depths[1:])
    together = seq.fork().attend(0, q, k=k, v=v, mask=mask, positions=seq.position + depths)
    for path in mask:
        alone = seq.fork().attend(0, q[path], k=k[path], v=v[path])
        np.testing.assert_allclose(together[path], alone, atol=2e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window is 0"),
        ({"sink_tokens": 4}, "no layer has a window"),
        ({"window": 4, "sink_tokens": -1}, "sink_tokens is -1"),
        ({"window": 4, "max_rollback": -1}, "max_rollback is -1"),
    ],
)
def test_bad_windows(options, message):
    with pytest.raises(ValueError, match=message):
        kvx.Cache(1, 1, 8, **options)
