"""Tensors from and to numpy, torch, MLX and JAX."""

import ctypes
import gc
import weakref

import jax.numpy as jnp
import kvx
import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
import torch
from support import model
from support.caches import filled, step
from support.model import contents, normal

MAKERS = {
    "numpy": lambda x, dtype: x.astype(model.NUMPY_TYPES[dtype]),
    "torch": lambda x, dtype: torch.from_numpy(x).to(getattr(torch, dtype)),
    "mlx": lambda x, dtype: mx.array(x).astype(getattr(mx, dtype)),
    "jax": lambda x, dtype: jnp.asarray(x, dtype),
}
TAKERS = {
    "numpy": np.asarray,
    "torch": torch.from_dlpack,
    "mlx": mx.from_dlpack,
    "jax": jnp.from_dlpack,
}
frameworks = pytest.mark.parametrize("framework", MAKERS)
dtypes = pytest.mark.parametrize("dtype", model.PLAIN_FORMATS)


def floats(x):
    return np.array(x.tolist(), "f")


def address(x):
    return np.asarray(kvx.from_dlpack(x)).ctypes.data


@frameworks
@dtypes
def test_results_come_back_in_the_callers_framework(framework, dtype):
    q, k, v = (MAKERS[framework](normal(seed, 9, 2, 32), dtype) for seed in range(3))
    seq = kvx.Cache(1, 2, 32, format=dtype).sequence()
    out, lse = seq.attend(0, q, k=k, v=v, return_lse=True)
    keys, _ = seq.read(0, like=q)
    assert type(out) is type(lse) is type(keys) is type(q) and out.dtype == keys.dtype == q.dtype
    np.testing.assert_array_equal(floats(keys), floats(k))
    expected = model.attention(*map(floats, (q, k, v)))
    rounding = float(ml_dtypes.finfo(model.NUMPY_TYPES[dtype]).eps) / 2
    np.testing.assert_allclose(floats(out), expected[0], rtol=rounding, atol=2e-5)
    np.testing.assert_allclose(floats(lse), expected[1], atol=2e-5)


@frameworks
@dtypes
@pytest.mark.parametrize("target", TAKERS)
def test_from_dlpack_moves_tensors_between_frameworks(framework, dtype, target):
    x = MAKERS[framework](normal(0, 3, 4), dtype)
    array = kvx.from_dlpack(x)
    device = "metal" if framework == "mlx" and mx.metal.is_available() else "cpu"
    assert (array.shape, array.dtype, array.device) == ((3, 4), dtype, device)
    assert array.to(device) is array
    array = array.to("cpu")
    np.testing.assert_array_equal(floats(TAKERS[target](array)), floats(x))


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "i8", "f8", "c8"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 3)])
def test_any_dtype_and_shape_passes_through(dtype, shape):
    x = np.ones(shape, dtype)
    for y in np.asarray(kvx.from_dlpack(x)), torch.from_dlpack(kvx.from_dlpack(x)).numpy():
        assert y.dtype == x.dtype and np.array_equal(x, y)


def test_inputs_are_not_copied():
    x = normal(0, 6, 8)
    assert address(x[1:, ::2]) == x.ctypes.data + 32
    assert address(torch.from_numpy(x)[2]) == x.ctypes.data + 64
    assert torch.from_dlpack(kvx.from_dlpack(x)).data_ptr() == x.ctypes.data
    assert address(y := jnp.asarray(x)) == y.unsafe_buffer_pointer()
    assert address(z := mx.array(x)) == np.asarray(z).ctypes.data
    half = x.astype(ml_dtypes.bfloat16)
    assert address(half) == half.ctypes.data


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


class Producer:
    """A framework that kvx does not know, from before versioned capsules."""

    def __init__(self, x):
        self.x = x

    def __dlpack__(self, stream=None):
        return self.x.__dlpack__()


