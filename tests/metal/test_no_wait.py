"""Calls on Metal that do not wait: in kvx's own queue, torch's stream and MLX's encoder."""

import ctypes
import gc
from types import SimpleNamespace

import kvx
import numpy as np
import pytest
import torch
from kvx import _core, _mps
from support import metal_host, mlx_table, model
from support.caches import filled
from support.capsules import GpuTensor
from support.model import normal

pytestmark = [pytest.mark.metal, pytest.mark.filterwarnings("error::RuntimeWarning")]
FORMATS = "float16", "int8", "kv4"


def twins(format, tokens=40, **options):
    """Two equal sequences, whose first tokens are stored."""
    sequences = [filled(tokens, format=format, device="metal", **options)[1] for _ in range(2)]
    for sequence in sequences:
        sequence.read(0)
    return sequences


def tokens(seed, count=1):
    return {"q": normal(seed, count, 4, 32), "k": normal([seed, 1], count, 2, 32)}


def on_gpu(x):
    """A GpuTensor would not do, as its export waits."""
    return kvx.from_dlpack(x).to("metal")


def attend(sequence, given, send=on_gpu):
    k = send(given["k"])
    return sequence.attend(0, send(given["q"]), k=k, v=k)


SHIFTED = {"window": 24, "sink_tokens": 3, "shift": kvx.Rope([1.0, 0.1, 0.01])}


@pytest.mark.parametrize("options", [{}, SHIFTED], ids=["plain", "shifted"])
@pytest.mark.parametrize("format", FORMATS)
def test_steps_and_edits_give_the_results_of_those_that_wait(format, options):
    def history(sequence):
        results = [attend(sequence, tokens(seed, count)) for seed, count in enumerate([1, 5, 90])]
        sequence.accept(4, [0, 2])
        fork = sequence.fork()
        sequence.truncate(120)
        return [*results, attend(fork, tokens(3)), attend(sequence, tokens(4))]

    first, second = twins(format, **options)
    with kvx.metal.no_wait():
        results = history(first)
    gc.collect()  # Its tensors are gone before the GPU has used them.
    for own, expected in zip(results, history(second), strict=True):
        np.testing.assert_array_equal(own, expected)


def test_a_result_on_the_host_is_complete():
    first, second = twins("int8")
    with kvx.metal.no_wait():
        out = attend(first, tokens(0), np.asarray)
    np.testing.assert_array_equal(out, attend(second, tokens(0), np.asarray))


