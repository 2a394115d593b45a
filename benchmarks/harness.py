"""What all the benchmarks share."""

from __future__ import annotations

import platform
import re
from pathlib import Path

import kvx
from kvx._cli.text import print_table
from kvx._cli.timing import race

__all__ = ["print_machine", "print_table", "race"]


def print_machine() -> None:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = name[1] if name else platform.machine()
    print(f"{cpu}, {kvx.get_num_threads()} threads, {kvx._core.instruction_set()} kernels")
