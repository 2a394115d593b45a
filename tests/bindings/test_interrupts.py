"""Ctrl-C and other signals in the course of a long call."""

import os
import signal
import socket
import threading

import kvx
import numpy as np
import pytest
import torch
from support.caches import filled, step
from support.model import contents, normal
from support.programs import run_python
from support.signals import TICK, Prefill, interrupted, press_ctrl_c, repeated, ticking

SPARSE = kvx.Sparse(anchor="dynamic", pick_tokens=32, init_tokens=16, local_tokens=16)
CACHES = {
    "float16": {},
    "int8": {"format": "int8"},
    "int4": {"format": "int4"},
    "window": {"window": 2000, "sink_tokens": 4, "max_rollback": 8},
    "int4 window": {"format": "int4", "window": 2000},
    "sparse": {"sparse": SPARSE},
    "sketch": {"sparse": kvx.Sparse("sketch")},
    "spilled": {"memory_limit": 100_000},
    "spilled window": {"memory_limit": 100_000, "window": 2000},
}


def state(cache, *sequences):
    """Returns all that can be seen of the sequences, which have yet to free any tokens."""
    stats = cache.stats()
    seen = [stats.used_bytes, stats.exact_bytes, stats.sequences]
    for seq in sequences:
        seen += contents(seq, cache.layers)
        for layer in range(cache.layers):
            seen += [seq.length(layer), np.asarray(seq.block_table(layer)).tolist()]
            seen += [np.asarray(x).tobytes() for x in seq.read(layer, exact=True)]
    return seen


def long_inputs(tokens=6000):
    """Returns the arguments of a call that takes some tenths of a second."""
    k, v = normal(1, 2, tokens, 2, 32)
    return {"q": normal(2, tokens, 8, 32), "k": k, "v": v}


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("is_forked", [False, True])
def test_a_stopped_prefill_changes_nothing(kind, is_forked, tmp_path):
    kvx.set_num_threads(1 + is_forked)
    options = CACHES[kind] | ({"spill_dir": tmp_path} if "spilled" in kind else {})

    def make():
        cache, seq = filled(3005, layers=2, **options)
        if not is_forked:
            return cache, [seq]
        # The parent's next token takes the rest of the shared block, so the fork must copy that.
        fork = seq.fork()
        fork.truncate(3003)
        return cache, [fork, seq]

    def go_on(cache, sequences):
        x = normal(3, 40, 2, 32)
        outs = [sequences[0].attend(layer, x, k=x, v=x).tobytes() for layer in range(2)]
        return outs, cache.stats().used_bytes

    cache, sequences = make()
    before = state(cache, *sequences)
    x = repeated(50_000)
    with interrupted(after=0.15):
        sequences[0].attend(0, repeated(50_000, heads=32), k=x, v=x)
    assert state(cache, *sequences) == before
    assert go_on(cache, sequences) == go_on(*make())


def test_a_stop_in_a_later_layer_keeps_the_earlier_ones():
    cache, seq = filled(100, layers=2, format="int4")
    twin, inputs = seq.fork(), long_inputs()
    for own in seq, twin:
        own.append(0, inputs["k"], inputs["v"])
    before = state(cache, seq)
    with interrupted():
        seq.attend(1, **inputs)
    assert state(cache, seq) == before
    assert np.array_equal(seq.attend(1, **inputs), twin.attend(1, **inputs))


@pytest.mark.parametrize("stores", [False, True])
def test_a_stopped_batch_changes_nothing(stores):
    cache, seq = filled(10_005)
    sequences = [seq, seq.fork(), seq.fork()]
    before = state(cache, *sequences)
    x, out = repeated(30_000), np.zeros((30_000, 16, 32), np.float16)
    options = {"counts": [20_000, 0, 10_000], "causal": False, "out": out}
    if stores:
        options |= {"k": x, "v": x}
    with interrupted(after=0.1):
        cache.batch(sequences).attend(0, repeated(30_000, heads=16), **options)
    assert state(cache, *sequences) == before and not out[:, :, 0].all()


def test_a_long_append_stops():
    cache, seq = filled(5, format="int4", exact_tokens=(0, 0))
    before, x = state(cache, seq), repeated(4_000_000)
    with interrupted():
        seq.append(0, x, x)
    assert state(cache, seq) == before


