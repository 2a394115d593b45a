"""Chooses the cases of a test marked `sampled` that run on the emulators, which are slow."""

import hashlib

ONE_IN = 7


def choose_cases(cases):
    """Returns the names of a seventh of one function's cases, or more if their values need more.

    `cases` maps each case's name to its parameters. Every value of each parameter is in a chosen
    case. The choice goes by a hash of the names, so neither their order nor other tests change it.
    """
    values = {name: _values(parameters) for name, parameters in cases.items()}
    remaining = sorted(cases, key=lambda name: hashlib.sha256(name.encode()).digest())
    missing = set().union(*values.values())
    wanted = max(1, round(len(cases) / ONE_IN))

    chosen = set()
    while remaining and (missing or len(chosen) < wanted):
        # Among cases that add equally many values, max() takes the first in the hash's order.
        best = max(remaining, key=lambda name: len(values[name] & missing))
        remaining.remove(best)
        chosen.add(best)
        missing -= values[best]
    return chosen


def _values(parameters):
    return {(name, repr(value)) for name, value in parameters.items()}
