"""What only CUDA has: streams, several GPUs, device memory, and indices on the device."""

import gc
import os
import threading

import kvx
import numpy as np
import pytest
import torch
from kvx import ops
from kvx._cli import main
from support import model
from support.caches import filled, step
from support.capsules import GpuTensor
from support.cuda_tensors import needs_torch_gpu, sent
from support.model import ROW_FORMATS, check_attend, contents, normal
from support.paths import TESTS
from support.programs import run_python

pytestmark = pytest.mark.cuda


def on_cuda(tokens, device="cuda", **options):
    return filled(tokens, device=device, **options)


@pytest.mark.parametrize("format", ROW_FORMATS)
@pytest.mark.parametrize("rotate", [False, True])
def test_the_stored_bytes_are_the_cpus(format, rotate):
    cpu, gpu = (
        [np.asarray(x).tobytes() for x in seq.read_codes(0) if x is not None]
        for _, seq in (make(70, format=format, rotate=rotate) for make in (filled, on_cuda))
    )
    assert cpu == gpu


def test_a_tensor_is_waited_for_and_lives_until_its_kernel_has_run(driver):
    _, seq = on_cuda(0, format="float32")
    x = normal(0, 3, 5, 2, 32)
    q, k, v = map(driver.Foreign, x)
    with kvx.cuda.stream(driver.make_stream()):
        out = seq.attend(0, q, k=k, v=v)
    expected, _ = model.attention(*x)
    model.assert_close([driver.consume(out, driver.make_stream())], [expected], 2e-5)
    kvx.cuda.synchronize()
    assert q.dropped and k.dropped and v.dropped


def test_an_imported_array_is_ready_in_whichever_stream_uses_it(driver):
    x = normal(0, 4, 2, 32)
    with kvx.cuda.stream(driver.make_stream()):
        array = kvx.from_dlpack(driver.Foreign(x))
    np.testing.assert_array_equal(driver.consume(array, driver.make_stream()), x)
    with kvx.cuda.stream(driver.make_stream()):
        ops.store(-x, -x, array, array, [3, 2, 1, 0])
    np.testing.assert_array_equal(driver.consume(array, 2), -x[::-1])


def test_a_dropped_result_is_not_reused_while_another_stream_reads_it(driver):
    _, seq = on_cuda(40)
    q, reader = normal(0, 2, 1, 4, 32), driver.make_stream()
    expected, out = seq.attend(0, q[0]), seq.attend(0, sent(q[0]))
    copy = driver.call("cuMemAlloc_v2", None, expected.nbytes)
    driver.call("cuMemcpyDtoDAsync_v2", copy, driver.address(out, reader), expected.nbytes, reader)
    del out
    for _ in range(3):
        np.asarray(seq.attend(0, sent(q[1])))
    found = np.empty_like(expected)
    driver.call("cuMemcpyDtoHAsync_v2", found.ctypes.data, copy, found.nbytes, reader)
    driver.wait_for(reader)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.emulator
def test_results_that_another_stream_took_are_reused(driver):
    _, seq = on_cuda(40)
    q, reader = sent(normal(0, 1, 4, 32)), driver.make_stream()
    expected = np.asarray(seq.attend(0, q))
    kvx.cuda.synchronize()
    for _ in range(2):
        with driver.counting("allocations") as counts:
            for _ in range(40):
                np.testing.assert_array_equal(driver.consume(seq.attend(0, q), reader), expected)
    assert counts["allocations"] == 0


@pytest.mark.emulator
@pytest.mark.parametrize("format", ["float16", "int4", "kv4"])
@pytest.mark.parametrize("dim", [32, 64])
def test_a_steady_step_is_two_launches_a_layer_and_never_waits_or_allocates(format, dim, driver):
    _, seq = on_cuda(580, layers=4, dim=dim, format=format)
    q, k = sent(normal(0, 1, 4, dim)), sent(normal(1, 1, 2, dim))
    for _ in range(20):  # until the recent tables' memory goes round
        kvx.cuda.synchronize()
        with driver.counting("waits", "allocations", "uploads", "launches") as counts:
            for layer in range(4):
                seq.attend(layer, q, k=k, v=k)
    assert counts["waits"] == counts["allocations"] == 0 and counts["launches"] == 2 * 4
    assert format != "float16" or counts["uploads"] == 1


