"""kvx.jax under jit and scan."""

import gc

import kvx
import numpy as np
import pytest
from support import model
from support.paths import ROOT, TESTS
from support.programs import need_program, run

jax = pytest.importorskip("jax")
jnp = jax.numpy
# JAX raises either, by how it has dispatched the call.
RUN_ERRORS = jax.errors.JaxRuntimeError, ValueError
pytestmark = pytest.mark.filterwarnings("ignore:An earlier step")


@pytest.fixture(autouse=True)
def _forget_failed_steps():
    """JAX would raise their errors again as the process ends."""
    yield
    jax._src.dispatch.runtime_tokens.clear()


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_equal(results, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), results, expected)


def test_200_growing_steps_and_a_rollback_compile_once():
    traces = []

    @jax.jit
    def step(handle, q, k, v):
        traces.append(1)
        handle, hidden = kvx.jax.attend(handle, 0, q * 2, k, v)
        handle = kvx.jax.append(handle, 1, k + 1, v)
        return kvx.jax.attend(handle, 1, hidden)

    cache = kvx.Cache(2, 2, 32, format="int8")
    eager, traced = cache.sequence(), cache.sequence()
    handle, outs, expected = kvx.jax.handle(traced), [], []
    for index in range(200):
        if index == 120:
            traced.truncate(50)  # This waits for the steps that JAX has not run yet.
            eager.truncate(50)
        q, k, v = (normal(3 * index + i, 1, heads, 32) for i, heads in enumerate((4, 2, 2)))
        handle, out = step(handle, q, k, v)
        outs.append(out)
        hidden = eager.attend(0, q * 2, k=k, v=v)
        expected.append(eager.attend(1, hidden, k=k + 1, v=v))
    assert_equal(outs, expected)
    other = cache.sequence()
    step(kvx.jax.handle(other), q, k, v)
    assert (len(traced), len(other), len(traces)) == (130, 1, 1)


def test_scans_over_tokens_and_layers_against_float64():
    seq = kvx.Cache(3, 2, 32, format="float32").sequence()
    q, k, v = normal(0, 20, 3, 1, 4, 32), normal(1, 20, 3, 1, 2, 32), normal(2, 20, 3, 1, 2, 32)

    def token(handle, tensors):
        return jax.lax.scan(lambda h, x: kvx.jax.attend(h, *x), handle, (jnp.arange(3), *tensors))

    _, outs = jax.jit(lambda h: jax.lax.scan(token, h, (q, k, v)))(kvx.jax.handle(seq))
    for layer in range(3):
        expected, _ = model.attention(q[:, layer, 0], k[:, layer, 0], v[:, layer, 0])
        np.testing.assert_allclose(outs[:, layer, 0], expected, atol=1e-5)


def test_a_call_runs_although_nothing_uses_its_results():
    seq = kvx.Cache(1, 2, 32).sequence()

    @jax.jit
    def step(handle, x):
        handle, _ = kvx.jax.attend(handle, 0, x, x, x)
        kvx.jax.append(handle, 0, x, x)

    step(kvx.jax.handle(seq), KV)
    assert len(seq) == 6


def slow_step(handle):
    x = jax.lax.fori_loop(0, 40, lambda _, x: jnp.tanh(x @ x), jnp.ones((512, 512)))
    tokens = x[:3, :64].reshape(3, 2, 32)
    return kvx.jax.attend(handle, 0, tokens, tokens, tokens)


def test_python_waits_for_steps_that_are_under_way():
    step = jax.jit(slow_step)
    seq = kvx.Cache(1, 2, 32).sequence()
    for count in 3, 6, 9:
        step(kvx.jax.handle(seq))
        assert len(seq) == count
    _, out = step(kvx.jax.handle(seq))
    del seq
    np.testing.assert_allclose(out, 1, rtol=1e-5)


Q, KV = normal(1, 3, 4, 32), normal(2, 3, 2, 32)
STEP = {"k": KV, "v": KV}
SPARSE = {"sparse": kvx.Sparse(init_tokens=16, local_tokens=16, pick_tokens=32)}
CASES = {
    "scores": ({}, Q, {**STEP, "scale": 0.3, "softcap": 2, "alibi": 8}),
    "lse": ({}, Q.astype(jnp.bfloat16), {"causal": False, "return_lse": True}),
    "mask": ({}, Q, {"mask": Q[:, 0] > 0, "sink_logits": Q[0, :, 0]}),
    "tree": ({"window": 8}, Q, {**STEP, "mask": np.eye(3) > 0, "positions": [300] * 3}),
    "sparse": (SPARSE, Q[:1], {"sparse": kvx.Sparse(pick_tokens=16, retrieval="q_head")}),
    "sketch": ({"sparse": kvx.Sparse("sketch")}, Q[:1], {"sparse": kvx.Sparse(threshold=9)}),
    "dense": (SPARSE, Q[:1], {"sparse": False, "importance": True}),
    "blocks": (SPARSE, Q[:1], {"blocks": [[0, 3], [1, 2]]}),
}


