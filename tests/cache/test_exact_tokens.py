"""The unquantized copies of the first and the latest tokens."""

import kvx
import numpy as np
import pytest
from support import model
from support.caches import compute, filled, quantized, step
from support.model import normal

pytestmark = pytest.mark.conformance
Q, (K, V) = normal(0, 330, 4, 32), normal(1, 2, 330, 2, 32)
COPY_BYTES = 2 * 2 * 32 * 2


def exact_tokens(seq, layer=0):
    differ = np.asarray(seq.read(layer, exact=True)[1]) != np.asarray(seq.read(layer)[1])
    return np.flatnonzero(differ.any((1, 2))).tolist()


@pytest.mark.parametrize("chunks", [[330], [1] * 40 + [290], [2, 300, 27, 1]], ids=len)
@pytest.mark.parametrize(
    "options",
    [
        {"format": "int4"},
        {"format": "q4_0", "exact_tokens": (20, 1)},
        {"format": "int8", "exact_tokens": (0, 7)},
        {"format": "fp8", "exact_tokens": (3, 0)},
        {"format": "int4", "key_format": "float32"},
        {"format": "int4", "window": 20, "sink_tokens": 2},
        {"format": "int4", "window": 50, "sink_tokens": 9},
    ],
    ids=str,
)
def test_each_query_sees_its_own_exact_tokens_however_the_prompt_is_chunked(isa, chunks, options):
    seq, results = kvx.Cache(2, 2, 32, **options).sequence(), []
    for rows in np.split(np.arange(330), np.cumsum(chunks)[:-1]):
        seq.append(0, K[rows], V[rows])
        both = seq.attend(1, Q[rows], k=K[rows], v=V[rows]), seq.attend(0, Q[rows])
        np.testing.assert_array_equal(*both)
        results.append(both[0])
    formats = {name: x for name, x in options.items() if name.endswith("format")}
    window = {name: x for name, x in options.items() if name in ("window", "sink_tokens")}
    seen = model.exact_for(330, 330, *options.get("exact_tokens", (4, 32)))
    exact = K if "key_format" in options else K.astype("f2"), V.astype("f2"), seen
    expected, _ = model.attention(Q, *quantized(K, V, **formats), exact=exact, **window)
    model.assert_close([np.concatenate(results)], [expected], 2e-4)


def test_read_shows_the_copy_and_only_int4_layers_have_one_by_default():
    cache = kvx.Cache(2, 2, 32, format="int8", value_format=["int4", None])
    seq = cache.sequence()
    for rows in slice(99), slice(99, 100):
        for layer in range(2):
            seq.append(layer, K[rows], V[rows])
    held = [0, 1, 2, 3, *range(67, 100)]
    assert (exact_tokens(seq), exact_tokens(seq, 1)) == (held, [])
    assert cache.stats().exact_bytes == len(held) * COPY_BYTES
    copies = np.array(seq.read(0, 2, 90, exact=True))[:, [0, 1, 65, 87]]
    np.testing.assert_array_equal(copies, np.array([K, V], "f2")[:, [2, 3, 67, 89]])
    seq.free()
    assert cache.stats().exact_bytes == 0


def test_a_long_prompt_is_copied_one_layer_at_a_time():
    cache = kvx.Cache(4, 2, 32, format="int4")
    seq = cache.sequence()
    for layer in range(4):
        seq.attend(layer, Q, k=K, v=V)
        assert cache.stats().exact_bytes == (330 + 36 * layer) * COPY_BYTES


def test_edits_move_the_copy_or_lose_it():
    cache, seq = filled(99, format="int4", exact_tokens=(2, 5))
    step(cache, seq, 1, seed=1)
    for edit, expected in [
        (lambda own: own.truncate(97), [0, 1, 94, 95, 96]),
        (lambda own: own.truncate(50), [0, 1]),
        (lambda own: own.truncate(1), [0]),
        (lambda own: own.accept(4, [1, 3]), [0, 1, 94, 95, 96, 97]),
        (lambda own: own.keep([1, 50, 60, 95, 99]), [0, 3, 4]),
        (lambda own: own.keep([1, 95, 99]), [0, 1, 2]),
        (lambda own: own.write(0, 95, K[:2], V[:2]), [0, 1, 97, 98, 99]),
        (lambda own: own.write(0, 1, K[:2], V[:2]), [0, *range(94, 100)]),
    ]:
        edit(fork := seq.fork())
        assert exact_tokens(fork) == expected
        step(cache, fork, 1, seed=2)
        model.check_attend(cache, fork, 0, Q[:1])
    del fork
    assert exact_tokens(seq) == [0, 1, *range(94, 100)]
    assert cache.stats().exact_bytes == 8 * COPY_BYTES


@pytest.mark.parametrize("block_size", [1, 16])
def test_snapshots_carry_the_copy_and_prefixes_its_start(block_size, tmp_path):
    options = {"format": "int4", "exact_tokens": (18, 5), "model_id": "m", "prefix_store": tmp_path}
    cache, other = (kvx.Cache(2, [2, 1], 32, block_size=n, **options) for n in (4, block_size))
    seq = compute(cache, range(70))
    seq.publish(range(70))
    seq.save(tmp_path / "a")
    for own, expected in [
        (other.load(tmp_path / "a"), [*range(18), *range(65, 70)]),
        (other.match(range(70)), list(range(18))),
        (cache.match(range(10)), list(range(8))),
    ]:
        for layer in range(2):
            assert exact_tokens(own, layer) == expected
            pair = (np.array(x.read(layer, exact=True))[:, expected] for x in (own, seq))
            np.testing.assert_array_equal(*pair)
    assert exact_tokens(compute(cache, range(20), own))[:18] == list(range(18))
    changed = kvx.Cache(2, [2, 1], 32, **options | {"exact_tokens": (18, 6)})
    assert len(changed.match(range(70))) == 0
    with pytest.raises(kvx.SnapshotError, match="exact_tokens is '18 5'"):
        changed.load(tmp_path / "a")


def test_mistakes():
    for value, error in (5, TypeError), ((1, 2, 3), TypeError), ((-1, 2), ValueError):
        with pytest.raises(error, match="exact_tokens"):
            kvx.Cache(1, 1, 8, format="int4", exact_tokens=value)
