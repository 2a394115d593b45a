"""The independent model: stored bytes decoded by other libraries, and attention in float64."""

import kvx
import ml_dtypes
import numpy as np

from support import kv4
from support.attention import attention, exact_for
from support.tolerances import tolerance

# In these, a token's bytes depend on no other token, and stay the same when it moves.
ROW_FORMATS = ["float32", "float16", "bfloat16", "int8", "fp8", "q8_0", "q4_0", "int4"]
FORMATS = [*ROW_FORMATS, "kv4"]
PLAIN_FORMATS = FORMATS[:3]
GGML_FORMATS = ["q8_0", "q4_0"]
NUMPY_TYPES = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "fp8": ml_dtypes.float8_e4m3fn,
}


def gguf_quantize(x, format):
    import gguf

    return gguf.quantize(x, gguf.GGMLQuantizationType[format.upper()])


def gguf_dequantize(codes, format):
    import gguf

    return gguf.dequantize(codes, gguf.GGMLQuantizationType[format.upper()])


def usable_block_size(size, *formats):
    """Returns `size` or, with kv4, a size that it takes: 16 for the small ones, and 32 for 16."""
    if "kv4" not in formats:
        return size
    return 32 if size == 16 else -(-size // 16) * 16


def normal(seed, *shape):
    """Returns unit normal float32 values."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rotate(x):
    """Applies the orthonormal Walsh-Hadamard transform, which is its own inverse, to each row."""
    size = x.shape[-1] & -x.shape[-1]
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.kron([[1, 1], [1, -1]], matrix) / np.sqrt(2)
    return (x.astype(np.float64).reshape(-1, size) @ matrix).reshape(x.shape)


def slots(cache, seq, layer):
    """Returns each token's slot, which is negative where a window has freed the token."""
    tokens = np.arange(seq.length(layer))
    table = np.asarray(seq.block_table(layer)).astype(np.int64)
    return table[tokens // cache.block_size] * cache.block_size + tokens % cache.block_size


def quantize_int4(x):
    """Returns int4's bytes, for float32 rows within float16's range."""
    size = 32 if x.shape[-1] % 32 == 0 else x.shape[-1]
    groups = x.reshape(*x.shape[:-1], -1, size)
    least, greatest = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    header = np.concatenate([(greatest - least) / np.float32(15), least + 0], -1).astype("f2")
    with np.errstate(invalid="ignore", divide="ignore"):
        codes = np.nan_to_num((groups - header[..., 1:]) / header[..., :1].astype("f"))
    codes = np.pad(np.rint(codes.clip(0, 15)).astype("u1"), [(0, 0)] * x.ndim + [(0, -size % 4)])
    packed = np.concatenate([header.view("u1"), codes[..., 0::2] | codes[..., 1::2] << 4], -1)
    return packed.reshape(*x.shape[:-1], -1)


def dequantize_int4(rows, dim):
    """Returns the float64 values of int4's bytes."""
    count = dim // 32 if dim % 32 == 0 else 1
    groups = rows.reshape(*rows.shape[:-1], count, rows.shape[-1] // count)
    header, pairs = groups[..., :4].copy().view("f2").astype("d"), groups[..., 4:]
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])
    values = (codes * header[..., :1] + header[..., 1:])[..., : dim // count]
    return values.reshape(*rows.shape[:-1], dim)


def cohort_tokens(cache):
    return 32 if cache.block_size % 32 == 0 else 16


def dim_of(seq, layer, side):
    return seq.read(layer, 0, 0)[side == "value"].shape[2]


def frame(cache, seq, layer, side):
    """Returns the frame of a layer's kv4 keys or values: int8 [heads, (balance, centre), dim]."""
    rest = np.frombuffer(kvx._core.frames_of(seq._native), np.int8)
    for index in range(layer + 1):
        buffers = cache.buffers(index)
        for name in "key", "value":
            if buffers[f"{name}_format"] == "kv4":
                shape = buffers.keys.shape[1], 2, dim_of(seq, index, name)
                found, rest = np.split(rest, [np.prod(shape)])
                if (index, name) == (layer, side):
                    return found.reshape(shape)
    raise ValueError(f"The {side}s of layer {layer} are not in kv4.")


def stored_kv4(cache, seq, layer, side):
    """Returns a layer's kv4 keys or values in float64, and which of the rows are loose."""
    buffers, where = cache.buffers(layer), slots(cache, seq, layer)
    own = frame(cache, seq, layer, side)
    members = cohort_tokens(cache)
    plane = np.asarray(buffers[f"{side}s"])
    rows, is_loose = kv4.decode(plane, own, own.shape[2], members, side == "value")
    rows = rotate(rows[where]) if buffers[f"{side}s_rotated"] else rows[where]
    return rows / kv4.balance(own[:, 0]), is_loose[where]


def stored(cache, seq, layer):
    """Returns a layer's keys and values in float64, decoded from the planes alone."""
    buffers, where = cache.buffers(layer), slots(cache, seq, layer)

    def decode(side):
        codes, format = np.asarray(buffers[f"{side}s"])[where], buffers[f"{side}_format"]
        if format == "kv4":
            return stored_kv4(cache, seq, layer, side)[0]
        if format == "int4":
            values = dequantize_int4(codes, dim_of(seq, layer, side))
        elif format in GGML_FORMATS:
            values = gguf_dequantize(codes, format).astype(np.float64)
        else:
            values = codes.astype(np.float64)
        if buffers[f"{side}_scales"] is not None:
            values *= np.asarray(buffers[f"{side}_scales"])[where][..., None]
        if buffers[f"{side}_static_scales"] is not None:
            values *= np.array(buffers[f"{side}_static_scales"])[:, None]
        return rotate(values) if buffers[f"{side}s_rotated"] else values

    return decode("key"), decode("value")


def exact_part(cache, seq, layer, queries):
    """Returns `attention`'s `exact`. test_exact_tokens.py checks the copies themselves."""
    counts, tokens = kvx._core.exact_tokens(cache._native), seq.length(layer)
    if counts == (0, 0) or tokens == 0:
        return None
    return *seq.read(layer, exact=True), exact_for(queries, tokens, *counts)


def assert_close(results, expected, allowed):
    """Compares lists of arrays, with `allowed` as both the relative and the absolute error."""
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=allowed, atol=allowed, equal_nan=False)


def attention_over_stored(cache, seq, layer, q, **options):
    """Returns the output and the log-sum-exp that `seq.attend` must give."""
    exact = exact_part(cache, seq, layer, len(q))
    return attention(q, *stored(cache, seq, layer), exact=exact, **options)


def check_attend(cache, seq, layer, q, **options):
    """Calls `seq.attend`, compares its results with the model's, and returns them."""
    results = seq.attend(layer, q, return_lse=True, **options)
    expected = attention_over_stored(cache, seq, layer, q, **options)
    assert_close(results, expected, tolerance(cache.buffers(layer).key_format))
    return results


def check_fast_attend(cache, seq, layer, q, **options):
    """The same for "fast". Bytes move a result by 1% of its norm, and a wrong token by more."""
    out, lse = seq.attend(layer, q, return_lse=True, **options)
    expected, expected_lse = attention_over_stored(cache, seq, layer, q, **options)
    assert_near(out, expected)
    np.testing.assert_allclose(lse, expected_lse, atol=0.03)


def assert_near(out, expected):
    errors = np.linalg.norm(out - expected, axis=-1)
    assert (errors <= 0.04 * np.linalg.norm(expected, axis=-1)).all(), errors.max()


def poison_free_slots(cache, sequences, layer, keep=()):
    """Fills the slots that no sequence holds with bytes that are NaN in every format with one."""
    buffers = cache.buffers(layer)
    free = np.ones(buffers.keys.shape[0], bool)
    for held in (*(slots(cache, seq, layer) for seq in sequences), *keep):
        free[held[held >= 0]] = False
    members = cohort_tokens(cache)
    for name in "keys", "values", "key_scales", "value_scales":
        plane = buffers[name]
        if plane is not None and free.any():
            rows = np.asarray(plane).view(np.uint8)
            if name in ("keys", "values") and buffers[f"{name[:-1]}_format"] == "kv4":
                kv4.poison(rows, free, members)
            else:
                rows[free] = 0xFF
            if plane.device.startswith("cuda"):  # On CUDA, `rows` is a copy.
                from support import cuda_driver

                cuda_driver.overwrite(plane, rows)


def tree(parents):
    """Returns the mask and the depths of a draft tree. A root's parent is -1."""
    mask = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            mask[node] |= mask[parent]
    return mask, mask.sum(1) - 1


def contents(seq, layers):
    """Returns everything that a sequence holds, to compare bit for bit."""
    return [np.asarray(x).tobytes() for layer in range(layers) for x in seq.read(layer)]
