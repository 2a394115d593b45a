"""Interleaved timing."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

# Lets one contender's thread pool stop spinning before the next starts.
SETTLE_SECONDS = 0.03


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each contender's median seconds a call. They take turns, after one round of warming up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
