"""Heads of size 64, 128 and 256, for which a GPU has kernels of its own, against float64."""

import kvx
import ml_dtypes
import numpy as np
import pytest
from support import model
from support.attention import attention, exact_for
from support.caches import filled
from support.model import normal
from support.tolerances import tolerance

pytestmark = pytest.mark.conformance
usual_formats = pytest.mark.parametrize("format", ["float16", "bfloat16", "int8", "fp8", "kv4"])
# With 4 heads, these are one unit of decoding, two, and then two of prefill.
all_kernels = pytest.mark.parametrize(
    ("queries", "precision"), [(1, "exact"), (3, "exact"), (37, "fast")]
)


def check(cache, seq, q, precision, **options):
    checker = model.check_attend if precision == "exact" else model.check_fast_attend
    checker(cache, seq, 0, q, **options)


def compare(out, expected, format, precision):
    if precision == "exact":
        model.assert_close([out], [expected], tolerance(format))
    else:
        model.assert_near(out, expected)


@usual_formats
@all_kernels
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_each_size(format, queries, precision, dim):
    cache, seq = filled(149, 2, dim, format=format, precision=precision)
    model.poison_free_slots(cache, [seq], 0)
    check(cache, seq, normal(1, queries, 8, dim), precision)


@pytest.mark.sampled
@pytest.mark.parametrize("key_format", ["float16", "int8", "fp8", "q8_0", "q4_0", "int4", "kv4"])
@pytest.mark.parametrize("value_format", ["bfloat16", "int8", "q8_0", "q4_0", "int4", "kv4"])
@pytest.mark.parametrize(("dim", "block_size"), [(64, 16), (128, 32), (256, 64)])
def test_fast_with_any_two_formats(key_format, value_format, dim, block_size):
    formats = {"key_format": key_format, "value_format": value_format}
    cache, seq = filled(100, 1, dim, precision="fast", block_size=block_size, **formats)
    for queries in 1, 20:
        check(cache, seq, normal(1, queries, 3, dim), "fast")


@pytest.mark.sampled
@usual_formats
@all_kernels
@pytest.mark.parametrize("tokens", [37, 63, 64, 65, 513, 2100])
@pytest.mark.parametrize("group", [1, 3, 8, 9])
def test_lengths_and_group_sizes(format, queries, precision, tokens, group):
    cache, seq = filled(tokens, 1, 64, format=format, precision=precision, exact_tokens=(0, 0))
    check(cache, seq, normal(1, queries, group, 64), precision)


@pytest.mark.sampled
@usual_formats
@all_kernels
@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"scale": -0.2},
        {"scale": 0.0},
        {"softcap": 1.5},
        {"softcap": 1e6},
        {"sink_logits": np.array([0, 5, -np.inf, 9], "f")},
        {"alibi": 8},
    ],
    ids=str,
)
@pytest.mark.parametrize("rotate", [False, True])
def test_options(format, queries, precision, options, rotate):
    cache, seq = filled(300, 1, 64, format=format, precision=precision, rotate=rotate)
    check(cache, seq, normal(1, queries, 4, 64), precision, **options)


@pytest.mark.sampled
@usual_formats
@all_kernels
@pytest.mark.parametrize("dtype", [bool, "f2", "f4", "f8", ml_dtypes.bfloat16])
@pytest.mark.parametrize("heads", [(), (6,)])
@pytest.mark.parametrize("width", [37, 400])
def test_masks(format, queries, precision, dtype, heads, width):
    cache, seq = filled(400, 2, 64, format=format, precision=precision)
    terms = normal(2, *heads, queries, width)
    terms[..., 50:200], terms[..., 200:300] = -9, 0  # whole tiles hidden, and whole tiles shown
    mask = terms > -0.5 if dtype is bool else np.where(terms > -0.5, terms, -np.inf).astype(dtype)
    q = normal(1, queries, 6, 64)
    check(cache, seq, q, precision, mask=mask)
    check(cache, seq, q, precision, mask=mask[..., :1, ::-1], causal=False, softcap=3.0)


