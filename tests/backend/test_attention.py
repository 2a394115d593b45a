"""Both kernels against float64. One query takes the decode kernel; 14 or more take prefill."""

import kvx
import ml_dtypes
import numpy as np
import pytest
from support import model
from support.caches import filled
from support.model import FORMATS, check_attend, normal

pytestmark = [pytest.mark.conformance, pytest.mark.usefixtures("isa")]
both_kernels = pytest.mark.parametrize("queries", [1, 3, 37])


@pytest.mark.parametrize("key_format", FORMATS)
@pytest.mark.parametrize("value_format", FORMATS)
def test_every_pair_of_formats(key_format, value_format):
    cache, seq = filled(150, 2, 64, key_format=key_format, value_format=value_format, value_dim=96)
    for queries in 1, 150:
        check_attend(cache, seq, 0, normal(1, queries, 8, 64))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("group", [1, 2, 3, 4, 5, 7, 12, 16])
def test_group_sizes(format, group):
    cache, seq = filled(70, 2, 32, format=format)
    for queries in 1, 2, 21:
        check_attend(cache, seq, 0, normal(1, queries, 2 * group, 32))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(1, 1), (7, 9), (16, 48), (33, 63), (80, 80), (96, 96), (100, 100), (256, 256), (576, 512)],
)
def test_head_sizes(format, dim, value_dim):
    if format in model.GGML_FORMATS and (dim % 32 or value_dim % 32):
        with pytest.raises(ValueError, match=f"{format} needs a multiple of 32.* is {dim}"):
            kvx.Cache(1, 2, dim, value_dim=value_dim, format=format)
        return
    cache, seq = filled(53, 2, dim, value_dim=value_dim, format=format)
    model.poison_free_slots(cache, [seq], 0)
    for queries in 1, 19:
        check_attend(cache, seq, 0, normal(1, queries, 6, dim))


@both_kernels
def test_the_largest_head_does_not_overflow_integer_dot_products(queries):
    cache = kvx.Cache(1, 1, 2048, format="int8", rotate=False)
    seq, ones = cache.sequence(), np.ones((1, 1, 2048), "f")
    seq.append(0, np.concatenate([ones, -ones]), normal(0, 2, 1, 2048))
    check_attend(cache, seq, 0, ones.repeat(queries, 0), scale=1e-3, causal=False)


@both_kernels
@pytest.mark.parametrize("format", ["int8", "fp8", "q8_0"])
def test_the_largest_queries_do_not_overflow_before_the_keys_scales(queries, format):
    cache = kvx.Cache(1, 1, 32, format=format)
    seq, keys = cache.sequence(), 0.01 * normal(0, 48, 1, 32)
    keys[7] = 0.1
    seq.append(0, keys, normal(1, 48, 1, 32))
    check_attend(cache, seq, 0, np.full((queries, 1, 32), 1e30, "f"), causal=False)


def with_and_without_a_wild_query(queries, format):
    """The other queries' results, after and before query 1 turns NaN and huge, and the model's."""
    cache, seq = filled(90, 1, 64, format=format)
    q = normal(1, queries, 2, 64)
    q[0, 0], q[0, 1] = 0, 1e-30 * q[0, 1]
    before, _ = check_attend(cache, seq, 0, q)
    expected, _ = model.attention_over_stored(cache, seq, 0, q)
    q[1, 0, 5], q[1, 1] = np.nan, 1e6 * q[1, 1]
    after = seq.attend(0, q)
    assert np.isnan(after[1, 0]).all() and np.isfinite(after[1, 1]).all()
    return [np.delete(out, 1, 0) for out in (after, before, expected)]


@pytest.mark.parametrize("queries", [3, 37])
@pytest.mark.parametrize("format", ["float16", "int8", "q8_0", "q4_0", "int4"])
def test_a_wild_query_spoils_no_other(queries, format):
    after, _, expected = with_and_without_a_wild_query(queries, format)
    model.assert_close([after], [expected], model.tolerance(format))


@pytest.mark.cpu_only("it redoes the rows beside a NaN, and sums in another order", on="metal")
@pytest.mark.parametrize("queries", [3, 37])
@pytest.mark.parametrize("format", ["int8", "q8_0", "q4_0", "int4"])
def test_each_query_is_rounded_by_itself(queries, format):
    after, before, _ = with_and_without_a_wild_query(queries, format)
    np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize("format", ["float16", "int8", "q4_0"])
