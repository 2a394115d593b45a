"""A folder of chunks, for any number of processes."""

from __future__ import annotations

import contextlib
import errno
import math
import mmap
import os
import secrets
import stat
import sys
import time
from collections.abc import Generator, Iterator
from typing import NamedTuple

from .backend import MARK_BYTES, Choice, Key, Progress, Stored
from .ledger import Ledger, locked_ledger
from .names import NAME, UNFINISHED_NAME, is_mark, version_of

# Eviction lists the whole folder, so it goes down to this share of a limit, and is seldom needed.
_FULL_AFTER_EVICTION = 0.9
_MAX_RESERVE = 1 << 30
_DISK_IS_FULL = "No space left, as kvx leaves a tenth of the disk free, or 1 GiB if that is less"
# A quota, or a lack of inodes, shows only when a write fails.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_EVICTIONS_FOR_FAILED_WRITES = 3
_SECONDS_FOR_A_PAGE = 0.01  # of a listing, so that a slow mount still shows progress
# With a ttl, a writer looks for expired chunks this often, or once in each ttl if that is shorter.
_MOST_NS_BETWEEN_SWEEPS = 3600 * 10**9

_Unwritten = dict[str, tuple[Key, bytes]]  # by path
_Errors = tuple[type[OSError], ...]


class _File(NamedTuple):
    recency: int
    size: int
    disk_bytes: int  # what it takes of the disk, in whole blocks
    path: str


class _Disk(NamedTuple):
    block_size: int
    spare_bytes: float  # what is free beyond the reserve, which may be less than nothing

    def in_whole_blocks(self, size: int) -> int:
        return math.ceil(size / self.block_size) * self.block_size


def _disk_of(path: str) -> _Disk:
    status = os.statvfs(path)
    capacity = status.f_blocks * status.f_frsize
    if capacity == 0:  # some file systems have no size to report
        return _Disk(1, math.inf)
    reserve = min(capacity / 10, _MAX_RESERVE)
    return _Disk(status.f_frsize, status.f_bavail * status.f_frsize - reserve)


def _mapped_buffer(size: int) -> memoryview:
    """Memory that goes back to the system with its last view. malloc would keep it."""
    mapping = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        # Without huge pages, reading spends its time in faults. Not every kernel has them.
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)


