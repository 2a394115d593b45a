"""Compares the speed of two installations of kvx, side by side.

Each installation runs the cases of compare_worker.py in a process of its own, and the two take
turns. The exit status is 1 if the new one is slower than the tolerance allows in any case, and 2 if
a case fails or the two disagree on its output. This script itself needs no kvx.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

WORKER = Path(__file__).with_name("compare_worker.py")
# A turn repeats its case until it takes this long, so that the clock and the pipes do not count.
TURN_SECONDS = 0.025
# A pause before each turn lets the other process's threads stop spinning.
SETTLE_SECONDS = 0.015
# Where memory happens to lie changes a time by a few percent. So a case that looks slower is
# prepared afresh and measured again, up to this many times in all, and all its rounds count.
MAX_ATTEMPTS = 3
# Both sides store the same bytes, so their outputs may differ only by the order of float sums.
OUTPUT_TOLERANCE = 1e-3


class Failure(Exception):
    """The comparison cannot be made."""


class Worker:
    """A process that runs cases with one installation: a folder for PYTHONPATH, or a Python."""

    def __init__(self, installation: str) -> None:
        self._installation = installation
        folder = Path(installation).expanduser().resolve()
        environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
        if (folder / "kvx").is_dir():
            python = sys.executable
            environment["PYTHONPATH"] = str(folder)
        elif not (python := shutil.which(os.path.expanduser(installation))):
            raise Failure(f"{installation} is neither a folder that holds kvx/ nor a Python.")
        self._process = subprocess.Popen(
            [python, WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            text=True,
        )
        self.description = self.ask("describe")
        found = Path(self.description["package"])
        if "PYTHONPATH" in environment and found.resolve() != (folder / "kvx").resolve():
            raise Failure(f"kvx was imported from {found}, which hides the one in {folder}.")

    def ask(self, command: str, **arguments: Any) -> Any:
        """Call the method of that name on the worker's `Server`."""
        print(json.dumps([command, arguments]), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise Failure(f"the worker for {self._installation} has stopped. Its error is above.")
        return json.loads(answer)

    def take_turn(self, repeats: int) -> float:
        """The seconds of one run of the prepared case."""
        time.sleep(SETTLE_SECONDS)
        return self.ask("time", repeats=repeats)

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()  # the end of its input stops it


@dataclass
class Times:
    """One case's seconds on each side, round by round."""

    old: list[float] = field(default_factory=list)
    new: list[float] = field(default_factory=list)

    def _ratios(self) -> list[float]:
        return [new / old for old, new in zip(self.old, self.new, strict=True)]

    def ratio(self) -> float:
        """New over old. Each round has a ratio of its own, so a drift in speed cancels."""
        return statistics.median(self._ratios())

    def noise(self) -> float:
        """Half the width of a 95% confidence interval for `ratio`.

        How many samples lie below a true median is binomial, whatever their distribution. So the
        interval reaches 1.96 standard deviations of that count to each side of the middle.
        """
        ratios = sorted(self._ratios())
        outside = int(len(ratios) / 2 - 1.96 * math.sqrt(len(ratios)) / 2)
        if outside < 1:
            return math.inf
        return (ratios[-outside] - ratios[outside - 1]) / 2


def check_outputs(case: str, old: list[float], new: list[float]) -> None:
    if len(old) != len(new):
        raise Failure(f"{case}: the outputs have {len(old)} and {len(new)} numbers.")
    size = math.hypot(*old)
    if size == 0:
        raise Failure(f"{case}: the output is all zeros, so it cannot be checked.")
    difference = math.dist(old, new) / size
    if not difference <= OUTPUT_TOLERANCE:  # NaN fails too
        raise Failure(f"{case}: the outputs differ by {difference:.2g} of their size.")


def measure(case: str, old: Worker, new: Worker, rounds: int, times: Times) -> None:
    """Prepare the case on both sides, and add so many rounds to `times`."""
    check_outputs(case, old.ask("prepare", case=case), new.ask("prepare", case=case))
    warm_up_seconds = max(old.take_turn(1), new.take_turn(1))
    repeats = math.ceil(TURN_SECONDS / warm_up_seconds)
    sides = [(old, times.old), (new, times.new)]
    for _ in range(rounds):
        for worker, seconds in sides:
            seconds.append(worker.take_turn(repeats))
        sides.reverse()  # neither side is always first


def print_row(case: str, *cells: str) -> None:
    print(f"| {case:<28} | " + " | ".join(f"{cell:>9}" for cell in cells) + " |", flush=True)


def compare(old: Worker, new: Worker, options: argparse.Namespace) -> list[str]:
    """Print the table, and return the cases in which the new side is too slow."""
    cases = [case for case in old.description["cases"] if options.cases.search(case)]
    if not cases:
        known = "; ".join(old.description["cases"])
        raise Failure(f"no case matches {options.cases.pattern!r}. The cases are: {known}.")
    threads = options.threads or old.description["threads"]
    for name, worker in ("old", old), ("new", new):
        worker.ask("configure", threads=threads, tokens=options.tokens, cold_mib=options.cold_mib)
        print(f"{name}: {worker.description['package']}")
    print(f"{threads} threads, {options.tokens:,} tokens, {options.cold_mib} MiB of data\n")
    print_row("case", "old, ms", "new, ms", "new / old", "noise", "rounds", "")
    print_row(*["---"] * 7)

    limit = 1 + options.tolerance / 100
    slower = []
    for case in cases:
        times = Times()
        for _ in range(MAX_ATTEMPTS):
            measure(case, old, new, options.rounds, times)
            if times.ratio() <= limit:
                break
        verdict = ""
        if times.ratio() > limit:
            slower.append(case)
            verdict = "SLOWER" if times.ratio() - times.noise() > limit else "slower?"
        print_row(
            case,
            f"{1000 * statistics.median(times.old):.4g}",
            f"{1000 * statistics.median(times.new):.4g}",
            f"{times.ratio():.3f}",
            f"{times.noise():.3f}",
            str(len(times.old)),
            verdict,
        )
    return slower


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="a folder that holds kvx/, or a Python that has kvx")
    parser.add_argument("new", help="the same, for the installation to judge")
    parser.add_argument("--cases", default="", help="a regular expression, such as 'decode int'")
    parser.add_argument("--rounds", type=int, default=30, help="default: %(default)s")
    parser.add_argument("--tolerance", type=float, default=3, help="percent (default: %(default)s)")
    parser.add_argument("--threads", type=int, help="default: what the old kvx would use")
    parser.add_argument("--tokens", type=int, default=32768, help="default: %(default)s")
    parser.add_argument(
        "--cold-mib",
        type=int,
        default=256,
        help="the data that a case cycles through (default: %(default)s)",
    )
    options = parser.parse_args()
    for flag, value, least in [
        ("--rounds", options.rounds, 1),
        ("--tokens", options.tokens, 512),
        ("--cold-mib", options.cold_mib, 1),
    ]:
        if value < least:
            parser.error(f"{flag} is {value} but must be {least} or more")
    try:
        options.cases = re.compile(options.cases, re.IGNORECASE)
    except re.error as error:
        parser.error(f"--cases is no regular expression: {error}")
    return options


def main() -> int:
    options = parse_options()
    try:
        with Worker(options.old) as old, Worker(options.new) as new:
            slower = compare(old, new, options)
    except Failure as failure:
        print(f"compare.py: {failure}", file=sys.stderr)
        return 2
    if slower:
        print(f"\nMore than {options.tolerance:g}% slower: {'; '.join(slower)}.")
        return 1
    print(f"\nNo case is more than {options.tolerance:g}% slower.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