@pytest.mark.parametrize("tokens", [1, 15, 16, 17, 48, 49, 511, 512, 1025, 9001])
def test_lengths_around_tiles_and_splits(format, tokens):
    cache, seq = filled(tokens, 3, 32, format=format)
    for queries in 1, min(tokens, 9):
        check_attend(cache, seq, 0, normal(1, queries, 9, 32))


@pytest.mark.parametrize("block_size", [1, 3, 16, 100, 256])
def test_scattered_blocks_of_any_size(block_size):
    cache = kvx.Cache(1, 2, 32, format="int8", block_size=block_size)
    seq, other = cache.sequence(), cache.sequence()
    for chunk in range(20):
        seq.append(0, normal(chunk, 31, 2, 32), normal(chunk + 50, 31, 2, 32))
        other.append(0, *np.full((2, 29, 2, 32), np.nan, "f"))
    for queries in 1, 50:
        check_attend(cache, seq, 0, normal(1, queries, 4, 32))


@both_kernels
@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize("rotate", [False, True])
def test_static_scales(queries, format, rotate):
    scales = {"key_scale": np.array([0.03, 0.05]), "value_scale": np.array([0.06, 0.02])}
    cache, seq = filled(60, format=format, rotate=rotate, **scales)
    check_attend(cache, seq, 0, normal(1, queries, 4, 32))


@both_kernels
@pytest.mark.parametrize("format", ["float32", "int8"])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"scale": 0.3},
        {"scale": 0.0},
        {"scale": -0.2},
        {"softcap": 1.5},
        {"softcap": 50.0},
        {"softcap": 1e6},
        {"sink_logits": np.array([0, 5, -np.inf, 200], "f")},
        {"sink_logits": np.array([1, 2, 3, 4.0])[::-1], "softcap": 2.0, "causal": False},
    ],
    ids=str,
)
def test_options(queries, format, options):
    check_attend(*filled(600, format=format), 0, normal(1, queries, 4, 32), **options)


@both_kernels
@pytest.mark.parametrize("dtype", [bool, "f2", "f4", "f8", ml_dtypes.bfloat16])
@pytest.mark.parametrize("heads", [(), (1,), (4,)])
@pytest.mark.parametrize("width", [1, 37, 600])
def test_masks(queries, dtype, heads, width):
    cache, seq = filled(600, format="bfloat16")
    terms = normal(2, *heads, queries, width)
    terms[..., 100:250], terms[..., 300:450] = -9, 0  # whole tiles hidden, and whole tiles shown
    mask = terms > -0.5 if dtype is bool else np.where(terms > -0.5, terms, -np.inf).astype(dtype)
    q = normal(1, queries, 4, 32)
    check_attend(cache, seq, 0, q, mask=mask, softcap=3.0)
    check_attend(cache, seq, 0, q, mask=mask[..., ::-1], causal=False)
    check_attend(cache, seq, 0, q, mask=mask[..., :1, :])


@both_kernels
def test_the_lowest_float_hides_tokens_as_in_torch(queries):
    mask = np.zeros((queries, 100), "f")
    mask[:, :60] = np.finfo("f").min
    check_attend(*filled(100), 0, normal(1, queries, 4, 32), mask=mask)


@both_kernels
@pytest.mark.parametrize("tokens", [0, 40, 600])
def test_nothing_to_attend_to(queries, tokens):
    _, seq = filled(tokens, format="int8")
    mask = np.zeros((queries, tokens), bool)
    out, lse = seq.attend(0, normal(1, queries, 4, 32), mask=mask, return_lse=True)
    assert (out == 0).all() and (lse == -np.inf).all()


def test_no_queries():
    out, lse = filled(5)[1].attend(0, normal(1, 0, 4, 32), return_lse=True)
    assert out.shape == (0, 4, 32) and lse.shape == (0, 4)


@pytest.mark.parametrize("format", FORMATS)
def test_truncated_nan_never_reaches_the_output(format):
    cache, seq = filled(1, format=format)
    seq.append(0, *np.full((2, 15, 2, 32), np.nan, "f"))
    seq.truncate(1)
    for group in 1, 16:
        out, _ = check_attend(cache, seq, 0, normal(1, 1, 2 * group, 32))
        np.testing.assert_allclose(
            out[0, ::group], np.asarray(seq.read(0, exact=True)[1])[0], atol=1e-5
        )


