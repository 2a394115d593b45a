"""What only the Metal back end has. Run it with --device metal."""

import ctypes
import gc
import threading

import kvx
import mlx.core as mx
import numpy as np
import pytest
import torch
from kvx._cli import main
from support import metal_host, model, tiny_mlx, tiny_models
from support.caches import filled, quantized, step
from support.capsules import METAL, GpuTensor, described, from_gpu
from support.model import ROW_FORMATS, contents, normal
from support.programs import run_python

pytestmark = pytest.mark.metal


def on_metal(tokens, **options):
    return filled(tokens, device="metal", **options)


def capsule_of(array, **options):
    return array.__dlpack__(max_version=(1, 0), **options)


@pytest.mark.parametrize("format", ROW_FORMATS)
@pytest.mark.parametrize("rotate", [False, True])
def test_the_stored_bytes_are_the_cpus(format, rotate):
    codes = [
        [np.asarray(x).tobytes() for x in seq.read_codes(0) if x]
        for _, seq in (make(70, format=format, rotate=rotate) for make in (filled, on_metal))
    ]
    assert codes[0] == codes[1]


def test_a_forked_child_is_refused():
    source = """
        import os, kvx, numpy as np
        seq, x = kvx.Cache(1, 1, 8, device="metal").sequence(), np.ones((1, 1, 8), "f")
        if os.fork() == 0:
            try:
                seq.attend(0, x, k=x, v=x)
            except kvx.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        assert (seq.attend(0, x, k=x, v=x) == 1).all()
    """
    assert "Start the process with spawn" in run_python(source)


def test_a_view_leaves_as_a_buffer_with_an_offset():
    cache, _ = first = on_metal(20, format="float32")
    step(cache, seq := cache.sequence(), 5, seed=1)
    capsules = capsule_of(seq.view(0)[0]), capsule_of(cache.buffers(0).keys)
    view, plane = map(described, capsules)
    assert (view.device[0], view.data, view.byte_offset) == (METAL, plane.data, 32 * 2 * 32 * 4)
    np.testing.assert_array_equal(from_gpu(seq.view(0)[0]), normal([1, 0], 5, 2, 32))
    del first


def test_arrays_move_between_devices():
    x = normal(0, 4, 6)[::-1, ::2]
    host, array = kvx.from_dlpack(x), kvx.from_dlpack(x).to("metal")
    assert (array.device, array.__dlpack_device__()) == ("metal", (METAL, 0))
    assert array.to("MPS") is array and np.array_equal(array, x)
    assert np.shares_memory(np.from_dlpack(array, device="cpu", copy=False), array.to("cpu"))
    assert described(capsule := capsule_of(host, dl_device=(METAL, 0))).device[0] == METAL
    assert np.array_equal(kvx.from_dlpack(capsule), x)
    assert not np.shares_memory(kvx.from_dlpack(capsule_of(array, copy=True)), array)
    with pytest.raises(BufferError, match="needs a copy to reach metal"):
        capsule_of(host, dl_device=(METAL, 0), copy=False)
    with pytest.raises(kvx.DeviceError, match="only Metal's default GPU"):
        array.to("metal:1")


@pytest.mark.parametrize("cache_device", ["cpu", "metal"])
@pytest.mark.parametrize("send", [np.asarray, torch.from_numpy, mx.array, GpuTensor])
def test_either_cache_takes_tensors_from_either_device(cache_device, send):
    q, (k, v), mask = normal(0, 12, 4, 32), normal(1, 2, 12, 2, 32), normal(2, 12, 12) > -1
    seq = kvx.Cache(1, 2, 32, format="float32", window=5, device=cache_device).sequence()
    tensors = {"k": k, "v": v, "mask": mask, "positions": np.arange(12)}
    results = seq.attend(0, send(q), return_lse=True, **{n: send(x) for n, x in tensors.items()})
    assert type(results[0]) is (kvx.Array if send is GpuTensor else type(send(q)))
    expected = model.attention(q, k, v, mask=mask, window=5)
    model.assert_close(map(np.asarray, results), expected, 2e-5)
    assert np.array_equal(np.asarray(seq.read(0, like=send(q))[0]), k)


def test_ops_work_in_shared_buffers():
    pool, x = GpuTensor(np.zeros((4, 2, 8), "f")), GpuTensor(normal(0, 2, 2, 8))
    kvx.ops.store(x, x, pool, GpuTensor(pool.host), GpuTensor(np.array([3, 1])))
    np.testing.assert_array_equal(pool.host[[3, 1]], x.host)


