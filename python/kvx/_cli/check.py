"""kvx check: runs the cases on the user's own hardware, and prints the report."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

from .. import Cache, _core, devices
from .._bench.machine import installed, is_cuda, print_machine
from . import arguments, reference
from .check_cases import Cases, refusal
from .errors import UserError

Case = Callable[[Cases], float | None]


def add_command(commands: Any) -> None:
    summary = "Compare kvx on this machine with a float64 model, and print a report for a bug."
    parser = commands.add_parser("check", help=summary, description=summary)
    arguments.add_device(parser, "each one here")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    chosen = [options.device] if options.device else devices()
    failures = [failure for device in chosen for failure in _check_device(device)]
    if failures:
        print("\n".join(failures))
        raise UserError(f"{len(failures)} cases failed. Please report this with the text above.")
    print("All cases pass.")


def _cases_for(device: str) -> list[Case]:
    cases: list[Case] = [
        Cases.store,
        Cases.decode,
        Cases.prefill,
        Cases.fast,
        Cases.options,
        Cases.head_sizes,
        Cases.window,
        Cases.edits,
        Cases.batch,
        Cases.exact_tokens,
        Cases.sparse,
        Cases.hidden_nan,
        Cases.ops,
    ]
    if is_cuda(device):
        cases.append(Cases.plan)
    if installed("torch"):
        cases.append(Cases.torch)
    if installed("mlx"):
        cases.append(Cases.mlx)
    return cases


def _formats_for(device: str) -> list[str]:
    """The formats to check. It prints a line for each that is not checked in full."""
    formats = []
    for format in _core.format_names():
        if reason := refusal(format, device):
            print(f"{format} is not checked. {reason}")
            continue
        if format not in reference.STORED_ERRORS:
            print(f"{format} has no rounding bound of its own, so store uses one from its size.")
        formats.append(format)
    return formats


def _check_device(device: str) -> list[str]:
    """Print a table with a row for each case and a column for each format. Return the failures."""
    print_machine(device)
    # A device that does not work at all raises here, once, instead of failing every case.
    Cache(1, 1, 1, device=device)
    formats = _formats_for(device)
    width = 1 + max(map(len, [*formats, "FAILED"]))
    print("\nThe greatest error, as a share of the tolerance:\n")
    print(" " * 12 + "".join(format.rjust(width) for format in formats))
    failures = []
    for case in _cases_for(device):
        print(case.__name__.replace("_", " ").ljust(12), end="")
        for format in formats:
            cell, problem = _run_case(case, Cases(device, format))
            print(cell.rjust(width), end="", flush=True)
            if problem:
                failures.append(f"{case.__name__} in {format} on {device}: {problem}")
        print()
    print()
    return failures


def _run_case(case: Case, cases: Cases) -> tuple[str, str | None]:
    """The table's cell, and what went wrong."""
    try:
        share = case(cases)
    except Exception as error:  # the report is for whatever goes wrong
        return "FAILED", f"{type(error).__name__}: {error}"
    if share is None:
        return "-", None
    if share <= 1:
        return f"{share:.2f}", None
    return "FAILED", f"{share:.3g} times the tolerance"