@pytest.mark.emulator
@pytest.mark.parametrize("format", ["float16", "bfloat16", "int8", "fp8", "kv4"])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_the_usual_heads_get_the_tuned_kernels_and_no_row_is_redone(format, dim, device, driver):
    _, seq = on_cuda(77, device, heads=1, dim=dim, format=format, precision="fast")
    prefill = f"prefill_{format if 'float' in format else 'converted'}_{dim}"
    with driver.counting(f"decode_{dim}", prefill, "redone rows") as counts:
        for queries in 1, 9:
            seq.attend(0, normal(0, queries, 4, dim))
    assert list(counts.values()) == [1, 1, 0]


@pytest.mark.emulator
def test_the_emulator_counts_a_redone_row(driver):
    _, seq = on_cuda(9, heads=1, dim=64)
    q = normal(0, 1, 4, 64)
    q[0, 1] = np.nan
    with driver.counting("redone rows") as counts:
        seq.attend(0, q)
    assert counts["redone rows"] == 1


@pytest.mark.emulator
def test_the_split_follows_the_length_the_batch_and_the_multiprocessors(driver):
    def blocks(tokens, sequences=1, device="cuda:0"):
        cache, seq = on_cuda(tokens, device, heads=1)
        batch = cache.batch(seq.fork() for _ in range(sequences))
        with driver.counting("blocks of decode", "redone rows") as counts:
            batch.attend(0, normal(0, sequences, 1, 8, 32))
        assert counts["redone rows"] == 0
        return counts["blocks of decode"]

    # Those GPUs have 6 and 2 multiprocessors, each with room for 3 blocks.
    assert [blocks(300), blocks(1100), blocks(6000), blocks(6000, 1, "cuda:1")] == [1, 4, 18, 6]
    assert blocks(1100, 9) == 18


@pytest.mark.parametrize("device", [x for x in kvx.devices() if x.startswith("cuda")])
def test_each_gpu_grows_and_keeps_its_exports(device):
    cache, seq = on_cuda(20, device, format="float32")
    views, before = [], []
    for tokens in 50, 700, 9000:
        views.append(seq.view(0)[0])
        before.append(np.asarray(seq.read(0)[0]))
        step(cache, seq, tokens, seed=tokens)
    check_attend(cache, seq, 0, normal(0, 1, 2, 32))
    assert views[0].device == seq.read(0)[0].device == device
    np.testing.assert_array_equal(seq.read(0, 0, 770)[0], before[-1])
    cache.clear()
    del cache, seq
    assert all(map(np.array_equal, views, before))


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("device", "failing", "copies"),
    [("cuda:0", "", False), ("cuda:1", "", True), ("cuda:0", "cuMemAddressReserve", True)],
)
def test_planes_grow_without_a_copy_where_they_can(device, failing, copies, driver, monkeypatch):
    monkeypatch.setenv("KVX_EMULATOR_FAIL", failing)
    cache, seq = on_cuda(130, device)
    first, places = contents(seq, 1), set()
    with driver.counting("copied bytes") as counts:
        for tokens in 300, 1000, 40000:
            cache.reserve(tokens)
            places.add(driver.address(cache.buffers(0).keys))
    assert (counts["copied bytes"] > 0) == copies and contents(seq, 1) == first
    assert copies or len(places) == 2  # the last one outgrew its range


def test_two_gpus():
    if len(gpus := [x for x in kvx.devices() if x.startswith("cuda")]) < 2:
        pytest.skip("needs two GPUs")
    (_, first), (_, second) = (on_cuda(50, device) for device in gpus[:2])
    q = sent(normal(0, 1, 4, 32))
    with pytest.raises(kvx.DeviceError, match="q is on cuda:0 but must be on cuda:1"):
        second.attend(0, q)
    out = second.attend(0, q.to("cuda:1"))
    assert out.__dlpack_device__() == (2, 1)
    model.assert_close([out.to("cuda:0")], [np.asarray(first.attend(0, q))], 1e-6)


@pytest.mark.emulator
def test_what_a_gpu_cannot_do_is_refused_with_the_reason():
    assert kvx.devices() == ["cpu", "cuda:0", "cuda:1"]
    for device, reason in ("cuda:2", r"capability is 7.x"), ("cuda:3", "numbered 0 to 2"):
        with pytest.raises(kvx.DeviceError, match=f"{reason}.* Use 'cpu' or 'cuda:0' or 'cuda:1'"):
            kvx.Cache(1, 1, 8, device=device)
    with pytest.raises(ValueError, match=r"size 2048 need .* of shared memory, and .* has 99 KiB"):
        kvx.Cache(1, 1, 2048, device="cuda:1")


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("failing", "reason"), [("cuInit", "driver says"), ("cuDriverGetVersion", "is for CUDA 11")]
)
def test_a_driver_that_is_no_use_leaves_the_cpu(failing, reason, monkeypatch):
    monkeypatch.setenv("KVX_EMULATOR_FAIL", failing)
    source = """
        import kvx
        try:
            kvx.Cache(1, 1, 8, device="cuda")
        except kvx.DeviceError as error:
            print(kvx.devices(), error)
    """
    said = run_python(source)
    assert said.startswith("['cpu']") and reason in said


