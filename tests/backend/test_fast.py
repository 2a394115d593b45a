"""precision="fast" is off by little more than the format itself makes attention be."""

import kvx
import numpy as np
import pytest
from support import model
from support.attention import attention
from support.model import normal
from support.tolerances import FAST_ERROR_RATIOS

INTEGER_FORMATS = ["int8", "q8_0", "q4_0", "int4", "kv4"]
QUERIES = 24


def plain(q, k, v):
    return q, k, v


def peaked(q, k, v):
    return 3 * q, k, v


def with_shared_direction(q, k, scores):
    """Returns queries and keys whose scores have `scores` added, one for each token."""
    direction = np.sign(normal(9, q.shape[2])) / np.float32(q.shape[2] ** 0.25)
    return q + direction, k + scores.astype("f")[:, None, None] * direction


def sink(q, k, v):
    """The first token takes nearly all the weight, and its value is small, as in real models."""
    v = v.copy()
    v[0] /= 20
    return *with_shared_direction(q, k, np.where(np.arange(len(k)) == 0, 9, 0)), v


def flat_tail(q, k, v):
    """Each of the other tokens has too little weight for a byte, but together they have half."""
    return *with_shared_direction(
        q / 10, k, np.where(np.arange(len(k)) == 0, np.log(len(k)), 0)
    ), v + 1


def outliers(q, k, v):
    """A few channels of each are many times as large as the rest."""
    q, k, v = q.copy(), k.copy(), v.copy()
    q[..., 3] *= 8
    k[..., 3] /= 4
    k[..., [5, 37]] = 4 * k[..., [5, 37]] + 12
    q[..., [5, 37]] /= 4
    v[..., 11] = 5 * v[..., 11] + 10
    return q, k, v


