"""Chunks at any fsspec URL, such as S3. The bucket's own lifecycle rules evict them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from .backend import Key, missing_extra
from .per_process import PerProcess

_T = TypeVar("_T")

# An async file system is asked for this many files at once, which must arrive within one timeout.
_PARALLEL_FILES = 32


class _Connection(NamedTuple):
    system: Any
    root: str

    def path(self, key: Key) -> str:
        return f"{self.root}/{key.digest.hex()}"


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

    def __init__(self, url: str, options: dict[str, Any]) -> None:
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
            connection = _Connection(system, f"{root.rstrip('/')}/kvx-chunks-1")
        with contextlib.suppress(GeneratorExit):  # a request that ends early leaves it sound
            yield connection
        idle.append(connection)

    def _calls(self, items: list[_T]) -> Iterator[list[_T]]:
        for start in range(0, len(items), self._files_per_call):
            yield items[start : start + self._files_per_call]

    def has(self, keys: list[Key]) -> Iterator[bool]:
        for first_byte in self.get(keys, 1):
            yield first_byte is not None

    def get(self, keys: list[Key], max_bytes: int) -> Iterator[bytes | None]:
        with self._connection() as connection:
            # A listing that was kept, as FTP's is, would hide what other processes have written.
            connection.system.invalidate_cache(connection.root)
            for paths in self._calls([connection.path(key) for key in keys]):
                # Unlike `cat` and `exists`, this runs in parallel, and takes no path for a pattern.
                results = connection.system.cat_ranges(paths, 0, max_bytes, on_error="return")
                yield from map(_chunk_or_none, results)

    def put(self, chunks: list[tuple[Key, bytes]]) -> Iterator[None]:
        with self._connection() as connection:
            # Object stores have no folders, and kvx makes no bucket.
            if not connection.system.async_impl:
                connection.system.makedirs(connection.root, exist_ok=True)
                yield
            for some in self._calls(chunks):
                connection.system.pipe({connection.path(key): chunk for key, chunk in some})
                yield

    def delete(self, keys: list[Key]) -> Iterator[None]:
        with self._connection() as connection:
            for key in keys:
                with contextlib.suppress(FileNotFoundError):  # another process may be first
                    connection.system.rm_file(connection.path(key))
                yield
