"""Calls that run on a native thread."""

import gc
import weakref

import kvx
import numpy as np
import pytest
import torch
from support.caches import filled
from support.frameworks import as_jax
from support.model import contents, normal
from support.programs import run_python

pytestmark = pytest.mark.conformance


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, as_jax])
def test_queued_calls_equal_direct_ones(convert):
    (_, direct), (_, queued) = filled(50, format="int8"), filled(50, format="int8")
    expected, results = [], []
    with kvx.Queue() as queue:
        for turn in range(30):
            q, k, v = map(convert, normal(turn, 3, 1 + turn % 5, 2, 32))
            direct.append(0, k, v)
            expected += direct.attend(0, q, return_lse=True)
            queued.append(0, k, v, queue=queue)
            results += queued.attend(0, q, return_lse=True, queue=queue)
    assert all(map(np.array_equal, map(np.asarray, results), map(np.asarray, expected)))
    assert isinstance(results[0], kvx.Array if convert is as_jax else type(q))


def test_direct_calls_and_other_queues_keep_their_order():
    _, seq = filled(2000, format="float32")
    queues, x = [kvx.Queue(), kvx.Queue()], normal(1, 20, 2, 32)
    seq.attend(0, normal(0, 2000, 8, 32), queue=queues[0])
    for token in range(20):
        seq.append(0, x[token : token + 1], x[token : token + 1], queue=queues[token % 2])
    np.testing.assert_array_equal(seq.read(0, 2000)[0], x)


@pytest.mark.cpu_only("on a GPU, the call is given a copy of the tensor that it watches")
def test_tensors_and_sequences_live_until_their_call_has_run():
    cache, seq = filled(2000)
    queue, q = kvx.Queue(), normal(0, 2000, 8, 32)
    expected, alive = seq.attend(0, q), weakref.ref(q)
    out = seq.attend(0, q, queue=queue)
    del q, seq
    gc.collect()
    assert alive() is not None
    queue.sync()
    assert np.array_equal(out, expected) and alive() is None and cache.stats().sequences == 0


def test_sync_raises_the_first_failure_and_later_calls_are_skipped():
    _, seq = filled(10, memory_limit=4096)
    queue, before, x = kvx.Queue(), contents(seq, 1), normal(0, 7, 2, 32)
    seq.append(0, x, x, queue=queue)
    seq.append(9, x, x, queue=queue)
    out = seq.attend(0, x[:1], k=x[:1], v=x[:1], queue=queue)
    with pytest.raises(kvx.CacheFullError):
        queue.sync()
    assert contents(seq, 1) == before and np.isnan(out).all()
    seq.append(0, x[:1], x[:1], queue=queue)
    queue.sync()
    assert len(seq) == 11
    with pytest.raises(TypeError, match=r"queue is True but must be a kvx\.Queue"):
        seq.append(0, x, x, queue=True)


@pytest.mark.cpu_only("a forked child cannot use a GPU")
def test_fork_and_exit_with_calls_pending():
    source = """
        import os, numpy as np, kvx
        x = np.ones((1500, 4, 64), np.float32)
        seq, queue = kvx.Cache(1, 4, 64).sequence(), kvx.Queue()
        seq.attend(0, x, k=x, v=x, queue=queue)
        if (child := os.fork()) == 0:
            out = seq.attend(0, x[:1], k=x[:1], v=x[:1], queue=queue)
            queue.sync()
            del queue
            os._exit(int(len(seq) != 1501 or not np.allclose(out, 1)))
        print(os.waitpid(child, 0)[1])
        seq.attend(0, x, queue=queue)
    """
    assert run_python(source) == "0"