@both_kernels
@pytest.mark.parametrize("format", ["float32", "int8", "fp8", "q4_0"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_hidden_nan_never_reaches_the_output(queries, format, poison):
    q, k, v = normal(0, queries, 4, 32), normal(1, 600, 2, 32), normal(2, 600, 2, 32)
    mask = np.ones((1, 600), bool)
    mask[0, [0, 17, 300]] = False
    k[~mask[0]] = v[~mask[0]] = poison
    k[-1] = v[-1] = np.nan  # only the last query may see this one
    cache, seq = filled(0, format=format)
    seq.append(0, k, v)
    out = seq.attend(0, q, mask=mask, softcap=5.0)
    with np.errstate(invalid="ignore"):
        clean = [np.nan_to_num(x, posinf=0, neginf=0) for x in model.stored(cache, seq, 0)]
    expected, _ = model.attention(q, *clean, mask=mask, softcap=5.0)
    model.assert_close([out[:-1]], [expected[:-1]], model.tolerance(format))
    assert np.isnan(out[-1]).all()


@both_kernels
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("order", [1, -1])
def test_scores_near_ten_thousand(queries, format, order):
    cache, seq = filled(0, 1, 32, format=format)
    k = np.zeros((600, 1, 32), "f")
    k[:, 0, :] = np.linspace(-4, 4, 600)[::order, None]
    seq.append(0, k, normal(0, 600, 1, 32))
    q = np.full((queries, 1, 32), 64, "f")
    _, lse = check_attend(cache, seq, 0, q, scale=1.0)
    assert lse.max() > 7000


@both_kernels
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_results_have_the_dtype_of_the_queries(queries, dtype):
    _, seq = filled(50, format="int8")
    q = normal(1, queries, 4, 32).astype(dtype)
    out, lse = seq.attend(0, q, return_lse=True)
    assert out.dtype == dtype and lse.dtype == np.float32
    np.testing.assert_array_equal(out, seq.attend(0, q.astype("f")).astype(dtype))


@pytest.mark.parametrize("queries", [1, 5, 300])
@pytest.mark.cpu_only("a GPU has no thread setting")
def test_results_do_not_depend_on_the_threads(queries):
    _, seq = filled(1500, 4, 32, format="int8")
    q, results = normal(1, queries, 8, 32), []
    for threads in 1, 2, 7:
        kvx.set_num_threads(threads)
        results.append(seq.attend(0, q))
    assert all(np.array_equal(results[0], other) for other in results[1:])


def test_append_and_attend_in_one_call():
    (_, apart), (_, together) = filled(20, format="q8_0"), filled(20, format="q8_0")
    for queries, tokens in (1, 1), (30, 30), (1, 9), (4, 1):
        q, k, v = normal(1, queries, 4, 32), normal(2, tokens, 2, 32), normal(3, tokens, 2, 32)
        apart.append(0, k, v)
        np.testing.assert_array_equal(together.attend(0, q, k=k, v=v), apart.attend(0, q))
    assert model.contents(together, 1) == model.contents(apart, 1)


def test_out_may_be_strided_or_overlap_the_queries():
    _, seq = filled(400)
    q = normal(1, 301, 4, 32)
    expected = seq.attend(0, q[:-1])
    out = np.zeros((64, 300, 4), "f2")[::-2].transpose(1, 2, 0)
    assert seq.attend(0, q[:-1], out=out) is out
    np.testing.assert_array_equal(out, expected.astype("f2"))
    for source, target in (slice(0, -1), slice(1, None)), (slice(1, None), slice(0, -1)):
        shared = np.empty_like(q)
        shared[source] = q[:-1]
        np.testing.assert_array_equal(seq.attend(0, shared[source], out=shared[target]), expected)


def test_lse_merges_two_halves():
    k, v, q = normal(0, 90, 2, 32), normal(1, 90, 2, 32), normal(2, 3, 4, 32)
    cache, parts = kvx.Cache(1, 2, 32, format="float32"), []
    for half in slice(0, 40), slice(40, 90):
        parts.append(
            cache.sequence().attend(0, q, k=k[half], v=v[half], causal=False, return_lse=True)
        )
    lse = np.logaddexp(parts[0][1], parts[1][1])
    out = sum(part * np.exp(own - lse)[..., None] for part, own in parts)
    model.assert_close((out, lse), model.attention(q, k, v, causal=False), 2e-5)
