"""What each format stores, against quantizers that are not ours."""

import kvx
import ml_dtypes
import numpy as np
import pytest
from support import model
from support.model import FORMATS, GGML_FORMATS, NUMPY_TYPES, normal
from support.tolerances import STORED_ERRORS

pytestmark = pytest.mark.conformance


def store(x, **options):
    cache = kvx.Cache(1, *x.shape[1:], **options)
    seq = cache.sequence()
    seq.append(0, x, x)
    return cache, seq


def codes(cache, seq):
    return np.asarray(cache.buffers(0).keys)[: len(seq)]


def read(seq):
    return np.asarray(seq.read(0)[0])


def awkward_blocks():
    rng = np.random.default_rng(0)
    wide = normal(1, 300, 1, 64) * 10 ** rng.uniform(-9, 4.5, (300, 1, 1))
    ties = rng.integers(-254, 255, (50, 1, 64)) / 2
    ties[:, :, ::32] = 127
    both_signs = rng.integers(-16, 17, (50, 1, 64)) / 2  # and ties for q4_0
    zeros = np.array([0.0, -0.0])[:, None, None] * np.ones((1, 1, 64))
    return np.concatenate(
        [wide, ties, both_signs, zeros, np.nextafter(ties, 0, dtype="f")], dtype="f"
    )


@pytest.mark.parametrize("format", GGML_FORMATS)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_ggml_bytes_equal_the_gguf_quantizer(isa, format, dtype):
    x = awkward_blocks().astype(dtype)
    cache, seq = store(x, format=format)
    expected = model.gguf_quantize(x.astype(np.float32), format)
    np.testing.assert_array_equal(codes(cache, seq), expected)
    np.testing.assert_array_equal(read(seq), model.gguf_dequantize(expected, format))


@pytest.mark.parametrize("format", ["float16", "bfloat16", "fp8"])
def test_every_float_code_decodes_and_every_tie_rounds_to_even(isa, format):
    dtype = np.dtype(NUMPY_TYPES[format])
    with np.errstate(invalid="ignore"):
        values = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).astype("f")
    finite = np.sort(values[np.isfinite(values)])
    ties = (finite[:-1].astype("d") / 2 + finite[1:].astype("d") / 2).astype("f")
    x = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    x = np.resize(x, (-(-len(x) // 100), 1, 100))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(read(store(x, format=format)[1]), x.astype(dtype).astype("f"))


@pytest.mark.parametrize("dim", [1, 7, 30, 32, 33, 64, 80, 100])
def test_int4_bytes(isa, dim):
    x = np.resize(awkward_blocks(), (400, 1, dim)).clip(-65504, 65504)
    cache, seq = store(x, format="int4", rotate=False)
    np.testing.assert_array_equal(codes(cache, seq), model.quantize_int4(x))
    np.testing.assert_array_equal(read(seq), model.stored(cache, seq, 0)[0].astype("f"))


def test_int8_has_a_scale_per_token_and_head(isa):
    x = normal(0, 40, 3, 80) * np.geomspace(1e-3, 1e3, 120, dtype="f").reshape(40, 3, 1)
    cache, seq = store(x, format="int8", rotate=False)
    scales = np.abs(x).max(-1) / np.float32(127)
    np.testing.assert_array_equal(np.asarray(cache.buffers(0).key_scales)[:40], scales)
    np.testing.assert_array_equal(codes(cache, seq), np.rint(x / scales[..., None]))


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_static_scales_divide_then_saturate(isa, format):
    x, scales = normal(0, 40, 3, 72) * 4, np.array([0.01, 0.03, 0.5], "f")
    cache, seq = store(x, format=format, key_scale=scales, value_scale=0.25)
    buffers, scaled = cache.buffers(0), x / scales[:, None]
    assert buffers.key_scales is None and not buffers.keys_rotated
    assert buffers.value_static_scales == (0.25,) * 3
    if format == "int8":
        expected = np.rint(scaled.clip(-127, 127))
    else:
        expected = scaled.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype("f")
    np.testing.assert_array_equal(codes(cache, seq).astype("f"), expected)
    np.testing.assert_array_equal(read(seq), expected * scales[:, None])


def test_the_tests_know_every_format():
    assert sorted(FORMATS) == sorted(STORED_ERRORS) == sorted(kvx._core.format_names())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rotate", [None, False, True])
def test_read_gives_the_stored_values_which_are_near_the_input(isa, format, rotate):
    x = normal(0, 50, 2, 96)
    cache, seq = store(x, format=format, rotate=rotate)
    assert cache.buffers(0).values_rotated == (
        format in ("int8", "int4", "kv4") if rotate is None else rotate
    )
    model.assert_close(seq.read(0), model.stored(cache, seq, 0), 1e-6)
    assert np.linalg.norm(read(seq) - x) / np.linalg.norm(x) < STORED_ERRORS[format]


@pytest.mark.parametrize("dim", [1, 2, 6, 7, 12, 24, 80, 100, 128, 576, 2048])
def test_rotation_is_hadamard_on_the_largest_power_of_two(isa, dim):
    x = normal(dim, 3, 2, dim)
    np.testing.assert_allclose(kvx.ops.rotate(x), model.rotate(x), atol=2e-6)
    cache, seq = store(x, format="int8")
    step = np.asarray(cache.buffers(0).key_scales)[:3, :, None]
    assert (np.abs(codes(cache, seq) * step - model.rotate(x)) <= step * 0.501).all()


def test_rotation_tames_outlier_channels():
    k, q = normal(0, 500, 1, 128), normal(1, 128, 50)
    k[..., [5, 70]] += 200

    def error(rotate):
        return np.std((read(store(k, format="int8", rotate=rotate)[1]) - k) @ q)

    assert error(None) * 3 < error(False)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [0, 1e-44, 1e-38, 1e6, 1e9, np.finfo("f").max])
def test_finite_values_stay_finite(isa, format, size):
    x = np.sign(normal(0, 20, 2, 64)) * np.float32(size)
    _, seq = store(x, format=format)
    assert np.isfinite(read(seq)).all()
    assert float(np.abs(read(seq)).max()) <= float(size) * 1.2
    if size <= 1e9:
        assert np.isfinite(seq.attend(0, normal(1, 1, 4, 64))).all()


@pytest.mark.parametrize(
    ("format", "greatest"), [("float16", 65504), ("fp8", 448), ("q8_0", 65504 * 127)]
)
def test_large_values_saturate(isa, format, greatest):
    signs = np.sign(normal(0, 2, 1, 32))
    np.testing.assert_array_equal(read(store(signs * 1e8, format=format)[1]), signs * greatest)


@pytest.mark.parametrize("format", FORMATS)
def test_nan_stays_in_its_own_row(isa, format):
    x = normal(0, 4, 2, 32)
    x[2, 1, 9] = np.nan
    spoiled = np.isnan(read(store(x, format=format)[1])).any(-1)
    np.testing.assert_array_equal(spoiled, np.isnan(x).any(-1))


def test_formats_are_set_apart_and_per_layer():
    cache = kvx.Cache(
        2, [1, 2], 64, format="q8_0", key_format=["float32", None], value_format=[None, "int8"]
    )
    formats = [(b.key_format, b.value_format) for b in map(cache.buffers, (0, 1))]
    assert formats == [("float32", "q8_0"), ("q8_0", "int8")]
    seq = cache.sequence()
    seq.append(0, normal(0, 16, 1, 64), normal(1, 16, 1, 64))
    assert cache.stats().used_bytes == 16 * ((256 + 68) + 2 * (68 + 64 + 4))
