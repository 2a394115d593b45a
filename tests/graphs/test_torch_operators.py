"""Sequences, batches and kvx.ops under torch.compile and torch.export."""

import gc
import io
import subprocess
import sys
import threading

import kvx
import numpy as np
import pytest
import torch
from support import model
from support.graphs import Function, compiled, count_graphs, fresh_compiler  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def normal(seed, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_equal(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def filled(length=40, **options):
    cache = kvx.Cache(1, 2, 32, **options)
    sequences = [cache.sequence(), cache.sequence()]
    for seed, seq in enumerate(sequences):
        seq.append(
            0, normal(seed, length, 2, 32), normal(9, length, 2, options.get("value_dim", 32))
        )
    return sequences[0], cache.batch(sequences)


def two_layers(seq, q, k, v):
    hidden = seq.attend(0, q * 2, k=k, v=v)
    seq.append(1, k + 1, v)
    return seq.attend(1, hidden)


def test_200_growing_steps_and_a_rollback():
    step = compiled(two_layers, backend="inductor")
    cache = kvx.Cache(2, 2, 32, format="float32")
    eager, traced = cache.sequence(), cache.sequence()
    for index, count in enumerate([7, *[1] * 200]):
        if index == 120:
            eager.truncate(50)
            traced.truncate(50)
        q, k, v = (normal(3 * index + i, count, heads, 32) for i, heads in enumerate((4, 2, 2)))
        out = step(traced, q, k, v)
        assert_equal(out, two_layers(eager, q, k, v))
    assert len(traced) == 131 and count_graphs() <= 2

    layers = [[np.asarray(x) for x in traced.read(layer)] for layer in range(2)]
    hidden, _ = model.attention(2 * q.numpy(), *layers[0])
    np.testing.assert_allclose(out, model.attention(hidden, *layers[1])[0], atol=1e-5)

    graphs = count_graphs()
    assert_equal(step(kvx.Cache(2, 2, 32).sequence(), q, k, v).shape, q.shape)
    assert count_graphs() == graphs


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_calls_keep_their_order_between_a_batch_and_its_sequences(backend):
    def calls(seq, batch, x):
        seq.append(0, x[0].exp(), x[0])
        batch.attend(0, x, k=x, v=x)  # Nothing uses this result.
        before = seq.attend(0, x[1])
        seq.truncate(len(seq) - 1)
        seq.append(0, x[1], x[1])
        seq.append(0, x[1], x[1])
        return before, seq.attend(0, x[1]), torch.arange(2) + seq.position + seq.length(0)

    eager, traced = filled(format="float16"), filled(format="float16")
    function = compiled(calls, backend)
    for seed in range(3):
        x = normal(seed, 2, 1, 2, 32)
        torch.testing.assert_close(function(*traced, x), calls(*eager, x))
    assert [len(seq) for seq in traced[1]] == [49, 43] and count_graphs() == 1


Q, KV = normal(1, 3, 4, 32), normal(2, 3, 2, 32)
STEP = {"k": KV, "v": KV}
SPARSE = {"sparse": kvx.Sparse(init_tokens=16, local_tokens=16, pick_tokens=32), "length": 300}
CACHE_CALLS = {
    "scores": ({}, lambda seq, _: seq.attend(0, Q, **STEP, scale=0.3, softcap=2, alibi=8)),
    "lse": ({}, lambda seq, _: seq.attend(0, Q.bfloat16(), causal=False, return_lse=True)),
    "mask": ({}, lambda seq, _: seq.attend(0, Q, mask=Q[:, 0] > 0, sink_logits=Q[0, :, 0])),
    "tree": (
        {"window": 8},
        lambda seq, _: seq.attend(0, Q, **STEP, mask=torch.eye(3) > 0, positions=[40, 40, 40]),
    ),
    "out": ({}, lambda seq, _: seq.attend(0, Q.half(), out=torch.zeros(4, 3, 32).transpose(0, 1))),
    "narrow values": ({"value_dim": 8}, lambda seq, _: seq.attend(0, Q)),
    "gradients": ({}, lambda seq, _: seq.attend(0, Q * torch.nn.functional.relu(WEIGHT))),
    "sparse": (SPARSE, lambda seq, _: seq.attend(0, Q[:1], sparse=FEWER, importance=True)),
    "dense": (SPARSE, lambda seq, _: seq.attend(0, Q[:1], sparse=False)),
    "blocks": (SPARSE, lambda seq, _: seq.attend(0, Q[:1], blocks=[[0, 3], [1, 2]])),
    "packed": ({}, lambda _, batch: batch.attend(0, Q, **STEP, counts=[1, 2], return_lse=True)),
    "append": ({}, lambda _, batch: batch.append(0, KV, KV, counts=torch.tensor([3, 0]))),
}
WEIGHT = torch.ones(32, requires_grad=True)
FEWER = kvx.Sparse(pick_tokens=16, retrieval="q_head")


def exported(function, *arguments, **options):
    return torch.export.export(Function(function), arguments, **options).module()


def stored(batch):
    return [seq.read(0, len(seq) - 4, like=Q) for seq in batch]


@pytest.mark.parametrize("way", ["compile", "export"])
@pytest.mark.parametrize("name", CACHE_CALLS)
def test_each_option(name, way):
    options, call = CACHE_CALLS[name]
    eager, traced = filled(**options), filled(**options)

    def step(_):  # torch cannot export a function with several constants and no input.
        return call(*traced)

    function = compiled(step) if way == "compile" else exported(step, torch.ones(1))
    assert_equal(function(torch.ones(1)), call(*eager))
    assert_equal(stored(traced[1]), stored(eager[1]))


def pools():
    return {
        "floats": normal(3, 2, 4, 8, 2, 32, dtype=torch.float16),
        "bytes": torch.zeros(2, 4, 8, 2, 34, dtype=torch.uint8),
        "codes": torch.zeros(2, 4, 8, 2, 32, dtype=torch.int8),
        "scales": torch.ones(4, 8, 2),
    }


def store_and_attend(pool, **options):
    kvx.ops.store(KV, -KV, pool[0], pool[1], [8, 9, 10], **options)
    return kvx.ops.paged_attention(Q[None], pool[0], pool[1], [[1]], torch.tensor([3]), **options)


def paged(pool, **options):
    return kvx.ops.paged_attention(Q[None], pool[0], pool[1], [[3, 0]], [13], **options)


def merge(pool):
    outs, lses = zip(*(paged(x, return_lse=True) for x in (pool, pool.flip(0))), strict=True)
    return kvx.ops.merge_attention(outs, torch.stack(lses))


POOL_CALLS = {
    "cast": lambda p: store_and_attend(p["floats"]),
    "q8_0": lambda p: store_and_attend(p["bytes"], format="Q8_0"),
    "int8": lambda p: store_and_attend(p["codes"], key_scale=p["scales"], value_scale=[0.1, 0.05]),
    "window": lambda p: paged(p["floats"], window=4, sink_tokens=1, out=torch.zeros(1, 3, 4, 32)),
    "copy": lambda p: kvx.ops.copy_slots([p["floats"][0], p["floats"][1]], [0, 1], [1, 3]),
    "drafts": lambda p: kvx.ops.accept_drafts([p["floats"][1]], [0, 2], [1, 3], [7], rewind=4),
    "merge": lambda p: merge(p["floats"]),
    "rotate": lambda p: kvx.ops.rotate(p["floats"].transpose(0, 1)),
}


@pytest.mark.parametrize("way", ["compile", "export"])
@pytest.mark.parametrize("name", POOL_CALLS)
def test_each_op(name, way):
    call, eager, traced = POOL_CALLS[name], pools(), pools()
    function = compiled(call) if way == "compile" else exported(call, pools())
    assert_equal(function(traced), call(eager))
    assert_equal(traced, eager)


def test_inductor_takes_every_operator_and_copies_no_pool():
    def calls(seq, batch, p):
        steps = [CACHE_CALLS[name][1](seq, batch) for name in ("lse", "packed", "out", "append")]
        return steps, [call(p) for call in POOL_CALLS.values()]

    eager, traced = pools(), pools()
    function = compiled(calls, "inductor")
    assert_equal(function(*filled(), traced), calls(*filled(), eager))
    assert_equal(traced, eager)

    store = compiled(lambda k, v: kvx.ops.store(KV, KV, k, v, [0, 1, 2]), "inductor")
    _, (code,) = torch._inductor.utils.run_and_get_code(store, *torch.zeros(2, 4096, 2, 32).clone())
    assert "kvx.store" in code and "empty_strided_cpu((4096" not in code


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "kvx":
            self.calls[operator] = tree_map_only(torch.Tensor, torch.clone, (args, kwargs or {}))
        return operator(*args, **kwargs or {})


def test_opcheck_passes_for_every_operator():
    seq, _ = filled()

    def calls(p):
        seq.append(0, KV, KV)
        seq.truncate(40)
        lengths = torch.zeros(1) + seq.length(0) + seq.position
        results = lengths, [seq.attend(0, Q, **x) for x in ({}, {"alibi": 8}, {"return_lse": True})]
        return results, [call(p) for call in POOL_CALLS.values()]

    program = exported(calls, pools())
    with Recorder() as recorder:
        program(pools())
    assert len(recorder.calls) == 14
    for operator, (args, kwargs) in recorder.calls.items():
        torch.library.opcheck(operator, args, kwargs)
        if operator._overloadname == "exported":
            torch.library.opcheck(operator.overloadpacket.default, (torch.zeros(1), *args), kwargs)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_steps_its_sequence_until_that_is_gone(strict):
    cache = kvx.Cache(2, 2, 32)
    eager, held = cache.sequence(), [cache.sequence()]
    module = Function(lambda *tensors: two_layers(held[0], *tensors))
    program = torch.export.export(module, (Q, KV, -KV), strict=strict)
    assert len(held[0]) == 0

    file = io.BytesIO()
    torch.export.save(program, file)
    steps = [x.module() for x in (program, torch.export.load(file), program.run_decompositions())]
    for step in steps * 2:
        assert_equal(step(Q, KV, -KV), two_layers(eager, Q, KV, -KV))

    held[0].free()
    with pytest.raises(ValueError, match="freed"):
        steps[0](Q, KV, -KV)
    held.clear()
    torch.compiler.reset()
    gc.collect()
    with pytest.raises(ValueError, match="was made with is gone"):
        steps[1](Q, KV, -KV)


def test_a_saved_program_finds_no_sequence_in_another_process(tmp_path):
    seq, _ = filled()
    for name, call in ("step", lambda q: seq.attend(0, q)), ("rotate", kvx.ops.rotate):
        torch.export.save(torch.export.export(Function(call), (Q,)), tmp_path / f"{name}.pt2")
    program = """if True:
        import kvx.torch, torch
        seq, q = kvx.Cache(1, 2, 32).sequence(), torch.ones(3, 4, 32)
        assert torch.equal(torch.export.load("rotate.pt2").module()(q), kvx.ops.rotate(q))
        torch.export.load("step.pt2").module()(q)
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert b"ValueError: attend: the sequence, batch or cache that" in done.stderr


@pytest.mark.parametrize(
    "call",
    [
        lambda seq, _: seq.keep([0]),
        lambda seq, _: seq.read(0),
        lambda _, batch: batch.reorder([1, 0]),
        lambda seq, _: seq.append(0, *np.ones((2, 1, 2, 32), "f")),
    ],
)
def test_export_refuses_a_call_that_it_would_leave_out(call):
    seq, batch = filled()
    with pytest.raises(RuntimeError, match=r"torch\.export can record only"):
        exported(lambda: call(seq, batch))
    assert len(seq) == 40


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_other_calls_break_the_graph_and_work():
    def calls(seq, batch, q):
        with kvx.Queue() as queue:
            queued = seq.attend(0, q * 2, k=KV, v=KV, queue=queue)
        seq.accept(3, torch.tensor([0, 2]))
        seq.keep(torch.arange(1, 42))
        seq.write(0, 0, KV * 2, KV)
        fork = seq.fork()
        keys, _ = fork.read(0, like=q)
        array = kvx.from_dlpack(q + 1)
        from_array = torch.from_dlpack(fork.attend(0, array[1:]))
        batch.reorder(torch.tensor([1, 0]))
        return queued, keys + len(fork), from_array, seq.attend(0, q) * seq.position

    assert_equal(torch.compile(calls, backend="eager")(*filled(), Q), calls(*filled(), Q))


@pytest.mark.parametrize("kind", [float, np.float64, torch.tensor])
def test_numbers_may_vary_and_may_be_numpys_or_torchs(kind):
    def step(seq, layer, scale, kept, pool):
        seq.truncate(kept)
        return seq.attend(layer, Q, **STEP, scale=scale), paged(pool, scale=scale, window=kept)

    whole = {float: int, np.float64: np.int64}.get(kind, kind)
    eager, traced, function = filled()[0], filled()[0], compiled(step)
    for count in range(2, 14):
        arguments = whole(0), kind(1 / count), whole(40 - count), pools()["floats"]
        assert_equal(function(traced, *arguments), step(eager, *arguments))
    assert count_graphs() <= 2


def test_a_decomposed_program_reads_each_position_afresh():
    seq, _ = filled()
    program = torch.export.export(Function(lambda x: x + seq.position), (torch.zeros(1),))
    step = program.run_decompositions().module()
    for length in 30, 20:
        seq.truncate(length)
        assert step(torch.zeros(1)) == length
    with pytest.raises(RuntimeError, match=r"Use seq\.length"):
        exported(lambda x: x + len(seq), torch.zeros(1))


def test_errors_are_those_of_an_eager_call():
    seq = kvx.Cache(1, 2, 32, memory_limit=4096).sequence()
    step = compiled(lambda layer, x: seq.attend(layer, x, k=x, v=x))
    with pytest.raises(IndexError, match="layer is 3"):
        step(3, KV)
    with pytest.raises(kvx.CacheFullError) as raised:
        step(0, normal(0, 17, 2, 32))
    assert (raised.value.needed_bytes, len(seq)) == (8192, 0)


def test_another_thread_stays_eager_during_an_export():
    seq, results = filled()[0], []

    def export_slowly(q):
        thread = threading.Thread(target=lambda: results.append(seq.fork().attend(0, Q.numpy())))
        thread.start()
        thread.join()
        return q + 1

    exported(export_slowly, Q)
    assert_equal(tree_leaves(results)[0], seq.attend(0, Q.numpy()))


def test_kvx_imports_and_attends_without_torch():
    program = """if True:
        import sys
        sys.modules["torch"] = sys.modules["jax"] = sys.modules["ml_dtypes"] = None
        import kvx
        x = kvx.asarray([[[1.5] * 8]], "bfloat16")
        print(kvx.Cache(1, 1, 8).sequence().attend(0, x, k=x, v=x)[0, 0, :2])
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "kvx.Array([1.5, 1.5], dtype=bfloat16, device=cpu)\n", done.stderr
