"""kvx's kernels in ExecuTorch's registry, against the float64 model and the stock kernels."""

import itertools
import sys

import ml_dtypes
import numpy as np
import pytest
from support import executorch_build
from support.attention import attention
from support.executorch_process import Process
from support.tolerances import tolerance

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

THREADS = 3
INVALID_ARGUMENT = 0x12
MEMORY_ALLOCATION_FAILED = 0x21
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
# Rounding the output to its type changes it by at most this share.
ROUNDING = {"float32": 0, "float16": 2**-11, "bfloat16": 2**-8}


@pytest.fixture(scope="module")
def process():
    with Process(THREADS) as process:
        yield process


@pytest.fixture(scope="module")
def run(process):
    driver = executorch_build.build("driver") / "libdriver.so"

    def run(arguments, **options):
        name = "sdpa_with_kv_cache" if "new_keys" in arguments else "custom_sdpa"
        result = process.call(
            "executorch_calls.run", driver, name, [*arguments.values()], **options
        )
        result.values = dict(zip(arguments, result.values, strict=True))
        return result

    return run


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(DTYPES[dtype])


def sdpa(batch=2, queries=3, heads=4, kv_heads=2, dim=16, capacity=40, dtype="float32", **changes):
    """Returns custom_sdpa's arguments, in order."""
    arguments = {
        "q": normal(batch, queries, heads, dim, dtype=dtype),
        "keys": normal(batch, capacity, kv_heads, dim, dtype=dtype, seed=1),
        "values": normal(batch, capacity, kv_heads, dim, dtype=dtype, seed=2),
        "start_pos": 7,
        "mask": None,
        "dropout": 0.0,
        "causal": "mask" not in changes,
        "scale": None,
        "out": np.full((batch, queries, heads, dim), 77, DTYPES[dtype]),
    }
    return arguments | changes


def with_kv_cache(arguments, **changes):
    """Turns custom_sdpa's arguments into sdpa_with_kv_cache's."""
    q, keys = arguments["q"], arguments["keys"]
    shape = *q.shape[:2], *keys.shape[2:]
    first = {
        "q": q,
        "new_keys": normal(*shape, dtype=q.dtype.name, seed=3),
        "new_values": normal(*shape, dtype=q.dtype.name, seed=4),
        "keys": keys,
        "values": arguments["values"],
        "start_pos": arguments["start_pos"],
        "seq_len": q.shape[1],
    }
    return first | arguments | changes


def expected(arguments, tokens=None):
    q, keys, values, mask = (arguments[name] for name in ("q", "keys", "values", "mask"))
    if tokens is None:
        tokens = arguments["start_pos"] + q.shape[1] if mask is None else values.shape[1]
    options = {"causal": arguments["causal"], "scale": arguments["scale"]}
    if mask is not None and mask.size:
        options["mask"] = mask
    rows = [attention(x, keys[i, :tokens], values[i, :tokens], **options) for i, x in enumerate(q)]
    return np.stack([out for out, _ in rows])


def assert_near(out, wanted, roundings=1):
    name = out.dtype.name
    error = tolerance(name) + roundings * ROUNDING[name]
    np.testing.assert_allclose(out.astype(float), wanted.astype(float), error, error)


def assert_served(run, arguments, wanted):
    """Checks that kvx ran, and agrees with `wanted` and with the stock kernel."""
    ours, stock = run(arguments), run(arguments, stock=True)
    assert (ours.error, ours.served, ours.message) == (0, 1, "")
    assert (stock.error, stock.served) == (0, 0)
    assert_near(ours.out, wanted)
    # The stock kernel rounds its output, and also its weights.
    assert_near(ours.out, stock.out, roundings=3)
    return ours, stock


