"""Cache options as people write them."""

import kvx
import numpy as np
import pytest
import torch
from kvx._options import byte_count


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("INT8", "int8"),
        (" Q4_0\r\n", "q4_0"),
        ("bf16", "bfloat16"),
        ("fp16", "float16"),
        (np.float32, "float32"),
        (np.dtype("f2"), "float16"),
        (torch.bfloat16, "bfloat16"),
        (torch.float8_e4m3fn, "fp8"),
    ],
)
def test_format_spellings(written, meant):
    assert kvx.Cache(1, 1, 32, format=written).buffers(0).key_format == meant


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("2GiB", 2 << 30),
        ("2 gb", 2 * 10**9),
        (" 1.5 MiB\n", 3 << 19),
        ("512k", 512_000),
        ("4Gi", 4 << 30),
        ("1_000_000", 10**6),
        ("1e6 bytes", 10**6),
        (2e9, 2 * 10**9),
        (np.int64(4096), 4096),
    ],
)
def test_size_spellings(written, meant):
    assert byte_count("memory_limit", written) == meant


@pytest.mark.parametrize(
    ("layers", "written", "meant"),
    [
        (3, 0.5, [(0.5, 0.5)] * 3),
        (3, [1, 2], [(1, 2)] * 3),
        (3, [1, 2, 3], [(1, 1), (2, 2), (3, 3)]),
        (2, np.array([1, 2]), [(1, 2)] * 2),
        (2, torch.tensor([[1, 2], [3, 4]]), [(1, 2), (3, 4)]),
        (2, [[1], [2]], [(1, 1), (2, 2)]),
        (2, [None, np.array([1, 2])], [None, (1, 2)]),
    ],
)
def test_scales_per_head_and_per_layer(layers, written, meant):
    cache = kvx.Cache(layers, 2, 8, format="int8", key_scale=written)
    assert [cache.buffers(layer).key_static_scales for layer in range(layers)] == meant


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layers": 0}, ValueError, "layers is 0 but must be from 1 to 4096"),
        ({"layers": 10**15}, ValueError, "layers is 1000000000000000"),
        ({"layers": "2"}, TypeError, "layers is '2' but must be an integer"),
        ({"kv_heads": True}, TypeError, "kv_heads is True"),
        ({"kv_heads": [2, 2, 2]}, ValueError, "kv_heads has 3 entries but there are 2 layers"),
        ({"kv_heads": 10**30}, ValueError, "far beyond any limit"),
        ({"kv_heads": 5000}, ValueError, "kv_heads is 5000 but must be from 1 to 4096"),
        ({"head_dim": [32, 4096]}, ValueError, "head_dim is 4096 but must be from 1 to 2048"),
        ({"value_dim": -1}, ValueError, "value_dim is -1"),
        ({"block_size": 0}, ValueError, "block_size is 0"),
        ({"format": "int7"}, ValueError, "format 'int7' is unknown. Choose one of float32"),
        ({"format": ""}, ValueError, "format '' is unknown"),
        ({"format": 8}, TypeError, "format is 8"),
        ({"value_format": ["fp8", "x"]}, ValueError, r"value_format\[1\] 'x' is unknown"),
        ({"key_scale": 1.0}, ValueError, "key_format is float16, which takes no static scale"),
        ({"format": "fp8", "key_scale": 0}, ValueError, "key_scale is 0 .* must be a positive"),
        ({"format": "fp8", "key_scale": np.nan}, ValueError, "key_scale is nan"),
        ({"format": "fp8", "key_scale": "1"}, TypeError, "key_scale is '1'"),
        ({"format": "fp8", "key_scale": []}, TypeError, r"key_scale is \[\]"),
        ({"format": "fp8", "value_scale": [1, 2, 3]}, ValueError, "value_scale has 3 numbers"),
        ({"format": "fp8", "key_scale": [1, 2]}, ValueError, "as many layers as heads"),
        ({"rotate": "no"}, TypeError, "rotate is 'no'"),
        ({"memory_limit": "lots"}, ValueError, "memory_limit is 'lots' .* such as '2GiB'"),
        ({"memory_limit": "1,5 GB"}, ValueError, "no commas"),
        ({"memory_limit": 100}, ValueError, "one block of 16 tokens takes 8192"),
        ({"memory_limit": -1}, ValueError, "memory_limit is -1"),
        ({"device": "cuda:1"}, kvx.DeviceError, "device 'cuda:1' is not available"),
        ({"device": "tpu"}, ValueError, "device 'tpu' is unknown"),
        ({"fromat": "int8"}, TypeError, "fromat"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        kvx.Cache(**{"layers": 2, "kv_heads": 2, "head_dim": 32, **options})


def test_every_listed_device_works():
    assert "cpu" in kvx.devices()
    for device in (*kvx.devices(), "CPU", torch.device("cpu")):
        assert kvx.Cache(1, 1, 8, device=device).buffers(0).keys.device == str(device).lower()
