"""Every way in which another framework takes a kvx.Array."""

import kvx
import numpy as np
import pytest

jnp = pytest.importorskip("jax.numpy")
mx = pytest.importorskip("mlx.core")
torch = pytest.importorskip("torch")

CONSUMERS = {
    "numpy.asarray": np.asarray,
    "numpy.array": np.array,
    "numpy.from_dlpack": np.from_dlpack,
    "jax.asarray": jnp.asarray,
    "jax.array": jnp.array,
    "jax.from_dlpack": jnp.from_dlpack,
    "torch.as_tensor": torch.as_tensor,
    "torch.from_dlpack": torch.from_dlpack,
    "mlx.from_dlpack": mx.from_dlpack,
    "kvx.from_dlpack": kvx.from_dlpack,
}
VIEWS = [
    lambda x: x,
    lambda x: x[1],
    lambda x: x[1, 2, 3],
    lambda x: x[:, ::2],
    lambda x: x[::-1, :, ::-3],
    lambda x: x[:, :1, 1:],
    lambda x: x[:, None, 1],
    lambda x: x[:, 1:1],
    lambda x: x.T,
    lambda x: x.transpose(1, 0, 2)[None],
    lambda x: x.T[1:3],
]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "bool"])
@pytest.mark.parametrize("name", CONSUMERS)
def test_a_consumer_gets_the_values_of_any_view(name, dtype):
    if (name, dtype) == ("numpy.from_dlpack", "bfloat16"):
        dtype = "float64"  # numpy's DLPack has no bfloat16.
    x = (np.arange(24).reshape(2, 3, 4) % 7).astype(jnp.dtype(dtype))
    for view in VIEWS:
        taken = CONSUMERS[name](view(kvx.asarray(x)))
        assert tuple(taken.shape) == view(x).shape and dtype in str(taken.dtype)
        assert taken.tolist() == view(x).tolist()


def test_torch_shares_a_strided_view():
    array = kvx.zeros((2, 4))
    torch.from_dlpack(array[:, 1::2]).fill_(1)
    assert array.tolist() == [[0, 1, 0, 1]] * 2


def test_asarray_takes_each_frameworks_tensors_and_dtypes():
    for x in torch.ones(2), jnp.ones(2), mx.ones(2):
        for dtype in torch.bfloat16, jnp.bfloat16, mx.bfloat16:
            array = kvx.asarray(x, dtype)
            assert (array.dtype, array.tolist()) == ("bfloat16", [1, 1])
