"""Threads, fork, exit and limited address space. Most need an interpreter of their own."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import model
from support.caches import filled, step
from support.model import normal
from support.programs import run_python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc and rlimits")
SETUP = """
        import os, resource, sys, threading
        import numpy as np, kvx
        kvx.set_num_threads(2)
        cache = kvx.Cache(1, 4, 64, format="int8")
        seq = cache.sequence()
        x = np.random.default_rng(0).standard_normal((2000, 4, 64), np.float32)
        seq.append(0, x, x)
        expected = seq.attend(0, x[:50])

        def allow(more):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + more, resource.RLIM_INFINITY))
"""


def test_threads_share_a_cache():
    cache, root = filled(600, layers=2, format="int8")
    other_cache = filled(600, layers=2, format="int8")[1]

    def work(seed):
        seq = (root if seed % 2 else other_cache).fork()
        for turn in range(15):
            step(cache, seq, 37, seed=100 * seed + turn)
            seq.truncate(len(seq) - 9)
            q = normal(turn, 1 + turn, 8, 32)
            expected, _ = model.attention(q, *seq.fork().read(1))
            model.assert_close([seq.attend(1, q)], [expected], model.tolerance("int8"))
        return len(seq)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [600 + 15 * 28] * 8
    assert cache.stats().sequences == 1


def test_kernels_release_the_gil():
    # With this switch interval, the main thread only runs again if the other lets go.
    assert (
        run_python(f"""{SETUP}
        sys.setswitchinterval(1000)
        stop, finished = [], []
        def attend():
            for _ in range(200):
                if stop: return
                seq.attend(0, x)
            finished.append(True)
        thread = threading.Thread(target=attend)
        thread.start()
        stop.append(True)
        thread.join()
        print(not finished)
    """)
        == "True"
    )


@pytest.mark.parametrize("queries", ["x[:50]", "__import__('torch').from_numpy(x[:50])"])
def test_fork_while_another_thread_attends(queries):
    assert (
        run_python(f"""{SETUP}
        q = {queries}
        seq.attend(0, q)
        def attend():
            while True: seq.attend(0, q)
        threading.Thread(target=attend, daemon=True).start()
        right = 0
        for _ in range(20):
            if (child := os.fork()) == 0:
                os._exit(int(not np.array_equal(seq.fork().attend(0, q), expected)))
            right += os.waitpid(child, 0)[1] == 0
        print(right)
    """)
        == "20"
    )


def test_exports_outlive_everything():
    assert (
        run_python(f"""{SETUP}
        import torch
        cache = kvx.Cache(1, 4, 64, format="float32")
        seq = cache.sequence()
        seq.append(0, x, x)
        kept = [torch.from_dlpack(seq.view(0)[0]), np.asarray(cache.buffers(0).keys)]
        sys.unused = seq.view(0)[1].__dlpack__(max_version=(1, 0)), kvx.from_dlpack(x).__dlpack__()
        kept.append(kept)
        seq.append(0, x, x)
        seq.free()
        del seq, cache
        print(all(np.array_equal(keys, x) for keys in kept[:2]))
    """)
        == "True"
    )


def test_import_loads_no_framework():
    loaded = run_python("import kvx, kvx._cli, sys; print(*sys.modules)").split()
    assert not {"torch", "transformers", "jax", "mlx", "ml_dtypes"} & set(loaded)


@on_linux
def test_the_default_threads_follow_the_affinity():
    assert (
        run_python("""
        import os
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        import kvx
        print(kvx.get_num_threads())
    """)
        == "1"
    )


@on_linux
def test_prefill_needs_no_dense_copy_and_no_score_matrix():
    # The codes take 4.3 MB. Float32 keys alone would take 8.4, and one head's scores 268.
    assert (
        run_python(f"""{SETUP}
        q = np.resize(x, (8192, 4, 64))
        out, seq = np.empty_like(q), kvx.Cache(1, 4, 64, format="int8").sequence()
        allow(8 << 20)
        seq.attend(0, q, k=q, v=q, out=out)
        allow(1 << 30)
        print(np.isfinite(out).all())
    """)
        == "True"
    )


@on_linux
def test_growth_uses_up_a_limited_address_space_then_fails_cleanly():
    held = run_python(f"""{SETUP}
        allow(100 << 20)
        try:
            while True: seq.append(0, x, x)
        except kvx.CacheFullError:
            print(cache.stats().used_bytes)
        allow(1 << 30)
        seq.truncate(2000)
        assert np.array_equal(seq.attend(0, x[:50]), expected)
    """)
    assert int(held) > 80 << 20
