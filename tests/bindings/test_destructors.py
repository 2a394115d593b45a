"""Dropping kvx's objects while their cache is busy."""

import gc
import os
import sys
import threading

import kvx
import numpy as np
import pytest
import torch
from support.caches import filled
from support.programs import run_python
from support.signals import TICK, Prefill, interrupted


def in_a_cycle(x):
    cycle = [x]
    cycle.append(cycle)
    return cycle


HOLDERS = {
    "sequence": lambda cache, seq: seq,
    "batch": lambda cache, seq: cache.batch([seq]),
    "view": lambda cache, seq: seq.view(0),
    "numpy": lambda cache, seq: np.from_dlpack(seq.view(0)[0]),
    "torch": lambda cache, seq: torch.from_dlpack(seq.view(0)[0]),
    "memoryview": lambda cache, seq: memoryview(seq.view(0)[0]),
    "capsule": lambda cache, seq: seq.view(0)[0].__dlpack__(max_version=(1, 0)),
    "cycle": lambda cache, seq: in_a_cycle(seq),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_drop_does_not_wait_for_a_prefill(holder):
    cache, seq = filled(20, format="float32")
    held = [HOLDERS[holder](cache, seq)]
    del seq
    prefill = Prefill(cache.sequence())
    assert cache.stats().used_blocks == 2

    def drop():
        prefill.wait_until_running()
        held.clear()
        if holder == "cycle":
            gc.collect()
        os.kill(os.getpid(), TICK)

    thread = threading.Thread(target=drop)
    with interrupted(after=0):
        thread.start()
        prefill()
    thread.join()
    assert not prefill.has_finished
    assert (cache.stats().sequences, cache.stats().used_blocks) == (1, 0)


def test_other_threads_run_while_a_dropped_queue_finishes():
    queue, prefill = kvx.Queue(), Prefill(filled(1)[1], tokens=15_000)
    is_dropping, seen = threading.Event(), []
    thread = threading.Thread(
        target=lambda: is_dropping.wait() and seen.append(prefill.out[0, 1, 0])
    )
    thread.start()
    prefill(queue=queue)
    # With this interval, the other thread only runs if this one lets go of the GIL.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        is_dropping.set()
        del queue
    finally:
        sys.setswitchinterval(interval)
    thread.join()
    assert seen == [0] and prefill.has_finished


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=prefill, daemon=True).start()",
        "prefill(queue=(queue := kvx.Queue()))",
    ],
)
def test_exit_does_not_wait_for_a_prefill(start, tmp_path):
    source = f"""
        import functools, threading, time
        import kvx, numpy as np
        cache = kvx.Cache(1, 1, 32, format="float32")
        idle, x = cache.sequence(), np.ones((200_000, 1, 32), np.float32)
        idle.append(0, x[:5], x[:5])
        view = idle.view(0)
        out = np.memmap("out", np.float32, "w+", shape=x.shape)
        prefill = functools.partial(cache.sequence().attend, 0, x, k=x, v=x, out=out)
        {start}
        while not out[-1].any():
            time.sleep(0.001)
    """
    run_python(source, cwd=tmp_path)
    assert not np.fromfile(tmp_path / "out", np.float32, 32).any()
