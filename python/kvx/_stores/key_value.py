"""Chunks in Valkey or Redis. The server's own maxmemory policy evicts them."""

from __future__ import annotations

from typing import Any

from .backend import Key, missing_extra

SCHEMES = ("valkey", "valkeys", "redis", "rediss", "unix")


def _name(key: Key) -> str:
    return f"kvx:1:{key.digest.hex()}"


class KeyValueServer:
    evicts_by_use = True

    def __init__(self, url: str, timeout: float, options: dict[str, Any]) -> None:
        try:
            import valkey
        except ModuleNotFoundError as error:
            raise missing_extra(error, "valkey") from None
        settings = {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "socket_read_size": 1 << 20,
            **options,
        }
        self._client = valkey.Valkey.from_url(url, **settings)
        self._client.connection_pool.make_connection()  # checks the options, and opens nothing

    def has(self, keys: list[Key]) -> list[bool]:
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.touch(_name(key))
        return [bool(found) for found in pipeline.execute()]

    def get(self, keys: list[Key], max_bytes: int) -> list[bytes | None]:
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.getrange(_name(key), 0, max_bytes - 1)
        return [chunk or None for chunk in pipeline.execute()]

    def put(self, chunks: list[tuple[Key, bytes]]) -> None:
        pipeline = self._client.pipeline(transaction=False)
        for key, chunk in chunks:
            pipeline.set(_name(key), chunk, nx=True)
        pipeline.execute()

    def delete(self, keys: list[Key]) -> None:
        self._client.delete(*map(_name, keys))
