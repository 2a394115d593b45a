"""Plans, run directly and replayed from CUDA graphs."""

import kvx
import numpy as np
import pytest
import torch
from kvx.cuda import Plan
from support import model
from support.caches import filled, step
from support.cuda_tensors import needs_torch_gpu, sent
from support.model import contents, normal

pytestmark = pytest.mark.cuda
SHAPE = {"query_heads": 8, "max_tokens": 700}


def batch_of(lengths, **options):
    cache, _ = filled(0, layers=2, **{"device": "cuda", "precision": "exact", **options})
    batch = cache.batch(cache.sequence() for _ in lengths)
    for seq, length in zip(batch, lengths, strict=True):
        step(cache, seq, length, seed=length)
    return cache, batch


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize(
    "options",
    [
        {"format": "int8"},
        {"format": "int4", "exact_tokens": (0, 0), "block_size": 3},
        {"format": "int4"},
        {"format": "int8", "exact_tokens": (2, 3), "window": [None, 20], "dim": 64},
        {"format": "bfloat16", "dim": 64},
        {"window": [None, 20], "sink_tokens": 2, "max_rollback": 5},
    ],
    ids=str,
)
def test_a_replayed_graph_equals_the_cpus_steps(queries, options, driver):
    (_, batch), (_, twin) = (batch_of([530, 0, 14], device=x, **options) for x in ("cuda", "cpu"))
    shape, stream = {**SHAPE, "queries": queries}, driver.make_stream()
    dim = options.get("dim", 32)
    workspace = sent(np.empty(kvx.cuda.workspace_bytes(batch, **shape), np.uint8))
    plan = Plan(batch, workspace=workspace, **shape)
    q, k, v = (sent(normal(0, 3, queries, heads, dim)) for heads in (8, 2, 2))
    outs = [(sent(np.asarray(q)), sent(np.asarray(q)[..., 0])) for _ in range(2)]
    extras = {"softcap": 4.0, "sink_logits": sent(normal(0, 8))}
    kvx.cuda.synchronize()
    with driver.capture(stream) as graph:
        for layer, (out, lse) in enumerate(outs):
            plan.run(layer, q, k=k, v=v, out=out, lse=lse, **extras)
    graph[0]()  # before the first advance, it does nothing
    for turn in range(6):
        inputs = [normal([turn, i], *x.shape) for i, x in enumerate((q, k, v))]
        plan.advance(stream=stream)
        for target, x in zip((q, k, v), inputs, strict=True):
            driver.start_write(driver.address(target), x, stream)
        graph[0]()
        named = {"k": inputs[1], "v": inputs[2], "softcap": 4.0, "sink_logits": normal(0, 8)}
        expected = [twin.attend(i, inputs[0], return_lse=True, **named) for i in range(2)]
        # These edits are in another stream, and must still come after the replay.
        for own in (batch, twin) if turn == 2 else ():
            own.accept(queries, [[0], [], [queries - 1]])
            own.reorder([0, 2, 2])
        for found, wanted in zip(outs, expected, strict=True):
            model.assert_close([driver.consume(x, stream) for x in found], wanted, 2e-4)
    assert all(contents(a, 1) == contents(b, 1) for a, b in zip(batch, twin, strict=True))


def replayed_steps(batch, driver, queries, dim, **shape):
    """Captures a step of two layers. Returns a function that replays it, and gives the outputs."""
    plan, stream = Plan(batch, queries=queries, **SHAPE | shape), driver.make_stream()
    tensors = [sent(normal(0, len(batch), queries, heads, dim)) for heads in (8, 2, 2)]
    outs = [sent(np.asarray(tensors[0])) for _ in range(2)]
    kvx.cuda.synchronize()
    with driver.capture(stream) as graph:
        for layer, out in enumerate(outs):
            plan.run(layer, tensors[0], k=tensors[1], v=tensors[2], out=out)

    def replay(*inputs):
        plan.advance(stream=stream)
        for target, x in zip(tensors, inputs, strict=True):
            driver.start_write(driver.address(target), x, stream)
        graph[0]()
        return [driver.consume(out, stream) for out in outs]

    return replay


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("options", [{}, {"exact_tokens": (0, 0)}, {"window": 50}], ids=str)
def test_kv4_is_centred_between_the_replays(queries, options, driver):
    options = {"format": "kv4", "dim": 64, **options}
    (_, batch), (_, twin) = (batch_of([92, 61], device=x, **options) for x in ("cuda", "cpu"))
    replay = replayed_steps(batch, driver, queries, 64)
    for turn in range(7):
        q, k, v = (normal([turn, heads], 2, queries, heads, 64) for heads in (8, 2, 2))
        expected = [twin.attend(layer, q, k=k, v=-v) for layer in range(2)]
        outs = np.stack(replay(q, k, -v))
        # A step's later queries may see tokens that only the twin has centred by then.
        model.assert_close([outs[:, :, 0]], [np.stack(expected)[:, :, 0]], 2e-4)
        for own in (batch, twin) if turn == 4 else ():
            own.reorder([1, 0])  # Each has a frame of its own.
    assert all(contents(a, 1) == contents(b, 1) for a, b in zip(batch, twin, strict=True))