@pytest.mark.emulator
@pytest.mark.parametrize("failing", ["store_tokens", "decode", "cuMemSetAccess"])
def test_a_failed_step_changes_nothing(failing, monkeypatch):
    cache, seq = on_cuda(128)
    before, x = contents(seq, 1), normal(0, 1, 2, 32)
    monkeypatch.setenv("KVX_EMULATOR_FAIL", failing)
    with pytest.raises((kvx.DeviceError, kvx.CacheFullError), match="CUDA could not"):
        seq.attend(0, x, k=x, v=x)
    monkeypatch.delenv("KVX_EMULATOR_FAIL")
    assert contents(seq, 1) == before
    step(cache, seq, 1, seed=1)
    check_attend(cache, seq, 0, x)


@pytest.mark.emulator
def test_a_failed_edit_is_never_taken_for_done(monkeypatch):
    cache, seq = on_cuda(20)
    monkeypatch.setenv("KVX_EMULATOR_FAIL", "move_slots")
    seq.accept(5, [1, 3])
    with pytest.raises(kvx.DeviceError, match=r"tokens are lost.*cache\.clear"):
        seq.read(0)
    cache.clear()
    step(cache, seq, 5, seed=1)
    check_attend(cache, seq, 0, normal(0, 1, 2, 32))


@pytest.mark.emulator
def test_memory_goes_back_to_the_driver(driver):
    gc.collect()
    on_cuda(1)[0].clear()
    before = driver.count("bytes on 0")
    for release in "clear", "drop", "drop the view last":
        cache, seq = on_cuda(5000)
        view = seq.view(0) if "view" in release else None
        held = driver.count("bytes on 0")
        if release == "clear":
            cache.clear()
        else:
            del cache, seq, view
        if "view" in release:
            kvx.cuda.synchronize()
        assert held - driver.count("bytes on 0") >= 5000 * 256
        # Scratch memory is kept for other caches until a call asks for it.
        assert release == "drop" or driver.count("bytes on 0") - before < 1 << 16


def test_layers_spill_to_the_host_and_the_cpu_serves_them():
    options = {"layers": 3, "format": "int4", "sparse": kvx.Sparse(pick_tokens=32, local_tokens=16)}
    cache, seq = on_cuda(30, memory_limit=28_000, spill_to_host=True, **options)
    twin = filled(30, **options)
    for own in (cache, seq), twin:
        step(*own, 100, seed=1)
    assert [cache.buffers(i).keys.device for i in range(3)] == ["cuda:0", "cpu", "cpu"]
    assert cache.stats().spilled_bytes > 0 and contents(seq, 3) == contents(twin[1], 3)
    for layer in range(3):
        for q in normal(0, 1, 4, 32), normal(1, 3, 4, 32):
            out = seq.attend(layer, sent(q), importance=True)
            assert out.device == "cuda:0"
            model.assert_close([out], [twin[1].attend(layer, q, importance=True)], 2e-4)
        found, expected = (np.asarray(own.read_importance(layer)) for own in (seq, twin[1]))
        model.assert_close([found], [expected], 2e-4)
    for others, message in (
        ({"spill_dir": "."}, "so is spill_dir"),
        ({"device": "cpu"}, "only a CUDA"),
    ):
        with pytest.raises(ValueError, match=message):
            on_cuda(0, spill_to_host=True, **others)


def test_a_snapshot_moves_between_the_gpu_and_the_cpu(tmp_path):
    options = {"layers": 2, "format": "int4", "sparse": True, "heads": 8, "dim": 64}
    _, seq = on_cuda(900, **options)
    seq.save(tmp_path / "gpu")
    filled(0, **options)[0].load(tmp_path / "gpu").save(tmp_path / "cpu")
    assert (tmp_path / "gpu").read_bytes() == (tmp_path / "cpu").read_bytes()
    assert contents(on_cuda(0, **options)[0].load(tmp_path / "cpu"), 2) == contents(seq, 2)


