"""Waits for the end of a program that `kvx run` has started, and says if it never used kvx.

Usage: watcher.py FOLDER. The plug-in writes its report in that folder, which this then removes. The
program holds the other end of the standard input, so that ends when the program does. A byte on it
means that the program did not start. This imports only the standard library.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from pathlib import Path

REPORT = "report"
# The plug-in writes these words to its report. The first that is there says why it went unused.
REASONS = {
    "declined": "it serves none of this model's attention, as it said above",
    "refused": "it left this ggml alone, as it said above",
    "active": "no flash attention ran on the CPU. It is off, or the layers are on a GPU",
}
NEVER_LOADED = (
    "the program started no CPU back end of a shared ggml. Build it with -DBUILD_SHARED_LIBS=ON, "
    "or, in Python, call kvx.llama_cpp.install()"
)


def say_if_unused(events: list[str]) -> None:
    if "served" not in events:
        reason = next((REASONS[event] for event in REASONS if event in events), NEVER_LOADED)
        os.write(2, f"kvx was not used: {reason}.\n".encode())


def main(folder: Path) -> None:
    # The program must not find a child that it did not start.
    if os.fork() != 0:
        return
    # A cleaner of old files may have taken the report, and the reader of the output may be gone.
    with contextlib.suppress(OSError):
        if not os.read(0, 1):
            say_if_unused((folder / REPORT).read_text().split())
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