@pytest.mark.parametrize("queries", [8, 256])
def test_few_queries_stop_within_a_task(queries):
    kvx.set_num_threads(1)
    pool, blocks = normal(0, 1, 1024, 1, 32), 1 << 16
    table = np.zeros((1, blocks), np.int32)
    out = np.zeros((1, queries, 1, 32), np.float32)
    with interrupted():
        kvx.ops.paged_attention(out + 1, pool, pool, table, [1024 * blocks], out=out)
    assert not out.any()


def test_a_stop_while_importance_is_added_restores_it():
    cache, seq = filled(7000, sparse=SPARSE)
    fork, q = seq.fork(), normal(1, 7000, 8, 32)
    out = np.zeros_like(q)
    before = state(cache, seq, fork), np.asarray(seq.read_anchors(0)).tobytes()

    def stop_after_the_attention():
        while not out[0, -1].any():
            threading.Event().wait(0.001)
        signal.setitimer(signal.ITIMER_PROF, 0.02)

    watcher = threading.Thread(target=stop_after_the_attention)
    with interrupted(after=0):
        watcher.start()
        seq.attend(0, q, out=out, importance=True)
    watcher.join()
    assert (state(cache, seq, fork), np.asarray(seq.read_anchors(0)).tobytes()) == before
    assert not np.asarray(seq.read_importance(0)).any()


@pytest.mark.parametrize("overwritten", ["q", "k"])
def test_an_input_that_is_also_the_result_survives(overwritten):
    seq = kvx.Cache(1, 8, 32).sequence()
    inputs = dict(zip("qkv", normal(0, 3, 6000, 8, 32), strict=True))
    before = inputs[overwritten].copy()
    with interrupted(after=0.06):
        seq.attend(0, **inputs, out=inputs[overwritten])
    assert np.array_equal(inputs[overwritten], before)


@pytest.mark.parametrize("can_spill", [False, True])
def test_a_window_at_its_memory_limit_still_takes_long_chunks(can_spill, tmp_path):
    # The limit has room for one chunk and the window, and not for two chunks.
    cache, seq = filled(
        6000, window=1000, memory_limit=7200 * 256, spill_dir=tmp_path if can_spill else None
    )
    inputs = long_inputs()
    with interrupted(after=0.01):
        seq.attend(0, repeated(6000, heads=64), k=inputs["k"], v=inputs["v"])
    assert len(seq) == 6000
    expected = filled(6000, window=1000)[1].attend(0, **inputs)
    assert np.array_equal(seq.attend(0, **inputs), expected)
    assert cache.stats().spilled_bytes == 0


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_timer_whose_handler_uses_the_cache_does_not_starve_the_call(convert):
    cache, seq = filled(20, format="int4")
    other, lengths = cache.sequence(), []
    inputs = {name: convert(x) for name, x in long_inputs().items()}
    expected = seq.fork().attend(0, **inputs)

    def handler():
        lengths.append(len(seq))
        step(cache, other, 1, seed=0)

    with ticking(handler, after=0.01, every=0.01):
        out = seq.attend(0, **inputs)
    assert np.array_equal(out, expected) and len(seq) == 6020
    assert lengths[:2] == [20, 20] and len(other) == len(lengths)


def test_a_handler_may_wait_for_a_thread_that_uses_the_cache():
    _, seq = filled(20)
    lengths = []

    def handler():
        thread = threading.Thread(target=lambda: lengths.append(len(seq)))
        thread.start()
        thread.join()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), ticking(handler):
        Prefill(seq)()
    assert lengths == [20]


def test_ctrl_c_gets_past_a_timer_that_no_longer_stops_the_call():
    _, seq = filled(20)
    prefill = Prefill(seq)

    def press_later():
        while not prefill.out[-3000].any():
            threading.Event().wait(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    presser = threading.Thread(target=press_later)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), ticking(lambda: len(seq), after=0.005, every=0.005):
        presser.start()
        prefill()
    signal.signal(signal.SIGINT, earlier)
    presser.join()
    assert len(seq) == 20


