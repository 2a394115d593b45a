"""Timing in turns, so that a change in the machine's speed hits all contenders alike."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial

# A pause lets one contender's thread pool stop spinning before the next starts.
SETTLE_SECONDS = 0.03
# A decode step cycles through this much data, so that no hardware cache holds it.
COLD_BYTES = 256 << 20


def cold_copies(stored_bytes: float) -> int:
    """How many copies of a cache of this size it takes to fill COLD_BYTES."""
    return math.ceil(COLD_BYTES / stored_bytes)


def run_all(calls: Iterable[Callable[[], object]]) -> None:
    for call in calls:
        call()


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


def race_copies(
    contenders: Mapping[str, list[Callable[[], object]]],
    rounds: int,
    run: Callable[[list[Callable[[], object]]], None] = run_all,
) -> dict[str, float]:
    """`race` where a turn is one call on each copy of the data. Gives milliseconds a call."""
    seconds = race({name: partial(run, calls) for name, calls in contenders.items()}, rounds)
    return {name: 1000 * seconds[name] / len(calls) for name, calls in contenders.items()}