def attend_in_calls(seq, q, queries_per_call):
    calls = np.split(q, len(q) // queries_per_call)
    return np.concatenate([seq.attend(0, rows, causal=False) for rows in calls])


def sequence_of(k, v, **options):
    seq = kvx.Cache(
        1, *k.shape[1:], value_dim=v.shape[2], exact_tokens=(0, 0), **options
    ).sequence()
    seq.append(0, k, v)
    return seq


@pytest.mark.conformance
@pytest.mark.sampled
@pytest.mark.parametrize("format", FAST_ERROR_RATIOS)
@pytest.mark.parametrize("shape", [plain, peaked, sink, flat_tail, outliers])
def test_the_error_stays_near_that_of_exact(isa, format, shape):
    q, k, v = shape(normal(0, QUERIES, 8, 64), *normal(1, 2, 1000, 2, 64))
    expected, _ = attention(q, k, v, causal=False)
    exact, fast = (sequence_of(k, v, format=format, precision=name) for name in ("exact", "fast"))
    for queries_per_call in 1, QUERIES:
        exact_error, fast_error = (
            np.linalg.norm(attend_in_calls(seq, q, queries_per_call) - expected)
            for seq in (exact, fast)
        )
        assert fast_error <= FAST_ERROR_RATIOS[format] * exact_error


def check_near_stored(seq, q, expected_options=(), **options):
    """Rounding to bytes moves a result by about 1% of its norm, and a wrong token by far more."""
    out, lse = seq.attend(0, q, return_lse=True, **options)
    expected, expected_lse = attention(q, *seq.read(0), **dict(expected_options), **options)
    model.assert_near(out, expected)
    np.testing.assert_allclose(lse, expected_lse, atol=0.03)
    return np.linalg.norm(out - expected, axis=2) / np.linalg.norm(expected, axis=2)


@pytest.mark.conformance
@pytest.mark.sampled
@pytest.mark.parametrize("key_format", INTEGER_FORMATS)
@pytest.mark.parametrize("value_format", INTEGER_FORMATS)
def test_any_two_integer_formats_go_together(isa, key_format, value_format):
    formats = {"key_format": key_format, "value_format": value_format}
    seq = sequence_of(normal(0, 150, 2, 64), normal(1, 150, 2, 96), precision="fast", **formats)
    for queries, heads in (1, 2), (1, 4), (1, 6), (1, 16), (3, 2), (37, 6):
        check_near_stored(seq, normal(2, queries, heads, 64))


@pytest.mark.parametrize("format", ["float16", "int8", "int4", "kv4"])
@pytest.mark.parametrize("dim", [32, 33, 40, 80, 100, 256, 576])
@pytest.mark.parametrize("block_size", [16, 48, 64])
def test_any_head_size_and_block_size(isa, format, dim, block_size):
    seq = sequence_of(
        *normal(0, 2, 110, 2, dim), format=format, precision="fast", block_size=block_size
    )
    for queries in 1, 9:
        check_near_stored(seq, normal(1, queries, 6, dim))


@pytest.mark.parametrize("format", ["float16", *INTEGER_FORMATS])
def test_masks_caps_sinks_and_windows(isa, format):
    k, v = normal(0, 2, 200, 2, 64)
    options = {"mask": normal(1, 8, 1, 190) > -0.5, "softcap": 5.0, "sink_logits": normal(2, 8)}
    rule = {"window": 70, "sink_tokens": 3}
    for queries in 1, 20:
        q = normal(3, queries, 8, 64)
        check_near_stored(sequence_of(k, v, format=format, precision="fast"), q, **options)
        check_near_stored(sequence_of(k, v, format=format, precision="fast", **rule), q, rule)


@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.parametrize("queries", [1, 40])
def test_no_row_is_left_to_the_slow_repair(isa, format, queries):
    """A row that the products spoil is redone in floats, which would hide a fault."""
    # Some instruction sets leave q8_0's values to the exact kernels.
    formats = {"key_format": format, "value_format": format.replace("q8_0", "int8")}
    if kvx._core.instruction_set() in ("portable", "neon"):
        formats["value_format"] = "kv4"  # These multiply integers only where one side is kv4.
    seq = sequence_of(*normal(0, 2, 150, 2, 64), precision="fast", **formats)
    assert check_near_stored(seq, normal(1, queries, 8, 64)).min() > 1e-5


@pytest.mark.parametrize("format", ["float16", *INTEGER_FORMATS])
@pytest.mark.parametrize("side", [0, 1])
def test_a_nan_reaches_only_the_queries_that_see_it(isa, format, side):
    tensors = normal(0, 2, 70, 1, 64)
    tensors[side, 60, 0, 5] = np.nan
    out = sequence_of(*tensors, format=format, precision="fast").attend(0, normal(1, 20, 2, 64))
    assert np.isfinite(out[:10]).all()
    assert np.isnan(out[10:]).any(axis=2).all()


@pytest.mark.parametrize("format", ["float16", *INTEGER_FORMATS])
@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_the_size_of_the_numbers_does_not_matter(isa, format, size):
    k, v = size * normal(0, 2, 100, 1, 64)
    check_near_stored(
        sequence_of(k, v, format=format, precision="fast"), normal(1, 2, 2, 64) / size
    )


@pytest.mark.parametrize("format", model.FORMATS)
def test_only_kv4_is_fast_by_default(format):
    k, v = normal(0, 2, 100, 2, 64)
    q = normal(1, 1, 8, 64)
    results = {
        name: sequence_of(k, v, format=format, precision=name).attend(0, q)
        for name in (None, "exact", " FAST")
    }
    np.testing.assert_array_equal(results[None], results[" FAST" if format == "kv4" else "exact"])
    if format == "float32":
        np.testing.assert_array_equal(results["exact"], results[" FAST"])


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_ops_take_a_precision(format):
    k, v = normal(0, 2, 96, 2, 64)
    q = normal(1, 1, 8, 64)
    cache = kvx.Cache(1, 2, 64, format=format, precision="fast")
    seq = cache.sequence()
    seq.append(0, k, v)
    pools = [
        np.asarray(cache.buffers(0)[side])[:96].reshape(6, 16, 2, -1) for side in ("keys", "values")
    ]
    arguments = q[None], *pools, [range(6)], [96]
    fast = kvx.ops.paged_attention(*arguments, format=format, precision="fast")
    np.testing.assert_array_equal(fast[0], seq.attend(0, q))
    exact = kvx.ops.paged_attention(*arguments, format=format)
    np.testing.assert_allclose(exact[0], attention(q, *seq.read(0))[0], atol=2e-4)


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match=r"'rough' is unknown\. Choose exact or fast"):
        kvx.Cache(1, 1, 32, precision="rough")
    with pytest.raises(TypeError, match='precision is True, but must be "exact" or "fast"'):
        kvx.Cache(1, 1, 32, precision=True)