def test_a_resized_terminal_does_not_restart_the_call():
    _, seq = filled(20)
    prefill, lengths = Prefill(seq, tokens=12_000), []

    def resize():
        prefill.wait_until_running()
        os.kill(os.getpid(), signal.SIGWINCH)

    thread = threading.Thread(target=resize)
    earlier = signal.signal(signal.SIGWINCH, lambda *_: lengths.append(len(seq)))
    thread.start()
    prefill()
    thread.join()
    signal.signal(signal.SIGWINCH, earlier)
    assert lengths == [12_020]


def test_a_timeout_in_a_wait_cancels_nothing():
    def time_out():
        raise TimeoutError

    _, seq = filled(20)
    queue = kvx.Queue()
    prefill = Prefill(seq, tokens=20_000)
    prefill(queue=queue)
    with pytest.raises(TimeoutError), ticking(time_out):
        queue.sync()
    queue.sync()
    assert prefill.has_finished and len(seq) == 20_020


def test_an_event_loop_still_learns_of_the_signals():
    reader, writer = socket.socketpair()
    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        earlier = signal.set_wakeup_fd(writer.fileno())
        try:
            with interrupted():
                Prefill(filled(1)[1])()
        finally:
            restored = signal.set_wakeup_fd(earlier)
        assert restored == writer.fileno() and reader.recv(9) == bytes([TICK])


def test_waiting_behind_another_threads_prefill_stops():
    cache, seq = filled(20)
    prefill, x = Prefill(cache.sequence(), tokens=30_000), repeated(1)
    thread = threading.Thread(target=prefill)
    thread.start()
    prefill.wait_until_running()
    for call in lambda: seq.attend(0, x, k=x, v=x), seq.fork, seq.free, cache.stats:
        with interrupted(after=0.01):
            call()
    assert not prefill.has_finished
    thread.join()
    assert len(seq) == 20 and cache.stats().sequences == 2


@pytest.mark.parametrize("where", ["sync", "block", "end of block", "direct call"])
def test_ctrl_c_cancels_what_is_queued(where):
    cache, seq = filled(20)
    before, x = state(cache, seq), repeated(1)
    with interrupted(after=0.1), kvx.Queue() as queue:
        Prefill(seq)(queue=queue)
        skipped = seq.attend(0, x, k=x, v=x, queue=queue)
        {"sync": queue.sync, "block": press_ctrl_c, "direct call": cache.stats}.get(where, int)()
    assert np.isnan(skipped).all() and state(cache, seq) == before
    seq.append(0, x, x, queue=queue)
    queue.sync()
    assert len(seq) == 21


def test_a_wait_for_a_queue_goes_on_after_handlers_that_return():
    _, seq = filled(20)
    inputs, lengths = long_inputs(), []
    expected = seq.fork().attend(0, **inputs)
    with ticking(lambda: lengths.append(len(seq))), kvx.Queue() as queue:
        out = seq.attend(0, **inputs, queue=queue)
    assert np.array_equal(out, expected) and lengths == [6020]


def test_a_handler_that_waits_for_the_cache_does_not_run_within_itself_for_ever():
    _, seq = filled(20)
    waiting, depths = [], []

    def handler():
        waiting.append(True)
        depths.append(len(waiting))
        len(seq)
        waiting.pop()

    with kvx.Queue() as queue:
        Prefill(seq, tokens=20_000)(queue=queue)
        with ticking(handler, after=0.02, every=0.02):
            queue.sync()
    assert 1 <= max(depths) <= 4


def test_a_child_that_another_thread_forked_can_be_stopped():
    source = """
        import os, signal, threading
        import numpy as np

        def child():
            signal.signal(signal.SIGPROF, signal.default_int_handler)
            seq, x = kvx.Cache(1, 2, 32).sequence(), np.ones((50_000, 2, 32), np.float32)
            signal.setitimer(signal.ITIMER_PROF, 0.03)
            try:
                seq.attend(0, x, k=x, v=x)
            except KeyboardInterrupt:
                print(len(seq), flush=True)
            os._exit(0)

        def fork():
            os.waitpid(os.fork() or child(), 0)

        for target in lambda: globals().update(kvx=__import__("kvx")), fork:
            thread = threading.Thread(target=target)
            thread.start()
            thread.join()
        child()
    """
    assert run_python(source).split() == ["0", "0"]
