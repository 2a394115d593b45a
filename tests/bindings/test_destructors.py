"""Dropping kvx's objects while their cache is busy."""

import sys
import threading

import kvx
from support.caches import filled
from support.signals import Prefill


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