def test_a_bad_slot_is_skipped_and_reported_once(driver):
    pool, x = GpuTensor(np.zeros((4, 2, 8), "f"), "cuda"), sent(normal(0, 3, 2, 8))
    ops.store(x, x, pool, pool, sent([3, 2**40, 0]))
    with pytest.raises(IndexError, match=rf"slots\[1\] was {2**40} but must be from -1 to 3"):
        kvx.cuda.synchronize()
    np.testing.assert_array_equal(pool.host[[3, 0]], np.asarray(x)[::2])
    assert not pool.host[1:3].any()
    ops.copy_slots([pool], sent([1, 2]), sent([0, -5]))
    driver.wait_for(0)  # as torch would, so the next operation reports it
    with pytest.raises(IndexError, match=r"src\[1\] was -5"):
        ops.rotate(x)
    assert pool.host[1].any() and not pool.host[2].any()


@pytest.mark.emulator
def test_all_layers_accept_their_drafts_in_one_launch(driver):
    x = normal(0, 6, 2, 300, 4, 64)
    pools, chosen = [sent(own) for own in x], np.arange(200)[::-1]
    with driver.counting("launches") as counts:
        indices = sent([*chosen, 200])  # the second request's is bad
        ops.accept_drafts(pools, [0, 200, 201], indices, [250, 250], rewind=200)
    with pytest.raises(IndexError, match=r"indices\[200\] was 200 but must be from 0 to 199"):
        kvx.cuda.synchronize()
    x[:, 0, 50:250] = x[:, 0, 50 + chosen]
    assert counts["launches"] == 1 and np.array_equal(pools, x)


@pytest.mark.parametrize(
    ("table", "length", "message"),
    [
        ([0, 3], 5, r"block_table\[1\] was 3 but must be from 0 to 2"),
        ([-1, 1], 5, r"block_table\[1\] was -1"),
        ([0, 1], 9, r"lengths\[1\] was 9 but must be from 1 to 8"),
        ([0, 1], -(2**31), r"lengths\[1\] was -"),
    ],
)
def test_a_bad_table_spoils_only_its_own_sequence(table, length, message):
    pool, q = normal(0, 3, 4, 2, 8), normal(1, 2, 1, 2, 8)
    out = ops.paged_attention(
        sent(q), sent(pool), sent(pool), sent([[2, 9], table]), sent([4, length])
    )
    with pytest.raises(IndexError, match=message):
        np.asarray(out)
    model.assert_close(np.asarray(out)[:1], model.attention(q[0], pool[2], pool[2])[:1], 2e-5)
    assert np.isnan(np.asarray(out)[1]).all()


def test_bad_arguments():
    x, (_, seq) = normal(0, 1, 2, 32), filled(1)
    with pytest.raises(kvx.DeviceError, match="q is on cuda:0 but must be on cpu"):
        seq.attend(0, sent(x))
    with pytest.raises(kvx.DeviceError, match="v_pool is on cpu but must be on cuda:0"):
        ops.store(x, x, sent(x), x, [0])
    askew = GpuTensor(x, "cuda")
    askew.offset += 2
    with pytest.raises(ValueError, match=r"4 bytes starts at .* no multiple"):
        on_cuda(1)[1].attend(0, askew)
    for stream in 0, 7, -2, "default":
        with pytest.raises(BufferError, match="must be a CUDA stream's handle"):
            sent(x).__dlpack__(stream=stream)
    for stream in 7, -1, "default", None:
        with pytest.raises(TypeError, match="must be a CUDA stream"), kvx.cuda.stream(stream):
            pass
    with pytest.raises(BufferError, match="needs a copy"):
        sent(x).__dlpack__(dl_device=(1, 0), copy=False)
    np.testing.assert_array_equal(np.from_dlpack(sent(x), device="cpu"), x)


def pinned(driver, *shape):
    import ctypes

    start = driver.call("cuMemHostAlloc", None, 4 * int(np.prod(shape)), 0)
    return np.ctypeslib.as_array(ctypes.cast(start, ctypes.POINTER(ctypes.c_float)), shape)