def test_out_may_be_the_queries_or_on_the_host():
    _, seq = on_metal(60)
    q = GpuTensor(normal(1, 40, 4, 32))
    expected, out = seq.attend(0, q.host), np.zeros((32, 40, 4), "f").transpose(1, 2, 0)[::-1]
    seq.attend(0, q, out=out)
    seq.attend(0, q, out=q)
    assert np.array_equal(out, expected) and np.array_equal(q.host, expected)


@pytest.mark.parametrize("tokens", [3, 1100])
def test_inputs_may_change_once_append_has_returned(tokens):
    cache, seq = on_metal(0, heads=4, format="float32")
    cache.reserve(2000)
    x = normal(0, tokens, 4, 32)
    sent = GpuTensor(x)
    seq.append(0, sent, sent)
    sent.host[:] = 0
    np.testing.assert_array_equal(seq.read(0)[1], x)


def test_a_tensor_past_its_buffer_is_refused():
    _, seq = on_metal(5)
    before, x = contents(seq, 1), GpuTensor(normal(0, 3, 2, 32))
    for shift in 128, -2:  # the buffer ends 64 bytes after the tensor
        x.offset += shift
        for call in (
            lambda: seq.append(0, x, x),
            lambda: seq.attend(0, x),
            lambda: kvx.from_dlpack(x),
        ):
            with pytest.raises(ValueError, match="of a Metal buffer of"):
                call()
        x.offset -= shift
    assert contents(seq, 1) == before


def test_evicting_many_tokens_takes_several_launches():
    _, seq = on_metal(1500, dim=7, heads=1, format="int8")
    before = np.array(seq.read(0))
    seq.keep(kept := [i for i in range(1500) if i % 3])
    np.testing.assert_array_equal(seq.read(0), before[:, kept])


def test_a_prefill_of_several_waves():
    cache, seq = on_metal(20, heads=1, dim=7, value_dim=9, format="float32")
    q = normal(0, 20, 4000, 7)
    rows = q.reshape(-1, 1, 7)
    expected, _ = model.attention(rows, *model.stored(cache, seq, 0), causal=False)
    model.assert_close([seq.attend(0, q, causal=False).reshape(-1, 1, 9)], [expected], 2e-5)