@pytest.mark.emulator
class TestOnTheEmulator:
    @pytest.fixture
    def gpu(self):
        return metal_host.controls()

    @pytest.fixture
    def commands(self):
        with metal_host.open_commands() as opened:
            yield opened

    @pytest.mark.parametrize("format", FORMATS)
    def test_a_steady_step_waits_for_nothing_and_reuses_its_buffers(self, gpu, format):
        cache, sequence = filled(40, format=format, device="metal")
        cache.reserve(256)
        sent = {name: on_gpu(x) for name, x in tokens(0).items()}
        for step in range(70):
            before = gpu.copy()
            with kvx.metal.no_wait():
                attend(sequence, sent, lambda x: x)
            if step >= 35:
                assert (gpu.waits, gpu.buffers) == (before.waits, before.buffers)
                assert gpu.launches - before.launches == 2
            kvx.metal.synchronize()

    def test_ops_run_on_the_gpu_and_wait_for_nothing(self, gpu):
        x, slots = normal(0, 3, 2, 32), np.array([5, 4, 6])
        pools = [GpuTensor(np.zeros((2, 4, 2, 32), "f")) for _ in range(2)]
        for pool in pools:  # as MLX's are
            handle = ctypes.c_void_p(metal_host.handle_of(pool))
            metal_host.function("kvx_emulator_make_untracked")(handle)
        pools, before = list(map(kvx.from_dlpack, pools)), gpu.copy()
        with kvx.metal.no_wait():
            kvx.ops.store(on_gpu(x), on_gpu(x), *pools, slots)
            out = kvx.ops.paged_attention(on_gpu(x[None, :1]), *pools, [[1]], [3])
        assert gpu.waits == before.waits and gpu.launches == before.launches + 4
        expected, _ = model.attention(x[:1], x, x)
        model.assert_close([np.asarray(out)[0]], [expected], 2e-5)

    @pytest.mark.parametrize(
        "read", [np.asarray, np.from_dlpack, lambda _: kvx.metal.synchronize()]
    )
    def test_a_failure_is_raised_by_the_next_wait(self, gpu, read):
        sequence, _ = twins("int8")
        with kvx.metal.no_wait():
            out = attend(sequence, tokens(0))
        gpu.error_code = 4
        with pytest.raises(kvx.DeviceError, match="withdrew the GPU"):
            read(out)
        kvx.metal.synchronize()
        with pytest.raises(kvx.DeviceError, match="tokens were lost"):
            sequence.read(0)

    @pytest.fixture
    def mps(self, monkeypatch, commands):
        """A torch whose stream is `commands`. Returns what makes a tensor in that stream."""
        kept = []

        def computed(x):
            x = np.asarray(x)
            memory = GpuTensor(np.zeros_like(x))
            kept.extend([memory, source := GpuTensor(x)])
            commands.copy(memory, source)
            methods = {name: getattr(memory, name) for name in ("__dlpack__", "__dlpack_device__")}
            return type("Mps", (torch.Tensor,), {"is_mps": True, "is_cpu": False, **methods})(0)

        def from_dlpack(array):
            def cpu():
                commands.synchronize()
                return torch.from_numpy(np.array(array))

            return SimpleNamespace(cpu=cpu)

        wrap = metal_host.function("kvx_emulator_wrap")
        getter, work = ctypes.CFUNCTYPE(ctypes.c_void_p), ctypes.CFUNCTYPE(None, ctypes.c_void_p)
        functions = [
            getter(lambda: wrap(ctypes.c_void_p(commands.buffer))),
            getter(lambda: 1),
            getter(commands.commit),
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, work)(
                lambda queue, context, run: run(context)
            ),
        ]
        addresses = [ctypes.cast(x, ctypes.c_void_p).value for x in functions]
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        monkeypatch.setattr(torch.mps, "synchronize", commands.synchronize)
        monkeypatch.setattr(torch, "from_dlpack", from_dlpack)
        monkeypatch.setattr(_mps, "_find_functions", lambda _: addresses)
        monkeypatch.setattr(_mps, "_computed_on_gpu", computed)
        monkeypatch.setattr(_mps, "_has_tried", False)
        yield computed
        commands.synchronize()
        _core.connect_mps(0, 0, 0, 0)

    @pytest.mark.parametrize("format", FORMATS)
    def test_steps_join_torchs_stream(self, gpu, mps, format):
        first, second = twins(format)
        steps = [tokens(seed, count) for seed, count in enumerate([1, 70, 1])]
        with kvx.metal.no_wait():
            before = gpu.copy()
            results = [attend(first, step, mps) for step in steps]
            assert (gpu.waits, gpu.command_buffers) == (before.waits, before.command_buffers)
        # A read commits what torch has not.
        expected = [attend(second, step, np.asarray) for step in steps]
        np.testing.assert_array_equal(first.read(0), second.read(0))
        for own, other in zip(results, expected, strict=True):
            np.testing.assert_array_equal(own.cpu(), other)

    def test_the_first_tokens_of_kv4_wait_in_torchs_stream(self, mps):
        first, second = twins("kv4", tokens=0)
        with kvx.metal.no_wait():
            out = attend(first, tokens(0, 50), mps)
        np.testing.assert_array_equal(out.cpu(), attend(second, tokens(0, 50), np.asarray))

    def test_the_host_reads_a_tensor_only_after_torch_has_made_it(self, mps):
        _, sequence = filled(20, device="metal", sparse=kvx.Sparse("dynamic"))
        importance = np.abs(normal(0, 20, 2))
        with kvx.metal.no_wait():
            sequence.write_importance(0, 0, mps(importance))
        np.testing.assert_array_equal(sequence.read_importance(0), importance)

    def test_a_torch_without_the_functions_is_waited_for(self, mps, monkeypatch):
        monkeypatch.setattr(_mps, "_find_functions", lambda torch: torch.no_such_function)
        first, second = twins("int8")
        with pytest.warns(RuntimeWarning, match="cannot join torch's MPS") as caught:
            for seed in range(2):
                with kvx.metal.no_wait():
                    out = attend(first, tokens(seed), mps)
                np.testing.assert_array_equal(out.cpu(), attend(second, tokens(seed), np.asarray))
        assert len(caught) == 1

    @pytest.mark.parametrize("format", FORMATS)
    def test_deferred_steps_go_into_mlxs_encoder(self, gpu, commands, format):
        first, second = twins(format)
        chain, encoder = _core.DeferredChain(), mlx_table.Encoder(commands)
        steps = [tokens(seed, count) for seed, count in enumerate([1, 70, 1])]
        sent = [[GpuTensor(x[name]) for name in "qkkq"] for x in steps]
        before = gpu.copy()
        for q, k, v, out in sent:
            step = chain.defer(first._native, 0, None, True, None, None)
            assert mlx_table.run(step, encoder, q=q, k=k, v=v, out=out) is None
        assert (gpu.waits, gpu.command_buffers) == (before.waits, before.command_buffers)
        encoder.end()
        commands.synchronize()
        for (*_, out), step in zip(sent, steps, strict=True):
            np.testing.assert_array_equal(out.host, attend(second, step, np.asarray))