def test_the_cpu_attends_in_the_order_of_a_stream(driver):
    (_, seq), stream = filled(3000), driver.make_stream()
    q, out, x = pinned(driver, 50, 4, 32), pinned(driver, 50, 4, 32), normal(0, 3, 50, 4, 32)
    sources, targets = [sent(own) for own in x], [sent(0 * own) for own in x]
    queue = kvx.Queue(cuda_stream=stream)
    for source, target in zip(sources, targets, strict=True):
        here, there = driver.address(source, stream), driver.address(target, stream)
        driver.call("cuMemcpyDtoHAsync_v2", q.ctypes.data, here, q.nbytes, stream)
        seq.attend(0, q, out=out, queue=queue)
        queue.sync()
        driver.start_write(there, out, stream)
    driver.wait_for(stream)
    np.testing.assert_array_equal(targets, [seq.attend(0, own) for own in x])
    seq.append(9, q, q, queue=queue)
    driver.wait_for(stream)
    with pytest.raises(IndexError, match="layer is 9"):
        queue.wait()
    with pytest.raises(ValueError, match="for caches on the CPU"):
        on_cuda(1)[1].attend(0, q, queue=queue)


def test_a_plain_queue_serves_a_cuda_cache(driver):
    _, seq = on_cuda(40)
    x = normal(0, 1, 2, 32)
    with kvx.cuda.stream(driver.make_stream()), pytest.raises(IndexError), kvx.Queue() as queue:
        out = seq.attend(0, driver.Foreign(x), queue=queue)
        seq.append(9, x, x, queue=queue)
        skipped = seq.attend(0, sent(x), queue=queue)
    assert np.array_equal(out, seq.attend(0, x)) and np.isnan(skipped).all()


def test_threads_share_a_gpu():
    results, q = {}, normal(1, 1, 4, 32)

    def work(index):
        with kvx.cuda.stream(2):
            results[index] = np.asarray(on_cuda(40)[1].attend(0, sent(q)))

    threads = [threading.Thread(target=work, args=[i]) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(np.array_equal(results[i], on_cuda(40)[1].attend(0, q)) for i in range(4))


def test_a_forked_child_is_refused_and_exit_is_clean():
    source = """
        import os, numpy as np, kvx
        x = kvx.from_dlpack(np.ones((5, 1, 8), "f")).to("cuda")
        seq = kvx.Cache(1, 1, 8, device="cuda").sequence()
        out, view = seq.attend(0, x, k=x, v=x), seq.view(0)
        if os.fork() == 0:
            try:
                seq.attend(0, x)
            except kvx.DeviceError as error:
                del seq, out, view, x
                print(error, flush=True)
            os._exit(0)
        os.wait()
        seq.attend(0, x)
    """
    assert "Start it with 'spawn'" in run_python(source)


@pytest.mark.parametrize("has_exchange_api", [False, True])
def test_torchs_own_stream_is_followed(has_exchange_api):
    source = f"from support import fake_torch; fake_torch.main({has_exchange_api})"
    assert run_python(source, cwd=TESTS) == "ok"


@needs_torch_gpu
def test_jax_arrays_on_the_gpu():
    source = """
        import os
        os.environ.update(JAX_PLATFORMS="", XLA_PYTHON_CLIENT_PREALLOCATE="false")
        import jax, kvx, numpy as np
        from support import model
        x = model.normal(0, 3, 40, 2, 64)
        seq = kvx.Cache(1, 2, 64, format="float32", device="cuda").sequence()
        steps = [jax.numpy.asarray(x[:, i : i + 1]) for i in range(40)]
        outs = [2 * seq.attend(0, q, k=k, v=v) for q, k, v in steps]
        model.assert_close([np.concatenate(outs) / 2], model.attention(*x)[:1], 2e-5)
        print(outs[0].device.platform)
    """
    import jax  # noqa: F401

    if run_python(source, cwd=TESTS) != "gpu":
        pytest.skip("needs JAX with a GPU")


@needs_torch_gpu
def test_memory_that_torch_has_cached_is_taken_back():
    free, _ = torch.cuda.mem_get_info()
    if os.environ.get("PYTEST_XDIST_WORKER"):
        pytest.skip("it fills the GPU, so it needs that to itself")
    torch.empty(free - (256 << 20), dtype=torch.uint8, device="cuda")
    cache = kvx.Cache(1, 8, 128, device="cuda")
    cache.reserve(1 << 18)
    assert cache.stats().reserved_bytes >= 1 << 30 > torch.cuda.memory_reserved()


def test_the_commands(capsys, monkeypatch):
    monkeypatch.setattr("kvx._bench.timing.COLD_BYTES", 1 << 16)
    monkeypatch.setattr("kvx._cli.bench.CUDA_REPEATS", 1)
    assert main(["check", "--device", "cuda"]) == 0
    assert main(["bench", "--device=cuda", "--tokens=64", "--prefill=9", "--rounds=1"]) == 0
    said = capsys.readouterr().out
    assert "All cases pass" in said and "kvx int8, graph" in said and "read bandwidth" in said