LAYOUTS = {
    "transposed": lambda x: x.transpose(2, 0, 1).copy().transpose(1, 2, 0),
    "sliced": lambda x: np.repeat(np.concatenate([x, x], 1), 2, 2)[:, 2:, ::2],
    "negative": lambda x: x[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "unaligned": unaligned,
    "requires_grad": lambda x: torch.from_numpy(x).requires_grad_() * 1,
    "parameter": lambda x: torch.nn.Parameter(torch.from_numpy(x)),
    "lazily negated": lambda x: torch.complex(*[torch.from_numpy(-x)] * 2).conj().imag,
    "mlx transposed": lambda x: mx.array(x.swapaxes(0, 2)).swapaxes(0, 2),
    "mlx sliced": lambda x: mx.array(np.concatenate([x * 0, x]))[len(x) :],
    "legacy": Producer,
    "capsule": lambda x: x.__dlpack__(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", ["float16", "int8"])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_any_layout_gives_the_same_bits(layout, format, dtype):
    tensors = [normal(seed, 20, 2, 40).astype(dtype) for seed in range(3)]
    cache = kvx.Cache(1, 2, 40, format=format)
    clean, seq = cache.sequence(), cache.sequence()
    expected = clean.attend(0, tensors[0], k=tensors[1], v=tensors[2])
    q, k, v = map(LAYOUTS[layout], tensors)
    np.testing.assert_array_equal(np.asarray(seq.attend(0, q, k=k, v=v)), expected)
    assert contents(seq, 1) == contents(clean, 1)


def test_zero_strides():
    seq = kvx.Cache(1, 2, 32, format="float32").sequence()
    k = np.broadcast_to(normal(0, 1, 2, 1), (7, 2, 32))
    seq.append(0, k, torch.tensor(3.0).expand(7, 2, 32))
    assert np.array_equal(seq.read(0)[0], k) and (np.asarray(seq.read(0)[1]) == 3).all()


@pytest.mark.parametrize("framework", ["mlx", "jax"])
def test_immutable_arrays_never_change(framework):
    cache, seq = filled(20, format="float32")
    q = MAKERS[framework](normal(1, 1, 2, 32), "float32")
    held = [seq.attend(0, q), seq.read(0, like=q)[0], TAKERS[framework](seq.view(0)[0])]
    before = [floats(x) for x in held]
    seq.truncate(2)
    step(cache, seq, 18, seed=1)
    seq.attend(0, q)
    assert all(np.array_equal(floats(x), y) for x, y in zip(held, before, strict=True))
    for out in q, kvx.from_dlpack(q):
        with pytest.raises(ValueError, match="out is read-only, as all MLX and JAX arrays are"):
            seq.attend(0, q, out=out)


def test_tensors_without_host_data_are_refused():
    _, seq = filled(3)
    for q in torch.zeros(1, 2, 32, device="meta"), torch.zeros(1, 2, 32).to_sparse():
        with pytest.raises(TypeError, match="attend: q cannot be shared through DLPack"):
            seq.attend(0, q)


def capsule_pointer(capsule, name):
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


def patched(x, offset, value):
    """A versioned capsule with one field of its DLManagedTensorVersioned overwritten."""
    capsule = x.__dlpack__(max_version=(1, 0))
    field = capsule_pointer(capsule, b"dltensor_versioned") + offset
    ctypes.memmove(field, ctypes.byref(value), ctypes.sizeof(value))
    return capsule


@pytest.mark.parametrize("option", ["positions", "blocks"])
def test_indices_on_a_gpu_that_is_not_there(option):
    cuda_63 = (ctypes.c_int32 * 2)(2, 63)
    indices = patched(np.array([0]), 40, cuda_63)
    with pytest.raises(kvx.DeviceError, match="cuda:63 is not available"):
        filled(3)[1].attend(0, normal(0, 1, 2, 32), **{option: indices})


def test_capsules_as_other_producers_make_them():
    major, device, strides, byte_offset = 0, 40, 64, 72
    x = np.arange(12, dtype="f")
    moved = kvx.from_dlpack(patched(x[:4], byte_offset, ctypes.c_uint64(8)))
    assert np.asarray(moved).tolist() == torch.from_dlpack(moved).tolist() == [2, 3, 4, 5]
    row_major = kvx.from_dlpack(patched(x.reshape(3, 4), strides, ctypes.c_void_p(None)))
    np.testing.assert_array_equal(row_major, x.reshape(3, 4))
    with pytest.raises(TypeError, match="uses DLPack 2"):
        kvx.from_dlpack(patched(x, major, ctypes.c_uint32(2)))
    with pytest.raises(kvx.DeviceError, match="q is on cuda:0 but must be on cpu"):
        filled(3)[1].attend(0, patched(normal(0, 1, 2, 32), device, ctypes.c_int32(2)))
    capsule = x.__dlpack__()
    kvx.from_dlpack(capsule)
    with pytest.raises(TypeError, match="not an unused DLPack capsule"):
        kvx.from_dlpack(capsule)


def test_export_follows_the_protocol():
    _, seq = filled(3)
    view, _ = seq.view(0)
    assert view.__dlpack_device__() == (1, 0)
    assert '"dltensor"' in repr(view.__dlpack__())
    assert '"dltensor_versioned"' in repr(view.__dlpack__(max_version=(1, 3)))
    assert not np.from_dlpack(view).flags.writeable
    assert address(view.__dlpack__(max_version=(1, 0))) == address(view)
    for copied in view.__dlpack__(max_version=(1, 0), copy=True), view.__dlpack__():
        assert address(copied) != address(view)
    for request in {"copy": False}, {"dl_device": (2, 0)}, {"stream": 1}:
        with pytest.raises(BufferError):
            view.__dlpack__(**request)
    with pytest.raises(kvx.DeviceError):
        view.to("cuda")
    assert torch.from_dlpack(kvx.from_dlpack(np.arange(3)[::-1])).tolist() == [2, 1, 0]


def test_an_input_lives_exactly_as_long_as_its_arrays():
    x = normal(0, 1, 2, 32)
    alive, array = weakref.ref(x), kvx.from_dlpack(x)
    filled(3)[1].attend(0, x, k=x, v=x)
    unused, tensor = array.__dlpack__(), torch.from_dlpack(array)
    del x, array, unused
    gc.collect()
    assert alive() is not None
    del tensor
    assert alive() is None