def test_a_long_step_keeps_the_copies_of_all_layers_until_it_has_run():
    options = {"format": "int8", "exact_tokens": (1, 8), "heads": 1}
    (_, batch), (_, twin) = (batch_of([20], device=x, **options) for x in ("cuda", "cpu"))
    plan = Plan(batch, query_heads=1, max_tokens=400, queries=260)
    inputs = normal(0, 2, 3, 1, 260, 1, 32)
    expected = [twin.attend(layer, q, k=k, v=v) for layer, (q, k, v) in enumerate(inputs)]
    plan.advance()
    for layer in 1, 0:
        q, k, v = map(sent, inputs[layer])
        out = plan.run(layer, q, k=k, v=v, out=sent(inputs[0, 0]))
        model.assert_close([out], [expected[layer]], 2e-4)


def test_a_cohort_is_centred_after_the_replay_in_another_stream_that_filled_it(driver):
    (_, batch), (_, twin) = (batch_of([63], device=x, format="kv4") for x in ("cuda", "cpu"))
    plan, stream = Plan(batch, **SHAPE), driver.make_stream()
    q, k = normal(0, 1, 1, 8, 32), normal(1, 1, 1, 2, 32)
    tensors = {"q": sent(q), "k": sent(k), "v": sent(k), "out": sent(q)}
    kvx.cuda.synchronize()
    with driver.capture(stream) as graph:
        for layer in range(2):
            plan.run(layer, **tensors)
            twin.attend(layer, q, k=k, v=k)
    plan.advance(stream=stream)
    graph[0]()
    plan.advance()
    batch[0].truncate(64)
    assert contents(batch[0], 2) == contents(twin[0], 2)


def test_a_plan_for_many_queries_follows_the_caches_precision(driver):
    options = {"format": "int8", "dim": 64, "exact_tokens": (1, 4)}
    _, batch = batch_of([300], precision="fast", **options)
    _, twin = batch_of([300], device="cpu", **options)
    q, k = normal(0, 1, 10, 8, 64), normal(1, 1, 10, 2, 64)
    out = replayed_steps(batch, driver, 10, 64)(q, k, k)[0]
    expected = twin.attend(0, q, k=k, v=k)
    model.assert_near(out, expected)
    assert np.abs(out - expected).max() > 2e-5


@pytest.mark.emulator
@pytest.mark.parametrize(("lengths", "parts"), [([4000, 9, 9], 9), ([1000, 1000, 1000], 9)])
def test_a_plan_splits_by_the_true_lengths(lengths, parts, driver):
    _, batch = batch_of(lengths)
    q, k = normal(0, 3, 1, 8, 32), normal(1, 3, 1, 2, 32)
    replay = replayed_steps(batch, driver, 1, 32, max_tokens=20_000)
    with driver.counting("blocks that copy") as counts:
        replay(q, k, k)
    # Two layers of two heads. Split as if all were as long, the first would have a third of them.
    assert counts["blocks that copy"] >= 4 * parts


@pytest.mark.emulator
def test_a_run_only_launches(driver):
    _, batch = batch_of([300])
    plan, q, k = Plan(batch, **SHAPE), sent(normal(0, 1, 1, 8, 32)), sent(normal(1, 1, 1, 2, 32))
    out = sent(np.asarray(q))
    plan.advance()
    with driver.counting("launches", "allocations", "waits", "uploads") as counts:
        plan.run(0, q, k=k, v=k, out=out)
    assert counts == {"launches": 2, "allocations": 0, "waits": 0, "uploads": 0}
    expected, _ = model.attention(np.asarray(q)[0], *batch[0].read(0))
    model.assert_close(np.asarray(out), [expected], 2e-5)