@pytest.mark.sampled
@usual_formats
@all_kernels
@pytest.mark.parametrize(("window", "sinks"), [(1, 0), (70, 3), (200, 40)])
@pytest.mark.parametrize("is_tree", [False, True])
def test_windows(format, queries, precision, window, sinks, is_tree):
    rule = {"window": window, "sink_tokens": sinks}
    options = {"format": format, "precision": precision}
    whole, twin = filled(0, 1, 64, **options)
    cache, seq = filled(0, 1, 64, max_rollback=0, **options, **rule)
    k, v = normal(0, 2, 320 + queries, 1, 64)
    for start in range(0, len(k), 64):
        for own in seq, twin:
            own.append(0, k[start : start + 64], v[start : start + 64])
    mask, depths = model.tree([(node - 1) // 2 for node in range(queries)])
    tree = {"mask": mask, "positions": 320 + depths} if is_tree else {}
    exact = model.exact_part(whole, twin, 0, queries)
    if exact and is_tree:
        counts = kvx._core.exact_tokens(cache._native)
        exact = *exact[:2], exact_for(queries, len(k), *counts, tree["positions"])
    q = normal(1, queries, 4, 64)
    expected, _ = attention(q, *model.stored(whole, twin, 0), exact=exact, **rule, **tree)
    compare(seq.attend(0, q, **tree), expected, format, precision)


@pytest.mark.parametrize("format", ["float16", "int8"])
@all_kernels
@pytest.mark.parametrize("block_size", [1, 3, 100])
def test_scattered_blocks_and_exact_tokens(format, queries, precision, block_size):
    exact = (2, 40) if format == "int8" else None
    options = {"format": format, "precision": precision, "exact_tokens": exact}
    cache = kvx.Cache(1, 1, 64, block_size=block_size, **options)
    seq, other = cache.sequence(), cache.sequence()
    for chunk in range(5):
        seq.append(0, *normal(chunk, 2, 37, 1, 64))
        other.append(0, *np.full((2, 29, 1, 64), np.nan, "f"))
    check(cache, seq, normal(1, queries, 4, 64), precision)


@usual_formats
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_a_packed_batch_of_prompts_and_single_tokens(format, precision):
    cache = kvx.Cache(1, 2, 64, format=format, precision=precision)
    batch, counts = cache.batch(cache.sequence() for _ in range(4)), [1, 40, 0, 2]
    for seq, length in zip(batch, [700, 33, 5, 0], strict=True):
        seq.append(0, *normal(length, 2, length, 2, 64))
    q, (k, v) = normal(1, 43, 4, 64), normal(2, 2, 43, 2, 64)
    out = batch.attend(0, q, k=k, v=v, counts=counts)
    for seq, end, count in zip(batch, np.cumsum(counts), counts, strict=True):
        if count:
            expected, _ = model.attention_over_stored(cache, seq, 0, q[end - count : end])
            compare(out[end - count : end], expected, format, precision)


@usual_formats
@pytest.mark.parametrize("head_groups", ["kv_head", "q_head"])
def test_chosen_blocks(format, head_groups):
    """With budgets that cover all tokens, a sparse step must give the dense result."""
    sparse = kvx.Sparse("quest", head_groups, 32, 256, 64)
    cache, seq = filled(340, 2, 64, format=format, sparse=sparse)
    model.check_attend(cache, seq, 0, normal(1, 1, 4, 64), mask=normal(2, 4, 1, 300) > -1)


@usual_formats
@all_kernels
def test_hidden_nan_never_reaches_the_output(format, queries, precision):
    q, (k, v) = normal(0, queries, 4, 64), normal(1, 2, 130, 1, 64)
    mask = np.ones((1, 130), bool)
    mask[0, [40, 77]] = False
    k[40], v[40], k[77], v[77] = np.nan, np.inf, np.inf, np.nan
    k[-1] = v[-1] = np.nan  # only the last query may see this one
    cache, seq = filled(0, 1, 64, format=format, precision=precision, exact_tokens=(0, 0))
    seq.append(0, k, v)
    out = seq.attend(0, q, mask=mask)
    with np.errstate(invalid="ignore"):
        clean = [np.nan_to_num(x, posinf=0, neginf=0) for x in model.stored(cache, seq, 0)]
    compare(out[:-1], attention(q, *clean, mask=mask)[0][:-1], format, precision)
    assert np.isnan(out[-1]).all()


@pytest.mark.parametrize("format", ["bfloat16", "int8"])
@all_kernels
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_numbers_beyond_the_range_of_float16(format, queries, precision, size):
    cache, seq = filled(0, 1, 64, format=format, precision=precision)
    k, v = size * normal(0, 2, 100, 1, 64)
    v[3] = 0
    seq.append(0, k, v)
    q = normal(1, queries, 4, 64) / size
    expected, _ = model.attention_over_stored(cache, seq, 0, q)
    compare(seq.attend(0, q) / size, expected / size, format, precision)


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_a_key_beyond_the_range_of_float16_is_not_hidden(format):
    cache, seq = filled(0, 1, 64, format=format, precision="fast")
    (k, v), q = normal(0, 2, 50, 1, 64), np.zeros((37, 4, 64), "f")
    k[..., 0], q[..., 0] = 1e5, -1e-3
    seq.append(0, k, v)
    check(cache, seq, q, "fast")


@pytest.mark.parametrize("format", ["float16", "int8"])
def test_a_large_value_that_gets_no_weight_costs_no_accuracy(format):
    cache, seq = filled(0, 1, 64, format=format)
    k, v = normal(0, 2, 100, 1, 64)
    v[::7] *= 1e4
    seq.append(0, k, v)
    mask = np.where(np.arange(100) % 7, 0, -40).astype("f")[None]
    model.check_attend(cache, seq, 0, normal(1, 1, 4, 64), mask=mask)


@all_kernels
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_strided_queries_and_results_of_16_bits(queries, precision, dtype):
    _, seq = filled(50, 1, 64, format="int8", precision=precision)
    q = normal(1, 128, queries, 4).astype(dtype)[::-2].transpose(1, 2, 0)
    out = np.zeros((4, queries, 128), dtype)[..., ::2].swapaxes(0, 1)
    seq.attend(0, q, out=out)
    np.testing.assert_array_equal(out, seq.attend(0, q.astype("f")).astype(dtype))


@all_kernels
def test_rows_that_see_nothing_or_only_the_lowest_float(queries, precision):
    cache, seq = filled(100, 1, 64, format="int8", precision=precision)
    q, mask = normal(1, queries, 4, 64), np.zeros((4, queries, 100), "f")
    mask[0], mask[1, :, :60] = -np.inf, np.finfo("f").min
    check(cache, seq, q, precision, mask=mask)
