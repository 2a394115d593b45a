"""Exported models, each run from one file with the stock kernels and with kvx's."""

import sys

import numpy as np
import pytest
from support import executorch_build, plain_llama
from support.attention import attention
from support.executorch_process import Process
from support.tolerances import tolerance

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

HEAD_SIZE = 32
SIZES = {
    "dim": 128,
    "n_layers": 2,
    "n_heads": 4,
    "n_kv_heads": 2,
    "hidden_dim": 256,
    "vocab_size": 97,
    "max_seq_len": 24,
    "max_context_len": 160,
    "generate_full_logits": True,
}
# Prefills alternate with single tokens. They fill the context, and go round a ring buffer twice.
STEP_SIZES = [24, 17, 1, 1, 2, 24, *[1] * 40, 24, 24, 1, 1, 1]
# The logits are about unit normal, and every operator of the model rounds to its type.
LOGIT_ERRORS = {"float32": 1e-4, "bfloat16": 0.15}


@pytest.fixture(scope="module")
def stock():
    with Process(threads=2) as process:
        yield process


@pytest.fixture(scope="module")
def run_with_kvx():
    library = executorch_build.build("kvx_kernel") / "libkvx_kernel.so"
    with Process(threads=2) as process:
        yield lambda path, steps: process.call("executorch_models.run", path, steps, library)


LLAMAS = {
    "causal, with XNNPACK": {"xnnpack": True},
    "masked": {"masked": True},
    "ring buffer": {"windows": [24, 0]},
    "bfloat16": {"dtype": "bfloat16"},
}


@pytest.mark.parametrize("kind", LLAMAS)
def test_a_whole_llama(stock, run_with_kvx, tmp_path, kind):
    options = LLAMAS[kind]
    path = tmp_path / "llama.pte"
    weights = stock.call("executorch_models.export_llama", path, SIZES, **options)
    tokens = np.random.default_rng(0).integers(SIZES["vocab_size"], size=sum(STEP_SIZES))
    starts = np.cumsum([0, *STEP_SIZES[:-1]])
    steps = [
        (tokens[None, start : start + size], np.array([start]))
        for start, size in zip(starts, STEP_SIZES, strict=True)
    ]

    ours, served = run_with_kvx(path, steps)
    theirs, _ = stock.call("executorch_models.run", path, steps)
    assert served == SIZES["n_layers"] * len(steps)
    windows = [size or None for size in options.get("windows", [0, 0])]
    wanted = plain_llama.logits(weights, tokens, HEAD_SIZE, windows)
    ours, theirs = np.concatenate(ours, axis=1)[0], np.concatenate(theirs, axis=1)[0]
    error = LOGIT_ERRORS[options.get("dtype", "float32")]
    np.testing.assert_allclose(ours, wanted, rtol=0, atol=error)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=error)


def test_an_export_with_sdpa_with_kv_cache(stock, run_with_kvx, tmp_path):
    path = tmp_path / "layer.pte"
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 12, heads, 16), np.float32) for heads in (4, 2, 2))
    steps = [(*(x[:, i : i + 3] for x in (q, k, v)), np.array([i])) for i in range(0, 12, 3)]
    stock.call("executorch_models.export_caching_layer", path, (1, 16, 2, 16), *steps[0])

    ours, served = run_with_kvx(path, steps)
    theirs, _ = stock.call("executorch_models.run", path, steps)
    assert served == len(steps)
    wanted, _ = attention(q[0], k[0], v[0])
    error = tolerance("float32")
    np.testing.assert_allclose(np.concatenate(ours, axis=1)[0], wanted, error, error)
    np.testing.assert_allclose(ours, theirs, error, error)


def test_a_model_reports_a_position_past_its_cache(stock, run_with_kvx, tmp_path):
    """The stock kernel ends the process here."""
    path = tmp_path / "layer.pte"
    q, keys, values = (np.ones((1, tokens, 2, 16), np.float32) for tokens in (2, 8, 8))
    stock.call("executorch_models.export_layer", path, q, keys, values, np.array([0]))
    with pytest.raises(RuntimeError, match="0x12"):
        run_with_kvx(path, [(q, keys, values, np.array([7]))])
    outputs, served = run_with_kvx(path, [(q, keys, values, np.array([6]))])
    assert served == 1
    np.testing.assert_allclose(outputs[0], 1, tolerance("float32"))