def filled(**options):
    cache = kvx.Cache(1, 2, 32, **options)
    seq = cache.sequence()
    seq.append(0, normal(3, 300, 2, 32), normal(4, 300, 2, options.get("value_dim", 32)))
    return cache, seq


@pytest.mark.parametrize("name", CASES)
def test_each_option(name):
    cache_options, q, options = CASES[name]
    eager, traced = (filled(**cache_options)[1] for _ in range(2))
    _, out = jax.jit(lambda h, q: kvx.jax.attend(h, 0, q, **options))(kvx.jax.handle(traced), q)
    assert_equal(out, eager.attend(0, q, **options))


def test_a_batch_and_narrower_values():
    cache, seq = filled(value_dim=8)
    eager, traced = (cache.batch([seq.fork(), cache.sequence()]) for _ in range(2))

    @jax.jit
    def step(handle, counts):
        handle = kvx.jax.append(handle, 0, KV, KV[..., :8], counts=counts)
        return kvx.jax.attend(handle, 0, Q, counts=counts, value_dim=8)[1]

    eager.append(0, KV, KV[..., :8], counts=[1, 2])
    assert_equal(step(kvx.jax.handle(traced), jnp.array([1, 2])), eager.attend(0, Q, counts=[1, 2]))


@pytest.mark.parametrize(
    ("dtype", "row", "options"),
    [
        ("float16", 32, {}),
        ("int8", 32, {"key_scale": 0.05, "value_scale": [0.1, 0.05]}),
        (jnp.float8_e4m3fn, 32, {}),
        ("uint8", 34, {"format": "Q8_0"}),
    ],
)
def test_paged_attention_in_a_scan(dtype, row, options):
    k_pool, v_pool = np.zeros((2, 4, 8, 2, row), dtype)
    kvx.ops.store(*normal(5, 2, 32, 2, 32), k_pool, v_pool, range(32), **options)
    options = {**options, "window": 6, "sink_tokens": 1, "return_lse": True}
    arguments, lengths = (Q[None], k_pool, v_pool, np.array([[3, 0]])), np.array([[5], [16]])

    def step(_, length):
        return None, kvx.jax.paged_attention(*arguments, length, **options)

    _, results = jax.jit(lambda lengths: jax.lax.scan(step, None, lengths))(lengths)
    for index, length in enumerate(lengths):
        expected = kvx.ops.paged_attention(*arguments, length, **options)
        assert_equal(tuple(x[index] for x in results), expected)


def test_a_failed_step_that_nothing_reads_gives_a_warning():
    seq = kvx.Cache(1, 2, 32, memory_limit=4096).sequence()
    seq.append(0, *normal(0, 2, 16, 2, 32))
    jax.jit(slow_step)(kvx.jax.handle(seq))
    with pytest.warns(RuntimeWarning, match="earlier step .* memory_limit"):
        assert len(seq) == 16


def test_a_stale_handle_raises():
    step = jax.jit(lambda handle: kvx.jax.attend(handle, 0, Q))
    cache, seq = filled()
    fork = seq.fork()
    handles = [kvx.jax.handle(seq), kvx.jax.handle(fork), jnp.zeros(2, "uint32")]
    seq.free()
    del fork
    gc.collect()
    for handle, message in zip(handles, ["freed", "is stale", "is stale"], strict=True):
        with pytest.raises(RUN_ERRORS, match=message):
            jax.block_until_ready(step(handle))
    assert cache.stats().used_bytes == 0


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"handle": 3}, TypeError, "must come from kvx.jax.handle"),
        ({"layer": jnp.zeros(2, int)}, TypeError, "one integer"),
        ({"layer": 0.5}, RUN_ERRORS, "layer is float32"),
        ({"layer": 4}, RUN_ERRORS, "layer is 4"),
        ({"q": None}, TypeError, "q is None"),
        ({"q": Q.astype("int16")}, RUN_ERRORS, "q has a dtype"),
        ({"k": KV}, RUN_ERRORS, "k"),
        ({"out": Q}, TypeError, "no option 'out'"),
        ({"causal": "no"}, TypeError, "True or False"),
        ({"counts": [3]}, RUN_ERRORS, "Use a batch"),
        ({"value_dim": 8}, RUN_ERRORS, "out has shape"),
    ],
)
def test_bad_input(changes, error, message):
    _, seq = filled()
    with pytest.raises(error, match=message):
        arguments = {"handle": kvx.jax.handle(seq), "layer": 0, "q": Q, **changes}
        jax.block_until_ready(kvx.jax.attend(**arguments))
    assert len(seq) == 300


def test_the_declarations_agree_with_xlas_header():
    includes = f"-I{ROOT / 'src/cpp'}", f"-isystem{jax.ffi.include_dir()}"
    source = TESTS / "graphs" / "xla_abi.cpp"
    run(need_program("c++", "g++"), "-std=c++20", "-fsyntax-only", *includes, source)
