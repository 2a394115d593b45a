"""Makes this process read its spill files from the disk again, and counts the bytes. Linux only."""

from __future__ import annotations

import ctypes
import mmap
import os
from pathlib import Path


def drop(folder: str) -> None:
    """Takes the pages of the folder's open files out of memory. Their contents stay."""
    prefix = f"{os.path.realpath(folder)}/"
    # The system keeps a page that is mapped, and one that it has yet to write.
    madvise = ctypes.CDLL(None, use_errno=True).madvise
    for line in Path("/proc/self/maps").read_text().splitlines():
        if prefix in line:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED):
                raise OSError(ctypes.get_errno(), "cannot unmap a spill file's pages")
    for link in Path("/proc/self/fd").iterdir():
        if os.path.realpath(link).startswith(prefix):
            os.fsync(int(link.name))
            os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read() -> int:
    """What this process has had the disks read so far."""
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["read_bytes"])
