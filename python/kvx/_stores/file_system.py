"""Chunks at any fsspec URL, such as S3. The bucket's own lifecycle rules evict them."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any, NamedTuple

from .backend import Key, missing_extra


class _Connection(NamedTuple):
    system: Any
    root: str


class FileSystem:
    evicts_by_use = False

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        scheme = url.partition("://")[0]
        extra = "s3" if scheme == "s3" else "fsspec"
        try:
            import fsspec
        except ModuleNotFoundError as error:
            raise missing_extra(error, extra) from None
        for protocol in scheme.split("::"):
            fsspec.get_filesystem_class(protocol)  # raises if the protocol is unknown
        self._connect = partial(fsspec.url_to_fs, url, **options)

    @cached_property
    def _connection(self) -> _Connection:
        """Some file systems connect when they are made, so this waits for a call with a timeout."""
        system, root = self._connect()
        return _Connection(system, f"{root.rstrip('/')}/kvx-chunks-1")

    def _path(self, key: Key) -> str:
        return f"{self._connection.root}/{key.digest.hex()}"

    def has(self, keys: list[Key]) -> list[bool]:
        return [first_byte is not None for first_byte in self.get(keys, max_bytes=1)]

    def get(self, keys: list[Key], max_bytes: int) -> list[bytes | None]:
        # Unlike `cat` and `exists`, this runs in parallel, and takes no path for a pattern.
        paths = [self._path(key) for key in keys]
        results = self._connection.system.cat_ranges(paths, 0, max_bytes, on_error="return")
        for result in results:
            if isinstance(result, Exception) and not isinstance(result, FileNotFoundError):
                raise result
        return [None if isinstance(result, Exception) else bytes(result) for result in results]

    def put(self, chunks: list[tuple[Key, bytes]]) -> None:
        system, root = self._connection
        if not system.async_impl:  # object stores have no folders, and kvx makes no bucket
            system.makedirs(root, exist_ok=True)
        system.pipe({self._path(key): chunk for key, chunk in chunks})

    def delete(self, keys: list[Key]) -> None:
        for key in keys:
            self._connection.system.rm_file(self._path(key))