@pytest.mark.emulator
def test_the_emulator_refuses_to_allocate_or_wait_in_a_capture(driver):
    stream = driver.make_stream()
    for call in ("cuMemAlloc_v2", None, 8), ("cuStreamSynchronize", stream):
        with (
            pytest.raises(AssertionError, match="EndCapture gave error 901"),
            driver.capture(stream),
        ):
            driver.call(*call)


def test_other_calls_refuse_a_capture_and_leave_it_whole(driver):
    cache, batch = batch_of([20])
    seq, x, slots = batch[0], sent(normal(0, 1, 2, 32)), sent([1])
    garbage = [batch_of([3000])]
    pool, before = sent(np.zeros((2, 2, 32), "f")), contents(seq, 2)
    kvx.cuda.synchronize()
    with driver.capture(stream := driver.make_stream()) as graph:
        for call in (
            lambda: seq.append(0, x, x),
            lambda: seq.attend(0, x),
            lambda: seq.accept(3, [2]),
            lambda: cache.reserve(1000),
            lambda: kvx.ops.store(x, x, pool, pool, [0]),
            lambda: np.asarray(x),
        ):
            with pytest.raises(kvx.DeviceError, match="being captured"):
                call()
        garbage.clear()
        kvx.ops.store(x, x, pool, pool, slots)
    graph[0]()
    np.testing.assert_array_equal(driver.consume(pool, stream)[1:], x)
    assert contents(seq, 2) == before


@pytest.mark.parametrize(
    ("options", "changes", "reason"),
    [
        ({"device": "cpu"}, {}, "plans are for CUDA"),
        ({"sparse": True}, {}, "Leave out sparse"),
        ({"format": "kv4"}, {}, "holds 10 tokens, and the host balances kv4 by the first 32"),
        ({"memory_limit": 0, "spill_to_host": True}, {}, "layer 0 has spilled"),
        ({}, {"query_heads": 3}, "no multiple"),
        ({}, {"max_tokens": 9}, "holds 10 tokens"),
    ],
)
def test_what_is_not_supported_says_why(options, changes, reason):
    _, batch = batch_of([10], **options)
    answer = kvx.cuda.supports(batch, **SHAPE | changes)
    with pytest.raises(ValueError, match=reason) as raised:
        Plan(batch, **SHAPE | changes)
    assert not answer and answer.reason in str(raised.value)
    assert kvx.cuda.supports(batch_of([10])[1], **SHAPE)


def test_misuse():
    cache, batch = batch_of([10])
    q, out = sent(normal(0, 1, 1, 8, 32)), sent(normal(0, 1, 1, 8, 32))
    with pytest.raises(ValueError, match=r"workspace has shape \(8,\) .* at least \d+ bytes"):
        Plan(batch, workspace=sent(np.zeros(8, "u1")), **SHAPE)
    plan = Plan(batch, query_heads=8, max_tokens=11)
    with pytest.raises(ValueError, match=r"Call advance\(\)"):
        plan.run(0, q, out=out)
    plan.advance()
    for changes, error, message in (
        ({"q": np.asarray(q)}, kvx.DeviceError, "q is on cpu"),
        ({"q": sent(normal(0, 1, 1, 4, 32))}, ValueError, r"must have shape \(1, 1, 8, 32\)"),
        ({"out": q}, ValueError, "out overlaps q"),
        ({"out": None}, ValueError, "out is missing"),
        ({"k": q}, ValueError, "both k and v"),
        ({"layer": 2}, IndexError, "layer is 2"),
    ):
        with pytest.raises(error, match=message):
            plan.run(**{"layer": 0, "q": q, "out": out, **changes})
    with pytest.raises(ValueError, match="max_tokens is 11"):
        plan.advance()
    batch[0].truncate(5)
    with pytest.raises(ValueError, match="sequences were edited"):
        plan.run(0, q, out=out)
    cache.reserve(1 << 20)
    with pytest.raises(ValueError, match="memory has moved"):
        plan.advance()
    assert len(batch[0]) == 5


@needs_torch_gpu
def test_torchs_graphs():
    _, batch = batch_of([500])
    plan, graph = Plan(batch, **SHAPE), torch.cuda.CUDAGraph()
    q, k = torch.randn(1, 1, 8, 32, device="cuda"), torch.randn(1, 1, 2, 32, device="cuda")
    with torch.cuda.graph(graph):
        out = plan.run(0, 2 * q, k=k, v=k, out=torch.empty_like(q))
    for _ in range(3):
        plan.advance()
        q.normal_()
        graph.replay()
        expected, _ = model.attention(2 * q[0].cpu().numpy(), *batch[0].read(0))
        model.assert_close(out.cpu().numpy(), [expected], 2e-5)