class Folder:
    """Writers take turns. Readers take no lock, as a chunk gets its name only when it is whole."""

    evicts_by_use = True

    def __init__(self, path: str, size_limit: int, ttl_ns: int | None) -> None:
        with contextlib.suppress(FileNotFoundError):  # the working folder may have been deleted
            path = os.path.abspath(path)
        self.path = path
        self._roots = {version: os.path.join(path, f"kvx-chunks-{version}") for version in (1, 2)}
        self._root = self._roots[2]
        self._size_limit = size_limit
        self._ttl_ns = ttl_ns
        self._next_sweep_ns = 0

    def description(self) -> tuple[str, int]:
        """The folder and its limit, however they were spelled."""
        return self._root, self._size_limit

    def _path(self, key: Key) -> str:
        return f"{self._roots[version_of(key.name)]}/{key.name[:2]}/{key.name}"

    def _has_expired(self, last_used_ns: int) -> bool:
        return self._ttl_ns is not None and last_used_ns <= time.time_ns() - self._ttl_ns

    def _expire(self, key: Key) -> bool:
        """Returns whether the chunk is absent or has expired. It is then removed, if it may be."""
        try:
            if not self._has_expired(os.stat(self._path(key)).st_mtime_ns):
                return False
        except FileNotFoundError:
            return True
        with contextlib.suppress(OSError):
            os.unlink(self._path(key))
        return True

    def has(self, keys: list[Key]) -> Iterator[bool]:
        return map(self._touch, keys)

    def _touch(self, key: Key) -> bool:
        """Note a use in the chunk's modification time. Returns whether the chunk exists."""
        if self._ttl_ns is not None and not is_mark(key.name) and self._expire(key):
            return False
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

    def get(self, keys: list[Key], max_bytes: int) -> Iterator[memoryview | None]:
        rows = _mapped_buffer(len(keys) * max_bytes)
        for index, key in enumerate(keys):
            yield self._read(key, rows[index * max_bytes : (index + 1) * max_bytes])

    def peek(self, key: Key, max_bytes: int) -> Iterator[memoryview | None]:
        return self.get([key], max_bytes)

    def _read(self, key: Key, buffer: memoryview) -> memoryview | None:
        try:
            with open(self._path(key), "rb") as file:
                return buffer[: file.readinto(buffer)]
        except FileNotFoundError:
            return None

    def put(self, chunks: list[tuple[Key, bytes]]) -> Iterator[None]:
        if max(len(chunk) for _, chunk in chunks) > self._size_limit:
            raise ValueError(f"size_limit is {self._size_limit} bytes, less than one chunk")
        unwritten = {self._path(key): (key, chunk) for key, chunk in chunks}
        os.makedirs(self._root, exist_ok=True)
        with locked_ledger(self._root) as ledger:
            total = self._total_if_room(ledger, unwritten)
            if total is None:
                total = yield from self._evict(unwritten)
            for _ in range(_EVICTIONS_FOR_FAILED_WRITES):
                try:
                    yield from _write_all(ledger, total, unwritten)
                    return
                except OSError as error:
                    if error.errno not in _NO_ROOM:
                        raise
                    total = yield from self._evict(unwritten, failed_write=error)
            yield from _write_all(ledger, total, unwritten)

    def put_mark(self, key: Key) -> Iterator[None]:
        """Unlike `put`, this evicts nothing: whoever deletes may not know the writers' limit."""
        with locked_ledger(self._root):
            _write(self._path(key), key, MARK_BYTES)
        yield

    def delete(self, keys: list[Key]) -> Iterator[None]:
        for key in keys:
            _remove(self._path(key))
            yield

    def scan(self) -> Iterator[list[Stored]]:
        page = []
        next_page_time = time.monotonic() + _SECONDS_FOR_A_PAGE
        for entry in self._own_files():
            try:
                status = entry.stat()
            except FileNotFoundError:  # It was evicted meanwhile.
                continue
            if stat.S_ISREG(status.st_mode):
                page.append(Stored(entry.name, status.st_size, status.st_mtime_ns))
            if time.monotonic() >= next_page_time:
                yield page
                page = []
                next_page_time = time.monotonic() + _SECONDS_FOR_A_PAGE
        yield page

    def erase(self, is_chosen: Choice) -> Iterator[Progress]:
        if not any(map(_exists, self._roots.values())):
            return
        os.makedirs(self._root, exist_ok=True)
        with locked_ledger(self._root) as ledger:
            total = 0
            for page in self.scan():
                kept = []
                for stored in page:
                    if is_chosen(stored):
                        self._remove_with_empty_folder(self._path(Key(stored.name)))
                        yield Progress(removed=[stored])
                    else:
                        kept.append(stored)
                total += sum(stored.size for stored in kept)
                yield Progress(kept=kept)
            ledger.write(total)

    def _remove_with_empty_folder(self, path: str) -> None:
        """An empty folder takes a block and an inode too. Only the lock's holder may remove one."""
        _remove(path)
        if path.startswith(self._root):  # The writers of format 1 have another lock.
            with contextlib.suppress(OSError):
                os.rmdir(os.path.dirname(path))

    def _total_if_room(self, ledger: Ledger, unwritten: _Unwritten) -> int | None:
        """The total with the new chunks, or None unless they are known to fit."""
        if self._ttl_ns is not None and time.time_ns() >= self._next_sweep_ns:
            self._next_sweep_ns = time.time_ns() + min(self._ttl_ns, _MOST_NS_BETWEEN_SWEEPS)
            return None
        stored = ledger.read()
        sizes = [len(chunk) for _, chunk in unwritten.values()]
        if stored is None or stored + sum(sizes) > self._size_limit:
            return None
        disk = _disk_of(self._root)
        if sum(map(disk.in_whole_blocks, sizes)) > disk.spare_bytes:
            return None
        return stored + sum(sizes)

    def _own_files(self, skipped: _Errors = ()) -> Iterator[os.DirEntry[str]]:
        """The chunks, marks and unfinished files. Anything else in the folder is left alone."""
        for root in self._roots.values():
            for folder in _listing(root, skipped):
                if len(folder.name) == 2 and folder.is_dir(follow_symlinks=False):
                    yield from filter(_is_own, _listing(folder.path, skipped))

    def _list_stored(self, unwritten: _Unwritten) -> Generator[None, None, list[_File]]:
        """List the chunks, and remove the files that are stale or about to be replaced."""
        stored = []
        for entry in self._own_files(skipped=(PermissionError, NotADirectoryError)):
            with contextlib.suppress(OSError):  # one odd file must not end all eviction
                # An unfinished file is a dead writer's, as a live one would hold the lock.
                is_abandoned = entry.name.endswith(".tmp") and version_of(entry.name) == 2
                if is_abandoned or entry.path in unwritten:
                    os.unlink(entry)
                elif not is_mark(entry.name):
                    if self._has_expired(entry.stat().st_mtime_ns):
                        os.unlink(entry)
                    else:
                        stored.append(_stored_file(entry))
            yield
        return stored

    def _evict(
        self, unwritten: _Unwritten, failed_write: OSError | None = None
    ) -> Generator[None, None, int]:
        """Keep the most recent of the stored chunks and the new ones, within both limits.

        The new chunks that do not fit leave `unwritten`. After a failed write, the disk is taken
        to be full, whatever it reports. Returns the size of all that are kept.
        """
        files = yield from self._list_stored(unwritten)
        disk = _disk_of(self._root)
        spare_bytes = min(disk.spare_bytes, 0) if failed_write else disk.spare_bytes
        disk_limit = sum(file.disk_bytes for file in files) + spare_bytes
        for path, (key, chunk) in unwritten.items():
            files.append(_File(key.recency, len(chunk), disk.in_whole_blocks(len(chunk)), path))
        files.sort()

        size = sum(file.size for file in files)
        disk_bytes = sum(file.disk_bytes for file in files)
        size_goal = _goal(size, self._size_limit, files[-1].size)
        disk_goal = _goal(disk_bytes, disk_limit, files[-1].disk_bytes)
        obstacle = failed_write or OSError(errno.ENOSPC, _DISK_IS_FULL)
        for file in files:
            if size <= size_goal and disk_bytes <= disk_goal:
                return size
            try:
                if unwritten.pop(file.path, None) is None:
                    self._remove_with_empty_folder(file.path)
            except OSError as error:  # another user's file stays, and still counts
                obstacle = error
            else:
                size -= file.size
                disk_bytes -= file.disk_bytes
            yield
        raise obstacle  # not even the most recent chunk had room


