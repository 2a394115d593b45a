"""store and paged_attention on pools whose format the caller names."""

import numpy as np
import pytest
from kvx import ops
from support import model
from support.model import GGML_FORMATS, NUMPY_TYPES, normal

pytestmark = pytest.mark.conformance
FORMATS = [format for format in model.ROW_FORMATS if format != "int8"]


def encode(x, format):
    """Returns the bytes of each row, made by other libraries."""
    if format in GGML_FORMATS:
        return model.gguf_quantize(x, format)
    return model.quantize_int4(x) if format == "int4" else x.astype(NUMPY_TYPES[format]).view("u1")


def decode(rows, format, dim):
    if format in GGML_FORMATS:
        return model.gguf_dequantize(rows, format)
    return model.dequantize_int4(rows, dim) if format == "int4" else rows.view(NUMPY_TYPES[format])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("paged", [False, True])
def test_store_writes_the_formats_bytes_and_no_others(isa, format, paged):
    rows, slots = (normal(0, 5, 2, 64), normal(1, 5, 2, 96)), [7, -1, 2, 0, 4]
    codes = [encode(x, format) for x in rows]
    pools = [np.full((8, *x.shape[1:]), 0xAA, "u1") for x in codes]
    shaped = [pool.reshape(2, 4, *pool.shape[1:]) if paged else pool for pool in pools]
    ops.store(*rows, *shaped, slots, format=format.upper())
    for pool, expected in zip(pools, codes, strict=True):
        assert np.array_equal(pool[[7, 2, 0, 4]], expected[[0, 2, 3, 4]])
        assert (pool[[1, 3, 5, 6]] == 0xAA).all()


def test_each_pool_has_its_own_format_or_none():
    k, v = normal(0, 3, 2, 32), normal(1, 3, 1, 8)
    k_pool, v_pool = np.zeros((3, 2, 34), "u1"), np.zeros((3, 1, 8), "f2")
    ops.store(k, v.astype("f2"), k_pool, v_pool, [0, 1, 2], key_format="q8_0")
    assert np.array_equal(k_pool, encode(k, "q8_0")) and np.array_equal(v_pool, v.astype("f2"))
    ops.store(k, -v, k_pool, v_pool, [0, 1, 2], format="q8_0", value_format="f16")
    assert np.array_equal(v_pool, -v.astype("f2"))
    ops.store(k[:0], v[:0], k_pool, v_pool, [], format="q8_0", value_format="f16")


@pytest.mark.parametrize(
    ("key_format", "value_format", "dim", "value_dim"),
    [
        *((format, format, 64, 96) for format in FORMATS),
        ("q8_0", "q4_0", 32, 32),
        ("float16", "q8_0", 40, 64),
        ("int4", "int4", 42, 42),
    ],
)
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.sampled
def test_paged_attention(isa, key_format, value_format, dim, value_dim, queries, head_major):
    table, lengths = np.random.default_rng(0).permutation(40).reshape(2, 20), [100, 33]
    sides = (key_format, dim), (value_format, value_dim)
    pools = [encode(normal(size, 40, 5, 2, size), format) for format, size in sides]
    k, v = (decode(pool, *side) for pool, side in zip(pools, sides, strict=True))
    if head_major:
        pools = [pool.swapaxes(1, 2).copy().swapaxes(1, 2) for pool in pools]
    q = normal(5, 2, queries, 6, dim)
    formats = {"key_format": key_format, "value_format": value_format}
    out = ops.paged_attention(q, *pools, table, lengths, alibi=8, **formats)
    for row, length in enumerate(lengths):
        dense = [x[table[row]].reshape(100, 2, -1)[:length] for x in (k, v)]
        expected, _ = model.attention(q[row], *dense, alibi=8)
        model.assert_close([out[row]], [expected], model.tolerance(key_format))


