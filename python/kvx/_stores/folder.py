"""A folder of chunks, for any number of processes."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import secrets
import time
from collections.abc import Iterator

import numpy as np

from .backend import Chunks, Key

_OWN_FILE = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16}\.tmp)?")
_FULL_AFTER_EVICTION = 0.9  # of the limit, so that the folder is seldom listed


class Folder:
    """Readers take no lock: a chunk gets its name only when it is whole."""

    evicts_by_use = True

    def __init__(self, path: str, size_limit: int) -> None:
        self._root = os.path.join(os.path.abspath(path), "kvx-chunks-1")
        self._size_limit = size_limit

    def _path(self, key: Key) -> str:
        name = key.digest.hex()
        return f"{self._root}/{name[:2]}/{name}"

    def has(self, keys: list[Key]) -> list[bool]:
        return [self._touch(key) for key in keys]

    def _touch(self, key: Key) -> bool:
        try:
            os.utime(self._path(key), ns=(key.recency, key.recency))
        except FileNotFoundError:
            return False
        except OSError:  # another user's file, or a read-only disk
            try:
                os.stat(self._path(key))
            except FileNotFoundError:
                return False
        return True

    def get(self, keys: list[Key], most_bytes: int) -> Chunks:
        # One large allocation gets huge pages; many small ones would spend their time in faults.
        rows = np.empty((len(keys), most_bytes), np.uint8)
        return [self._read(key, row.data) for key, row in zip(keys, rows, strict=True)]

    def _read(self, key: Key, buffer: memoryview) -> memoryview | None:
        try:
            with open(self._path(key), "rb") as file:
                return buffer[: file.readinto(buffer)]
        except FileNotFoundError:
            return None

    def put(self, chunks: list[tuple[Key, bytes]]) -> None:
        if max(len(chunk) for _, chunk in chunks) > self._size_limit:
            raise ValueError(f"size_limit is {self._size_limit} bytes, less than one chunk")
        with self._ledger() as ledger:
            total = _read_total(ledger)
            added = sum(len(chunk) for _, chunk in chunks)
            if total is None or total + added > self._size_limit:
                total, chunks = self._evict(chunks)
                added = sum(len(chunk) for _, chunk in chunks)
            # First, so that a crash leaves the total too high, which the next eviction corrects.
            os.pwrite(ledger, b"%020d\n" % (total + added), 0)
            for key, chunk in chunks:
                self._write(key, chunk)

    def _write(self, key: Key, chunk: bytes) -> None:
        path = self._path(key)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        unfinished = f"{path}.{secrets.token_hex(8)}.tmp"
        try:
            with open(unfinished, "xb") as file:
                file.write(chunk)
            os.utime(unfinished, ns=(key.recency, key.recency))
            os.replace(unfinished, path)
        except OSError:
            _remove(unfinished)
            raise

    def delete(self, keys: list[Key]) -> None:
        for key in keys:
            _remove(self._path(key))

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        """The file that holds the total size. Writers take turns by its lock."""
        os.makedirs(self._root, exist_ok=True)
        ledger = os.open(f"{self._root}/size", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(ledger, fcntl.LOCK_UN)  # a forked child may hold the file open
            os.close(ledger)

    def _own_files(self) -> Iterator[os.DirEntry[str]]:
        for folder in list(os.scandir(self._root)):
            if len(folder.name) == 2 and folder.is_dir(follow_symlinks=False):
                yield from (x for x in list(os.scandir(folder)) if _OWN_FILE.fullmatch(x.name))

    def _evict(self, chunks: list[tuple[Key, bytes]]) -> tuple[int, list[tuple[Key, bytes]]]:
        """Keeps the most recent of the old and the new. Returns the old's size, and the new."""
        new = {self._path(key): (key, chunk) for key, chunk in chunks}
        files = [(key.recency, len(chunk), path) for path, (key, chunk) in new.items()]
        for entry in self._own_files():
            with contextlib.suppress(FileNotFoundError):
                # An unfinished file is a dead writer's, as a live one would hold the lock.
                if entry.name.endswith(".tmp") or entry.path in new:
                    os.unlink(entry)
                else:
                    # A clock that ran ahead must not make a chunk immortal.
                    used = entry.stat().st_mtime_ns
                    files.append(
                        (used * (used <= time.time_ns()), entry.stat().st_size, entry.path)
                    )
        total = sum(size for _, size, _ in files)
        goal = total if total <= self._size_limit else _FULL_AFTER_EVICTION * self._size_limit
        for _, size, path in sorted(files)[:-1]:
            if total <= goal:
                break
            total -= size
            if new.pop(path, None) is None:
                _remove(path)
        return total - sum(len(chunk) for _, chunk in new.values()), list(new.values())


def _read_total(ledger: int) -> int | None:
    digits = os.pread(ledger, 20, 0)
    return int(digits) if digits.isdigit() else None


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
