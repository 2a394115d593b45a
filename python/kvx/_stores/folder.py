"""A folder of chunks, for any number of processes."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import secrets
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .backend import Chunks, Key

_OWN_FILE = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16}\.tmp)?")
# Eviction lists the whole folder, so it goes down to this share of the limit, and is seldom needed.
_FULL_AFTER_EVICTION = 0.9

_NewChunks = list[tuple[Key, bytes]]


class _File(NamedTuple):
    recency: int
    size: int
    path: str


class Folder:
    """Writers take turns. Readers take no lock, as a chunk gets its name only when it is whole."""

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
        """Note a use in the chunk's modification time. Returns whether the chunk exists."""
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

    def get(self, keys: list[Key], max_bytes: int) -> Chunks:
        # One large allocation gets huge pages; many small ones would spend their time in faults.
        rows = np.empty((len(keys), max_bytes), np.uint8)
        return [self._read(key, row.data) for key, row in zip(keys, rows, strict=True)]

    def _read(self, key: Key, buffer: memoryview) -> memoryview | None:
        try:
            with open(self._path(key), "rb") as file:
                return buffer[: file.readinto(buffer)]
        except FileNotFoundError:
            return None

    def put(self, chunks: _NewChunks) -> None:
        if max(len(chunk) for _, chunk in chunks) > self._size_limit:
            raise ValueError(f"size_limit is {self._size_limit} bytes, less than one chunk")
        with self._locked_size_file() as size_file:
            total = _read_total(size_file)
            if total is not None:
                total += sum(len(chunk) for _, chunk in chunks)
            if total is None or total > self._size_limit:
                total, chunks = self._evict(chunks)
            # The total goes first: a crash then leaves it too high, which eviction corrects.
            os.pwrite(size_file, b"%020d\n" % total, 0)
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
    def _locked_size_file(self) -> Iterator[int]:
        """The file that holds the total size. Writers take turns by its lock."""
        os.makedirs(self._root, exist_ok=True)
        size_file = os.open(f"{self._root}/size", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(size_file, fcntl.LOCK_EX)
            yield size_file
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(size_file, fcntl.LOCK_UN)  # a forked child may hold the file open
            os.close(size_file)

    def _own_files(self) -> Iterator[os.DirEntry[str]]:
        """The chunks and the unfinished files. Anything else in the folder is left alone."""
        for folder in list(os.scandir(self._root)):
            if len(folder.name) == 2 and folder.is_dir(follow_symlinks=False):
                yield from (x for x in list(os.scandir(folder)) if _OWN_FILE.fullmatch(x.name))

    def _evict(self, chunks: _NewChunks) -> tuple[int, _NewChunks]:
        """Keep the most recent of the stored chunks and the new ones, within the limit.

        Returns the size of all that are kept, and the new ones among them.
        """
        new = {self._path(key): (key, chunk) for key, chunk in chunks}
        files = [_File(key.recency, len(chunk), path) for path, (key, chunk) in new.items()]
        for entry in self._own_files():
            with contextlib.suppress(FileNotFoundError):
                # An unfinished file is a dead writer's, as a live one would hold the lock.
                if entry.name.endswith(".tmp") or entry.path in new:
                    os.unlink(entry)
                else:
                    files.append(_stored_file(entry))

        total = sum(file.size for file in files)
        if total > self._size_limit:
            goal = _FULL_AFTER_EVICTION * self._size_limit
            for file in sorted(files)[:-1]:  # the most recent one always stays
                if total <= goal:
                    break
                total -= file.size
                if file.path in new:
                    del new[file.path]
                else:
                    _remove(file.path)
        return total, list(new.values())


def _stored_file(entry: os.DirEntry[str]) -> _File:
    status = entry.stat()
    recency = status.st_mtime_ns
    if recency > time.time_ns():
        recency = 0  # a clock that ran ahead must not keep a chunk for ever
    return _File(recency, status.st_size, entry.path)


def _read_total(size_file: int) -> int | None:
    digits = os.pread(size_file, 20, 0)
    return int(digits) if digits.isdigit() else None


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
