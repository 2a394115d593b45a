"""Chunks at any fsspec URL, such as S3. A ttl, or the bucket's own rules, evict them."""

from __future__ import annotations

import contextlib
import posixpath
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from . import envelope
from .backend import MARK_BYTES, Choice, Key, Progress, Stored, erase_by_name, missing_extra
from .names import NAME, version_of
from .per_process import PerProcess

_T = TypeVar("_T")

# An async file system is asked for this many files at once, which must arrive within one timeout.
_PARALLEL_FILES = 32


class _Connection(NamedTuple):
    system: Any
    base: str

    def root(self, version: int = 2) -> str:
        return f"{self.base}/kvx-chunks-{version}"

    def path(self, key: Key) -> str:
        return f"{self.root(version_of(key.name))}/{key.name}"


def _chunk_or_none(result: Any) -> bytes | None:
    """Takes what `cat_ranges` returned for one file, which may be an error."""
    if not isinstance(result, Exception):
        return bytes(result)
    s3_error = str(result.__cause__)
    if "(InvalidRange)" in s3_error:  # S3 has no range to give of an empty object
        return b""
    if isinstance(result, FileNotFoundError) and "(NoSuchBucket)" not in s3_error:
        return None
    raise result


class FileSystem:
    evicts_by_use = False

    def __init__(self, url: str, ttl_ns: int | None, options: dict[str, Any]) -> None:
        self._ttl_ns = ttl_ns
        scheme = url.partition("://")[0]
        extra = "s3" if scheme == "s3" else "fsspec"
        try:
            import fsspec
        except ModuleNotFoundError as error:
            raise missing_extra(error, extra) from None
        # This raises if a protocol is unknown.
        classes = [fsspec.get_filesystem_class(protocol) for protocol in scheme.split("::")]
        if all(kind.async_impl for kind in classes):
            self._files_per_call = _PARALLEL_FILES
        else:
            self._files_per_call = 1
            # fsspec's cache would hand back a connection that is broken, or in use.
            options = {**options, "skip_instance_cache": True}
        self._connect = partial(fsspec.url_to_fs, url, **options)
        self._idle: PerProcess[list[_Connection]] = PerProcess(list)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[_Connection]:
        """Lend a connection to one request, as many cannot serve two threads at once.

        One that fails or hangs does not come back, so the next request connects anew.
        """
        idle = self._idle.get()
        try:
            connection = idle.pop()
        except IndexError:
            system, root = self._connect()
            connection = _Connection(system, root.rstrip("/"))
        with contextlib.suppress(GeneratorExit):  # a request that ends early leaves it sound
            yield connection
        idle.append(connection)

    def _calls(self, items: list[_T]) -> Iterator[list[_T]]:
        for start in range(0, len(items), self._files_per_call):
            yield items[start : start + self._files_per_call]

    def has(self, keys: list[Key]) -> Iterator[bool]:
        for start in self.get(keys, 1 if self._ttl_ns is None else envelope.TIME_END):
            yield start is not None and not self._has_expired(start)

    def _has_expired(self, start: bytes) -> bool:
        written_ns = envelope.written_ns(start)
        if self._ttl_ns is None or written_ns is None:
            return False
        return written_ns <= time.time_ns() - self._ttl_ns

    def peek(self, key: Key, max_bytes: int) -> Iterator[bytes | None]:
        return self.get([key], max_bytes)

    def get(self, keys: list[Key], max_bytes: int) -> Iterator[bytes | None]:
        with self._connection() as connection:
            # A listing that was kept, as FTP's is, would hide what other processes have written.
            for version in {version_of(key.name) for key in keys}:
                connection.system.invalidate_cache(connection.root(version))
            for paths in self._calls([connection.path(key) for key in keys]):
                # Unlike `cat` and `exists`, this runs in parallel, and takes no path for a pattern.
                results = connection.system.cat_ranges(paths, 0, max_bytes, on_error="return")
                yield from map(_chunk_or_none, results)

    def put(self, chunks: list[tuple[Key, bytes]]) -> Iterator[None]:
        with self._connection() as connection:
            # Object stores have no folders, and kvx makes no bucket.
            if not connection.system.async_impl:
                connection.system.makedirs(connection.root(), exist_ok=True)
                yield
            for some in self._calls(chunks):
                connection.system.pipe({connection.path(key): chunk for key, chunk in some})
                yield

    def put_mark(self, key: Key) -> Iterator[None]:
        return self.put([(key, MARK_BYTES)])

    def delete(self, keys: list[Key]) -> Iterator[None]:
        with self._connection() as connection:
            for paths in self._calls([connection.path(key) for key in keys]):
                _remove_files(connection.system, paths)
                yield

    def scan(self) -> Iterator[list[Stored]]:
        for version in 1, 2:
            listed = self._list(version)
            if version == 1 or self._ttl_ns is None:
                yield listed
                continue
            yield []
            # File systems name their times in many ways, and some have none.
            starts = self.get([Key(stored.name) for stored in listed], envelope.TIME_END)
            for stored, start in zip(listed, starts, strict=True):
                yield [stored._replace(last_used_ns=envelope.written_ns(start or b""))]

    def _list(self, version: int) -> list[Stored]:
        with self._connection() as connection:
            root = connection.root(version)
            connection.system.invalidate_cache(root)
            try:
                files = connection.system.ls(root, detail=True)
            except FileNotFoundError as error:
                if "(NoSuchBucket)" in str(error.__cause__):
                    raise
                return []
            connection.system.invalidate_cache(root)
        listed = [Stored(posixpath.basename(file["name"]), file["size"], None) for file in files]
        return [x for x in listed if NAME.fullmatch(x.name) and version_of(x.name) == version]

    def erase(self, is_chosen: Choice) -> Iterator[Progress]:
        return erase_by_name(self, is_chosen)


def _remove_files(system: Any, paths: list[str]) -> None:
    """Unlike `rm`, this takes no path for a pattern. Another process may remove a file first."""
    if not system.async_impl:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                system.rm_file(path)
        return
    import asyncio

    from fsspec.asyn import sync

    async def remove(path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            await system._rm_file(path)

    async def remove_all() -> None:
        await asyncio.gather(*map(remove, paths))

    sync(system.loop, remove_all)
