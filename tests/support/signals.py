"""Signals that arrive in the course of a call, and calls that are too long to finish."""

import contextlib
import signal
import time

import numpy as np
import pytest

from support.model import normal

# This timer counts the process's CPU time, so a busy machine does not make it late.
TIMER, TICK = signal.ITIMER_PROF, signal.SIGPROF


@contextlib.contextmanager
def ticking(handler, after=0.03, every=0.0):
    """Calls handler() as a signal's, once the process has computed for so many seconds."""
    earlier = signal.signal(TICK, lambda *_: handler())
    signal.setitimer(TIMER, after, every)
    try:
        yield
    finally:
        signal.setitimer(TIMER, 0)
        signal.signal(TICK, earlier)


def press_ctrl_c():
    raise KeyboardInterrupt


@contextlib.contextmanager
def interrupted(after=0.03):
    """Expects its block to end in a KeyboardInterrupt that comes in its course."""
    with pytest.raises(KeyboardInterrupt), ticking(press_ctrl_c, after):
        yield


def repeated(tokens, heads=2, dim=32):
    """Returns any number of tokens, which are all the same and so take no memory."""
    return np.broadcast_to(normal(0, 1, heads, dim), (tokens, heads, dim))


class Prefill:
    """A call of a minute or so, unless it has fewer tokens, whose progress shows in its result."""

    def __init__(self, seq, tokens=150_000):
        self.seq, self.x = seq, repeated(tokens)
        self.out = np.zeros(self.x.shape, np.float16)

    def __call__(self, **options):
        self.seq.attend(0, self.x, k=self.x, v=self.x, out=self.out, **options)

    def wait_until_running(self):
        # The last queries come first.
        while not self.out[-1].any():
            time.sleep(0.001)

    @property
    def has_finished(self):
        return bool(self.out[:, :, 0].all())
