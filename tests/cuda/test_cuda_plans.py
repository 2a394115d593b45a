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
    cache, _ = filled(0, layers=2, **{"device": "cuda", **options})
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
        {"window": [None, 20], "sink_tokens": 2, "max_rollback": 5},
    ],
    ids=str,
)
def test_a_replayed_graph_equals_the_cpus_steps(queries, options, driver):
    (_, batch), (_, twin) = (batch_of([530, 0, 14], device=x, **options) for x in ("cuda", "cpu"))
    shape, stream = {**SHAPE, "queries": queries}, driver.make_stream()
    workspace = sent(np.empty(kvx.cuda.workspace_bytes(batch, **shape), np.uint8))
    plan = Plan(batch, workspace=workspace, **shape)
    q, k, v = (sent(normal(0, 3, queries, heads, 32)) for heads in (8, 2, 2))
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


@pytest.mark.emulator
def test_a_run_only_launches(driver):
    _, batch = batch_of([300])
    plan, q, k = Plan(batch, **SHAPE), sent(normal(0, 1, 1, 8, 32)), sent(normal(1, 1, 1, 2, 32))
    out = sent(np.asarray(q))
    plan.advance()
    with driver.counting("launches", "allocations", "waits", "uploads") as counts:
        plan.run(0, q, k=k, v=k, out=out)
    assert counts == {"launches": 3, "allocations": 0, "waits": 0, "uploads": 0}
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
        ({"format": "int4"}, {}, r"exact_tokens=\(0, 0\)"),
        ({"format": "kv4", "exact_tokens": (0, 0)}, {}, "Use int8 or int4"),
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