ROWS, POOL = np.ones((1, 2, 32), "f"), np.zeros((3, 4, 2, 34), "u1")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"format": "q9"}, ValueError, "store: format 'q9' is unknown"),
        ({"format": "int8"}, ValueError, "int8, which needs a plane of scales"),
        ({"format": "q4_0"}, ValueError, r"k_pool has shape \(3, 4, 2, 34\) but k needs .*18\)"),
        ({"v": ROWS[..., :24]}, ValueError, "multiple of 32 values in a row, but v has 24"),
        ({"v": ROWS.astype("u1")}, TypeError, "v is uint8"),
        ({"v_pool": POOL.astype("f")}, TypeError, "v_pool is float32 but must be uint8 to hold"),
        ({"slots": [12]}, IndexError, r"slots\[0\] is 12"),
    ],
)
def test_a_bad_store_changes_nothing(changes, error, message):
    pools = {"k_pool": POOL.copy(), "v_pool": POOL.copy()}
    with pytest.raises(error, match=message):
        ops.store(**{"k": ROWS, "v": ROWS, **pools, "slots": [0], "format": "q8_0", **changes})
    assert not any(pool.any() for pool in pools.values())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"format": None}, TypeError, "k_pool is uint8 .* or name its format"),
        ({"format": 8}, TypeError, "paged_attention: format is 8"),
        ({"format": "q4_0"}, ValueError, "k_pool have 34 bytes, but q4_0 takes 18 for each 32"),
        ({"q": np.ones((1, 1, 2, 64), "f")}, ValueError, "q has shape"),
        ({"key_scale": 2.0}, ValueError, "q8_0, which takes no key_scale"),
        ({"k_pool": np.zeros((3, 4, 2, 35), "u1")[..., 1:]}, ValueError, "multiples of 2 bytes"),
        ({"alibi": 0}, ValueError, "alibi is 0 but must be above 0"),
        ({"alibi": np.nan}, ValueError, "alibi is nan"),
    ],
)
def test_bad_paged_attention(changes, error, message):
    given = {"q": ROWS[None], "k_pool": POOL, "v_pool": POOL, "block_table": [[0]], "lengths": [3]}
    with pytest.raises(error, match=message):
        ops.paged_attention(**{**given, "format": "q8_0", **changes})


@pytest.mark.parametrize("pool_dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_store_casts_to_the_pools_dtype(pool_dtype):
    import ml_dtypes

    dtype = np.dtype(getattr(ml_dtypes, pool_dtype, pool_dtype))
    k, v = normal(1, 3, 2, 24).astype("f2"), normal(2, 3, 2, 24)
    k_pool, v_pool = np.zeros((2, 4, 2, 24), dtype)
    ops.store(k, v, k_pool, v_pool, [2, -1, 0])
    for rows, pool in (k, k_pool), (v, v_pool):
        assert pool[[2, 0]].tobytes() == rows[[0, 2]].astype(dtype).tobytes()
        assert not pool[[1, 3]].astype("f").any()


def test_store_quantizes_with_static_scales_and_with_each_rows_own():
    k, v = normal(1, 5, 2, 24), normal(2, 5, 2, 24)
    k_pool, v_pool = np.zeros((2, 2, 4, 2, 24), "i1")
    static, value_scales = np.array([1 / 16, 1 / 256], "f"), np.zeros((2, 4, 2), "f")
    slots = [7, 0, 1, 2, 3]
    ops.store(k, v, k_pool, v_pool, slots, key_scale=static, value_scale=value_scales)

    expected = np.clip(np.rint(k / static[:, None]), -127, 127)
    assert np.array_equal(k_pool.reshape(8, 2, 24)[slots].clip(-127), expected)
    own = value_scales.reshape(8, 2, 1)[slots]
    np.testing.assert_allclose(own, np.abs(v).max(2, keepdims=True) / 127, rtol=1e-6)
    assert (np.abs(v_pool.reshape(8, 2, 24)[slots] * own - v) <= 0.501 * own).all()
    assert not value_scales[1, :3].any()

    q = normal(3, 1, 1, 2, 24)
    scales = {"key_scale": static, "value_scale": value_scales}
    out = ops.paged_attention(q, k_pool, v_pool, [[0]], [4], **scales)
    stored = k_pool[0] * static[:, None], v_pool[0] * value_scales[0, ..., None]
    model.assert_close([out[0]], [model.attention(q[0], *stored)[0]], model.tolerance("int8"))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"value_scale": None}, ValueError, "v_pool is int8, which needs .* value_scale"),
        ({"value_scale": 0}, ValueError, "value_scale is 0 but must be a positive"),
        ({"value_scale": [1, 2, 3]}, ValueError, r"value_scale has shape \(3,?\)"),
        ({"value_scale": np.zeros((3, 2), "f")}, ValueError, r"value_scale has shape \(3, 2\)"),
        ({"value_scale": np.zeros((4, 2))}, TypeError, "value_scale is float64"),
        ({"value_scale": np.broadcast_to(np.float32(1), (4, 2))}, ValueError, "read-only"),
        ({"v_pool": np.zeros((4, 2, 32), "f2")}, ValueError, "takes no value_scale"),
        ({"v": ROWS.astype("i1")}, ValueError, "value_scale is given, but v is int8"),
        ({"v_pool": np.zeros((4, 2, 32), "u1")}, TypeError, "v_pool is uint8 .* name its format"),
        ({"slots": [4]}, IndexError, r"slots\[0\] is 4"),
    ],
)
def test_a_bad_quantizing_store_changes_nothing(changes, error, message):
    written = {"k_pool": np.zeros((4, 2, 32), "i1"), "key_scale": np.zeros((4, 2), "f")}
    given = {"k": ROWS, "v": ROWS, "v_pool": np.zeros((4, 2, 32), "i1"), "value_scale": 0.1}
    with pytest.raises(error, match=message):
        ops.store(**{**given, **written, "slots": [0], **changes})
    assert not any(x.any() for x in written.values())
