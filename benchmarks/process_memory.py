"""This process's memory, as Linux counts it."""

from __future__ import annotations

import re
from pathlib import Path


def memory_status(field: str) -> int:
    """A field of /proc/self/status, such as VmRSS, in bytes."""
    status = Path("/proc/self/status").read_text()
    kibibytes = re.findall(rf"{field}:\s*(\d+)", status)[0]
    return 1024 * int(kibibytes)


def reset_peak_memory() -> None:
    """Make the peak, VmHWM, start again from what is resident."""
    Path("/proc/self/clear_refs").write_text("5")