def _goal(used: int, limit: float, most_recent: int) -> float:
    """What eviction goes down to. The most recent chunk stays if the limit has room for it."""
    if used <= limit:
        return limit
    return max(_FULL_AFTER_EVICTION * limit, min(most_recent, limit))


def _stored_file(entry: os.DirEntry[str]) -> _File:
    status = entry.stat()
    recency = status.st_mtime_ns
    if recency > time.time_ns():
        recency = 0  # a clock that ran ahead must not keep a chunk for ever
    # Some file systems count a file's blocks late, or never.
    disk_bytes = max(status.st_blocks * 512, status.st_size)
    return _File(recency, status.st_size, disk_bytes, entry.path)


def _write_all(ledger: Ledger, total: int, unwritten: _Unwritten) -> Iterator[None]:
    """Each chunk leaves `unwritten` once it is stored, so that another try goes on from there."""
    # The total goes first: a crash then leaves it too high, which eviction corrects.
    ledger.write(total)
    for path, (key, chunk) in list(unwritten.items()):
        _write(path, key, chunk)
        del unwritten[path]
        yield


def _write(path: str, key: Key, chunk: bytes) -> None:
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


def _exists(path: str) -> bool:
    """Unlike os.path.exists, this raises if it cannot tell."""
    try:
        os.stat(path)
    except FileNotFoundError:
        return False
    return True


def _listing(path: str, skipped: _Errors) -> list[os.DirEntry[str]]:
    with contextlib.suppress(FileNotFoundError, *skipped):
        return list(os.scandir(path))
    return []


def _is_own(entry: os.DirEntry[str]) -> bool:
    return bool(NAME.fullmatch(entry.name) or UNFINISHED_NAME.fullmatch(entry.name))


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
