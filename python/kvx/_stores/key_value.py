"""Chunks in Valkey or Redis. The server's own maxmemory policy evicts them."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from .backend import Key, missing_extra
from .per_process import PerProcess

SCHEMES = ("valkey", "valkeys", "redis", "rediss", "unix")


def _name(key: Key) -> str:
    return f"kvx:1:{key.digest.hex()}"


def _checked(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise reply
    return reply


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
        # With this option the client would connect at once, and pipelines would open another.
        if settings.pop("single_connection_client", False):
            settings["max_connections"] = 1
        self._client = valkey.Valkey.from_url(url, **settings)
        pool = self._client.connection_pool
        pool.connection_kwargs["decode_responses"] = False  # a URL may ask for text
        pool.connection_class(**pool.connection_kwargs)  # checks the options, and opens nothing
        # The pool raises when it has no connection left, so threads wait for one here.
        self._free_connections = PerProcess(partial(threading.Semaphore, pool.max_connections))

    def _send(self, commands: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Returns each command's reply or error. The client would raise with the chunk's bytes.

        A command names only one key, as a cluster refuses keys of different slots.
        """
        with self._free_connections.get():
            pipeline = self._client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            replies: list[Any] = pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, Exception):
                reply.__traceback__ = None  # it is in a cycle that would hold the chunks
        return replies

    def has(self, keys: list[Key]) -> Iterator[bool]:
        for reply in self._send(("TOUCH", _name(key)) for key in keys):
            yield bool(_checked(reply))

    def get(self, keys: list[Key], max_bytes: int) -> Iterator[bytes | None]:
        replies = self._send(("GETRANGE", _name(key), 0, max_bytes - 1) for key in keys)
        # An absent value reads as an empty one does, but the latter is damaged and must go.
        blank = [key for key, reply in zip(keys, replies, strict=True) if reply == b""]
        exists = dict(zip(blank, self.has(blank), strict=True))
        for key, reply in zip(keys, replies, strict=True):
            if isinstance(reply, Exception) and str(reply).startswith("WRONGTYPE"):
                yield b""
            elif reply == b"" and not exists[key]:
                yield None
            else:
                yield _checked(reply)

    def put(self, chunks: list[tuple[Key, bytes]]) -> Iterator[None]:
        for reply in self._send(("SET", _name(key), chunk) for key, chunk in chunks):
            _checked(reply)
        yield

    def delete(self, keys: list[Key]) -> Iterator[None]:
        for reply in self._send(("DEL", _name(key)) for key in keys):
            _checked(reply)
        yield