SHAPES = {
    "first token": {"queries": 1, "start_pos": 0},
    "last token": {"queries": 1, "start_pos": 39},
    "whole cache": {"queries": 40, "start_pos": 0},
    "one KV head": {"kv_heads": 1, "batch": 1},
    "no groups": {"kv_heads": 4, "batch": 3},
    "odd sizes": {"heads": 9, "kv_heads": 3, "dim": 37},
    "large heads": {"dim": 512},
    "long decode": {"queries": 1, "capacity": 4200, "start_pos": 4096, "dim": 64},
    "long prefill": {"queries": 200, "capacity": 1100, "start_pos": 411, "dim": 64},
    "scale": {"scale": 0.11},
    "zero scale": {"scale": 0.0, "causal": False},
    "negative scale": {"scale": -0.2, "causal": False},
    "dropout is ignored": {"dropout": 0.5},
    "not causal": {"causal": False},
    "not causal, before position 0": {"causal": False, "queries": 9, "start_pos": -4},
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", SHAPES)
def test_attention_without_a_mask(run, case, dtype):
    arguments = sdpa(dtype=dtype, **SHAPES[case])
    assert_served(run, arguments, expected(arguments))


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_causal_attention_with_a_scale_that_is_not_positive(run, scale):
    """The stock kernel scales the -inf of hidden tokens too, and gives NaN."""
    arguments = sdpa(scale=scale)
    assert_near(run(arguments).out, expected(arguments))


def make_mask(kind, queries, capacity):
    ages = np.arange(queries)[:, None] + capacity // 2 - np.arange(capacity)
    if kind == "biases":
        return normal(queries, capacity)
    visible = {
        "causal": ages >= 0,
        "finite": ages >= 0,
        "window": (ages >= 0) & (ages < 9),
        "ring": np.roll((ages >= 0) & (ages < 9), capacity // 2 + 3, axis=1),
        "first query sees most": (ages >= 0)[::-1],
    }[kind]
    hidden = np.finfo(np.float32).min if kind == "finite" else -np.inf
    return np.where(visible, 0, hidden).astype(np.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("queries, capacity", [(1, 40), (5, 40), (1, 1300), (70, 1300)])
@pytest.mark.parametrize(
    "kind", ["causal", "finite", "window", "ring", "biases", "first query sees most"]
)
def test_a_mask_covers_the_cache_whatever_start_pos_is(run, kind, queries, capacity, dtype):
    mask = make_mask(kind, queries, capacity)
    arguments = sdpa(queries=queries, capacity=capacity, dtype=dtype, mask=mask, start_pos=10**6)
    assert_served(run, arguments, expected(arguments))


@pytest.mark.parametrize("queries", [1, 40])
def test_a_row_that_is_padded_with_the_least_float_averages_the_values(run, queries):
    mask = np.full((queries, 600), np.finfo(np.float32).min)
    arguments = sdpa(queries=queries, capacity=600, mask=mask)
    assert_served(run, arguments, expected(arguments))


def test_a_mask_that_shows_one_token(run):
    mask = np.full((3, 40), -np.inf, np.float32)
    mask[:, 0] = 0
    arguments = sdpa(mask=mask)
    assert_served(run, arguments, expected(arguments))


@pytest.mark.parametrize(
    "changes", [{"mask": np.zeros((0, 0), np.float32)}, {"causal": False, "start_pos": -3}]
)
def test_calls_that_see_the_whole_cache_as_in_the_stock_kernel(run, changes):
    arguments = sdpa(**changes)
    assert_served(run, arguments, expected(arguments, tokens=40))


@pytest.mark.parametrize("blind", [slice(1, 2), slice(None)])
def test_a_query_that_sees_nothing_gives_zeros(run, blind):
    arguments = sdpa(mask=make_mask("causal", 3, 40))
    arguments["mask"][blind] = -np.inf
    result = run(arguments)
    assert (result.error, result.served) == (0, 1)
    assert not result.out[:, blind].any()
    assert np.isnan(run(arguments, stock=True).out[:, blind]).all()
    assert_near(result.out, expected(arguments))


@pytest.mark.parametrize("changes", [{"start_pos": 20}, {"mask": make_mask("causal", 3, 40)}])
def test_the_unfilled_part_of_a_cache_may_hold_anything(run, changes):
    arguments = sdpa(**changes)
    wanted = expected(arguments)
    arguments["keys"][:, 23:] = arguments["values"][:, 23:] = np.nan
    assert_near(run(arguments).out, wanted)


def test_caches_may_be_larger_than_the_call_needs(run):
    arguments = sdpa(keys=normal(3, 50, 2, 16), values=normal(4, 40, 2, 16))
    assert_served(run, arguments, expected(arguments))


def test_out_takes_the_shape_of_the_query(run):
    arguments = sdpa(out=np.zeros((2, 30, 4, 16), np.float32))
    ours, _ = assert_served(run, arguments, expected(arguments))
    assert ours.out.shape == arguments["q"].shape


@pytest.mark.parametrize("changes", [{"queries": 0}, {"batch": 0}])
def test_an_empty_query(run, changes):
    result = run(sdpa(**changes))
    assert (result.error, result.served, result.out.size) == (0, 1, 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "changes", [{}, {"start_pos": 37}, {"causal": False}, {"mask": make_mask("causal", 3, 40)}]
)
def test_sdpa_with_kv_cache_stores_and_attends(run, changes, dtype):
    arguments = with_kv_cache(sdpa(dtype=dtype, **changes))
    stored = {name: arguments[name].copy() for name in ("keys", "values")}
    start = arguments["start_pos"]
    for name, cache in stored.items():
        cache[:, start : start + 3] = arguments[f"new_{name}"]
    for result in assert_served(run, arguments, expected(arguments | stored)):
        for name, cache in stored.items():
            assert result.values[name].tobytes() == cache.tobytes()


BAD_CALLS = {
    "start_pos is 38 and the call has 3 tokens": sdpa(start_pos=38),
    "start_pos is -1 ": sdpa(start_pos=-1),
    "start_pos is 9223372036854775807 ": sdpa(start_pos=2**63 - 1),
    "start_pos is 39 ": sdpa(start_pos=39, causal=False),
    "start_pos is not an integer": sdpa(start_pos=1.5),
    "scale is not a float": sdpa(scale=True),
    "attn_mask and is_causal are both set": sdpa(mask=normal(3, 40), causal=True),
    "attn_mask has shape (3, 10) but must be (queries, cache tokens) = (3, 40)": sdpa(
        mask=normal(3, 10)
    ),
    "attn_mask has shape (1, 40)": sdpa(mask=normal(1, 40)),
    "the key cache has shape (2, 40, 3, 16) but query has (2, 3, 4, 16)": sdpa(kv_heads=3),
    "the key cache has shape (2, 40, 0, 16)": sdpa(kv_heads=0),
    "the key cache has shape (1, 40, 2, 16)": sdpa(keys=normal(1, 40, 2, 16)),
    "the key cache has shape (2, 8, 2, 16) but the value cache": sdpa(keys=normal(2, 8, 2, 16)),
    "the value cache has shape (2, 40, 2, 8)": sdpa(values=normal(2, 40, 2, 8)),
    "the value cache has (2, 40, 1, 16)": sdpa(values=normal(2, 40, 1, 16)),
    "out has shape (2, 1, 4, 16) and cannot take": sdpa(out=normal(2, 1, 4, 16)),
    "start_pos is 40 ": with_kv_cache(sdpa(start_pos=40, mask=normal(3, 40))),
    "start_pos is -2 ": with_kv_cache(sdpa(start_pos=-2, causal=False)),
    "key has shape (2, 3, 4, 16)": with_kv_cache(sdpa(), new_keys=normal(2, 3, 4, 16)),
    "value has shape (1, 3, 2, 16)": with_kv_cache(sdpa(), new_values=normal(1, 3, 2, 16)),
    "the call has 34 tokens": with_kv_cache(sdpa(), new_values=normal(2, 34, 2, 16)),
    "attn_mask has shape (3, 41)": with_kv_cache(sdpa(mask=normal(3, 41))),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named_and_changes_nothing(run, message):
    arguments = BAD_CALLS[message]
    result = run(arguments)
    assert (result.error, result.served) == (INVALID_ARGUMENT, 0)
    assert "kvx: llama::" in result.message and message in result.message
    assert result.message.endswith(".\n"), "ExecuTorch cut the message short"
    np.testing.assert_equal(result.values, arguments)


def test_a_tensor_without_memory(run):
    result = run(sdpa(), fields={-1: {"data": None}})
    assert result.error == INVALID_ARGUMENT and "out has no memory" in result.message


@pytest.mark.parametrize(
    "arguments", [sdpa(dim=2056), with_kv_cache(sdpa(dim=2056)), sdpa(scale=float("nan"))]
)
def test_a_call_beyond_the_limits_of_kvx_goes_to_the_stock_kernel(run, arguments):
    ours, stock = run(arguments), run(arguments, stock=True)
    assert (ours.error, ours.served) == (0, 0)
    assert not (ours.out == 77).any()
    np.testing.assert_equal(ours.values, stock.values)


@pytest.mark.parametrize(
    "changes, fields",
    [
        ({"q": normal(2, 3, 4, 16).astype(np.float64)}, {}),
        ({"keys": normal(2, 40, 2, 16, dtype="float16")}, {}),
        ({"mask": np.ones((3, 40), bool)}, {}),
        ({"mask": normal(1, 1, 3, 40)}, {}),
        ({"mask": normal(3, 40)}, {4: {"dim_order": (1, 0)}}),
        ({}, {1: {"dim_order": (0, 2, 1, 3)}}),
    ],
)
def test_other_types_and_dim_orders_get_the_answer_of_the_stock_kernel(run, changes, fields):
    result = run(sdpa(**changes), fields=fields)
    assert (result.error, result.served) == (INVALID_ARGUMENT, 0)
    assert "op_sdpa.cpp" in result.message and "kvx" not in result.message


def test_it_runs_on_all_threads_of_executorch_and_starts_none(run):
    arguments = sdpa(queries=64, capacity=4096, start_pos=4000, dim=64)
    result = run(arguments)
    assert (result.served, result.pool_tasks, result.new_threads) == (1, THREADS, set())
    assert_near(result.out, expected(arguments))


def test_each_allocation_may_fail(run):
    arguments = sdpa(**SHAPES["long prefill"])
    for allocation in itertools.count(1):
        result = run(arguments, failing_allocation=allocation)
        if result.error == 0:
            break
        assert result.error == MEMORY_ALLOCATION_FAILED and "no memory" in result.message
    assert allocation > 2
    assert_near(result.out, expected(arguments))


def test_a_second_library_with_the_kernel_leaves_the_first_in_place(process, run):
    assert run(sdpa()).served == 1
    second = executorch_build.build("kvx_kernel") / "libkvx_kernel.so"
    process.call("executorch_calls.register", second)
    assert run(sdpa()).served == 1