def test_threads_with_caches_of_their_own():
    def work(index):
        results[index] = on_metal(40)[1].attend(0, normal(1, 1, 4, 32))

    results = [None] * 4
    threads = [threading.Thread(target=work, args=[i]) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(np.array_equal(x, on_metal(40)[1].attend(0, normal(1, 1, 4, 32))) for x in results)


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_transformers_model_generates_its_own_tokens(name, beams):
    runner = tiny_models.tiny(name)
    cache = kvx.transformers.Cache(runner.config, device="metal")
    tiny_models.assert_same_generation(runner, cache, num_beams=beams, **tiny_models.prompt(True))
    assert cache._batch.model_cache.cache.device == "metal"


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_an_mlx_model_generates_its_own_tokens(name):
    runner = tiny_mlx.tiny(name)
    cache = kvx.mlx_lm.make_prompt_cache(runner, device="metal")
    tiny_mlx.assert_same_generation(runner, cache, tiny_mlx.prompt())
    assert cache[0]._batch.model_cache.cache.device == "metal"


def test_kvx_check(capsys):
    assert main(["check", "--device", "metal"]) == 0
    report = capsys.readouterr().out
    assert kvx._core.hardware_name("metal") in report and "All cases pass." in report


def test_kvx_bench_races_a_layer_and_then_a_whole_model(capsys, monkeypatch):
    tiny_mlx.shrink_the_bench(monkeypatch)
    monkeypatch.setattr("kvx._cli.bench.MODEL_LENGTHS", [9, 40])
    sizes = ["--tokens", "40", "--prefill", "9", "--rounds", "1", "--formats", "int8"]
    assert main(["bench", "--device", "metal", *sizes]) == 0
    report = capsys.readouterr().out
    peers = "mlx-lm 4-bit", "KVCache", "QuantizedKVCache 4-bit"
    assert report.count("| kvx int8 |") == 4 and all(report.count(f"| {x} |") == 2 for x in peers)


@pytest.mark.parametrize("format", ["float16", "int8"])
@pytest.mark.parametrize(("q_size", "kv_size"), [(1e6, 1e-3), (1e-4, 1e4), (1e-3, 1e3)])
def test_a_fast_prefill_takes_numbers_that_16_bits_cannot_multiply(format, q_size, kv_size):
    cache = kvx.Cache(1, 2, 32, format=format, precision="fast", device="metal")
    seq, (k, v) = cache.sequence(), normal(0, 2, 70, 2, 32) * np.float32(kv_size)
    q = normal(1, 40, 4, 32) * np.float32(q_size)
    seq.append(0, k, v)
    scale = 0.2 / (q_size * kv_size)
    expected, _ = model.attention(q, *model.stored(cache, seq, 0), scale=scale)
    model.assert_close([seq.attend(0, q, scale=scale) / kv_size], [expected / kv_size], 3e-3)


@pytest.mark.emulator
class TestOnTheEmulator:
    @pytest.fixture
    def gpu(self):
        return metal_host.controls()

    def private(self, x):
        tensor = GpuTensor(x)
        handle = ctypes.c_void_p(metal_host.handle_of(tensor))
        metal_host.function("kvx_emulator_make_private")(handle)
        return tensor

    def test_a_step_is_one_command_buffer(self, gpu):
        cache, seq = on_metal(20, layers=8)
        cache.reserve(100)
        x, fork = GpuTensor(normal(0, 4, 2, 32)), seq.fork()
        contents(seq, 1)
        before = gpu.command_buffers, gpu.wrapped_buffers
        for layer in range(8):
            fork.append(layer, x, x)
        fork.accept(4, [1, 3])
        fork.attend(7, x, k=x, v=x)
        assert (gpu.command_buffers, gpu.wrapped_buffers) == (before[0] + 1, before[1])

    def test_nothing_leaks(self, gpu):
        def work():
            cache, seq = on_metal(100, format="int8")
            out = seq.attend(0, GpuTensor(normal(0, 1, 4, 32)))
            step(cache, seq.fork(), 3, seed=1)  # still pending at the end
            return out, cache.buffers(0)

        work()
        gc.collect()
        before = gpu.live_objects
        held = work()
        assert gpu.live_objects > before
        del held
        assert gpu.live_objects == before

    def test_freed_tokens_give_their_buffers_back(self, gpu):
        cache, short = on_metal(20, format="float32")
        before = contents(short, 1)
        cache.reserve(1 << 17)
        held = gpu.buffer_bytes
        cache.release_memory()
        assert contents(short, 1) == before and held - gpu.buffer_bytes > 60 << 20

    @pytest.fixture
    def planning(self, gpu):
        """Launches are counted, but not run."""
        gpu.skips_kernels = 1
        yield gpu
        gpu.skips_kernels = 0

    @pytest.mark.parametrize("tokens", [2048, 131072])
    @pytest.mark.parametrize("queries", [1, 512])
    def test_a_large_gpu_is_kept_busy(self, planning, tokens, queries):
        seq = kvx.Cache(1, 8, 32, format="int8", device="metal").sequence()
        x = np.zeros((tokens, 8, 32), "f2")
        seq.append(0, x, x)
        planning.most_threadgroups = 0
        seq.attend(0, np.zeros((queries, 32, 32), "f2"))
        # The largest has 80 cores.
        assert planning.most_threadgroups >= 3 * 80

    def test_a_long_prefill_takes_many_command_buffers(self, planning):
        seq = kvx.Cache(1, 1, 64, format="int8", device="metal").sequence()
        x = np.zeros((131072, 1, 64), "f2")
        seq.append(0, x, x)
        before = planning.command_buffers
        seq.attend(0, np.zeros((2048, 32, 64), "f2"))
        products = 2048 * 32 * 130000 * 2 * 64
        assert planning.command_buffers - before >= products / 1e11

    @pytest.mark.parametrize("cache_device", ["cpu", "metal"])
    def test_private_buffers(self, cache_device):
        x = normal(0, 9, 2, 32).astype("f2")
        _, seq = filled(0, device=cache_device)
        sent, out = self.private(x[::-1][:, :, ::-1]), self.private(np.zeros((9, 2, 32), "f"))
        seq.append(0, sent, sent)
        np.testing.assert_array_equal(seq.read(0)[0], sent.host)
        np.testing.assert_array_equal(kvx.from_dlpack(sent), sent.host)
        if cache_device == "cpu":
            with pytest.raises(ValueError, match="out is read-only"):
                seq.attend(0, sent, out=out)
            return
        seq.attend(0, sent, out=out)
        expected, _ = model.attention(sent.host, sent.host, sent.host)
        model.assert_close([out.host], [expected], 2e-5)

    def test_max_buffer_length(self):
        cache, seq = on_metal(5, heads=8, dim=32, value_dim=1, format="float32")
        before = contents(seq, 1)
        with pytest.raises(kvx.CacheFullError, match="maxBufferLength is 8 GiB"):
            cache.reserve(2**23 + 1)
        assert contents(seq, 1) == before

    @pytest.mark.parametrize(
        ("code", "cause"), [(4, "withdrew the GPU"), (7, "background"), (8, "out of memory")]
    )
    def test_a_failed_attend_changes_nothing(self, gpu, code, cause):
        _, seq = on_metal(20)
        before, x = contents(seq, 1), normal(0, 1, 2, 32)
        gpu.error_code = code
        with pytest.raises(kvx.DeviceError, match=f"emulated fault.*{cause}.*as it was"):
            seq.attend(0, x, k=x, v=x)
        assert contents(seq, 1) == before and np.isfinite(seq.attend(0, x, k=x, v=x)).all()

    def test_a_failed_attend_takes_nothing_from_the_rollback(self, gpu):
        _, seq = on_metal(100, window=8, max_rollback=20)
        contents_before, x = np.asarray(seq.read(0, 80)[0]), normal(0, 50, 2, 32)
        gpu.error_code = 4
        with pytest.raises(kvx.DeviceError, match="as it was"):
            seq.attend(0, x, k=x, v=x)
        seq.truncate(81)
        np.testing.assert_array_equal(seq.read(0, 80)[0], contents_before[:1])

    @pytest.mark.parametrize("edit", ["append", "keep"])
    def test_lost_tokens_are_never_read(self, gpu, edit):
        cache, seq = on_metal(20)
        x = normal(0, 1, 2, 32)
        contents(seq, 1)
        seq.append(0, x, x) if edit == "append" else seq.keep([3, 7])
        gpu.error_code = 4
        uses = (
            lambda: seq.attend(0, x),
            lambda: seq.read(0),
            lambda: seq.view(0),
            lambda: seq.append(0, x, x),
        )
        for use in uses:
            with pytest.raises(kvx.DeviceError, match=r"tokens were lost.*cache\.clear\(\)"):
                use()
        cache.clear()
        seq.append(0, x, x)
        np.testing.assert_array_equal(seq.read(0), quantized(x, x))

    def test_a_model_gets_new_caches_after_a_loss(self, gpu):
        runner = tiny_mlx.tiny("llama")
        lost = kvx.mlx_lm.make_prompt_cache(runner, device="metal")
        x = normal(0, 1, 2, 32)
        seq = lost[0]._batch.model_cache.cache.sequence()
        seq.append(0, x, x)
        gpu.error_code = 4
        with pytest.raises(kvx.DeviceError, match="tokens were lost"):
            seq.attend(0, x)
        cache = kvx.mlx_lm.make_prompt_cache(runner, device="metal")
        tiny_mlx.assert_same_generation(runner, cache, tiny_mlx.prompt())

    def test_mps_is_waited_for_and_gets_its_results_on_the_gpu(self, monkeypatch):
        x = normal(0, 3, 2, 32)
        memory = GpuTensor(np.zeros_like(x))

        class Mps(torch.Tensor):
            is_mps = True
            __dlpack__ = memory.__dlpack__
            __dlpack_device__ = memory.__dlpack_device__

        monkeypatch.setattr(torch.mps, "synchronize", lambda: np.copyto(memory.host, x))
        monkeypatch.setattr(torch, "from_dlpack", from_gpu)
        for device in kvx.devices():
            memory.host[:] = 0
            seq, tensor = filled(0, format="float32", device=device)[1], Mps(0)
            out = seq.attend(0, tensor, k=tensor, v=tensor)
            model.assert_close([out], model.attention(x, x, x)[:1], 2e-5)
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0"))
        with pytest.raises(TypeError, match=r"need torch 2\.12 or later, and this is 2\.11"):
            seq.attend(0, tensor)
