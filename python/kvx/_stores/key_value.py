"""Chunks in Valkey or Redis, on one server or in a cluster."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import Any

from .backend import MARK_BYTES, Choice, Key, Progress, Stored, erase_by_name
from .key_value_client import SCANNED_AT_ONCE, Client, Command, checked
from .key_value_order import ORDER, NewChunk, Order, note_use
from .names import NAME, is_mark, version_of

SCHEMES = ("valkey", "valkeys", "redis", "rediss", "unix")


def _name(key: Key) -> bytes:
    return f"kvx:{version_of(key.name)}:{key.name}".encode()


def _key(name: bytes) -> Key:
    return Key(name.decode(errors="replace").split(":", 2)[-1])


def _is_wrong_type(reply: Any) -> bool:
    return isinstance(reply, Exception) and str(reply).startswith("WRONGTYPE")


def _without_touching(commands: list[Command]) -> list[Command]:
    """Wrap commands so that the server does not count them as uses of their keys.

    A server before 7.2 refuses the two CLIENT commands, and counts the uses anyway.
    """
    return [("CLIENT", "NO-TOUCH", "ON"), *commands, ("CLIENT", "NO-TOUCH", "OFF")]


class KeyValueServer:
    evicts_by_use = True

    def __init__(
        self, url: str, timeout: float, ttl_ns: int | None, options: dict[str, Any]
    ) -> None:
        self._client = Client(url, timeout, options)
        self._order = Order(self._client, ttl_ns)
        self._ttl_ms = None if ttl_ns is None else math.ceil(ttl_ns / 1e6)

    def has(self, keys: list[Key]) -> Iterator[bool]:
        commands: list[Command] = [("TOUCH", _name(key)) for key in keys]
        # A replica, or a user with few rights, refuses these, and still gives hits.
        recencies = {_name(key): key.recency for key in keys if not is_mark(key.name)}
        if recencies:
            commands.append(note_use(recencies))
        if self._ttl_ms is not None:
            commands += [("PEXPIRE", name, self._ttl_ms) for name in recencies]
        for reply in self._client.send(commands)[: len(keys)]:
            yield bool(checked(reply))

    def get(self, keys: list[Key], max_bytes: int) -> Iterator[bytes | None]:
        replies = self._client.send(("GETRANGE", _name(key), 0, max_bytes - 1) for key in keys)
        # An absent value reads as an empty one does, but the latter is damaged and must go.
        blank = [key for key, reply in zip(keys, replies, strict=True) if reply == b""]
        exists = dict(zip(blank, self.has(blank), strict=True))
        for key, reply in zip(keys, replies, strict=True):
            if _is_wrong_type(reply):
                yield b""
            elif reply == b"" and not exists[key]:
                yield None
            else:
                yield checked(reply)

    def peek(self, key: Key, max_bytes: int) -> Iterator[bytes | None]:
        commands = _without_touching([("GETRANGE", _name(key), 0, max_bytes - 1)])
        starts = (self._client.send_to(x, commands)[1] for x in self._client.servers())
        yield next((start for start in starts if isinstance(start, bytes) and start), None)

    def put(self, chunks: list[tuple[Key, bytes]]) -> Iterator[None]:
        new = [NewChunk(_name(key), key.recency, len(data)) for key, data in chunks]
        with_room = self._order.make_room(new)
        yield
        expiry = () if self._ttl_ms is None else ("PX", self._ttl_ms)
        commands: list[Command] = []
        for key, data in chunks:
            if _name(key) in with_room:
                commands.append(("SET", _name(key), data, *expiry))
        for reply in self._client.send(commands):
            checked(reply)
        yield

    def put_mark(self, key: Key) -> Iterator[None]:
        (reply,) = self._client.send([("SET", _name(key), MARK_BYTES)])
        checked(reply)
        yield

    def delete(self, keys: list[Key]) -> Iterator[None]:
        names = list(map(_name, keys))
        replies = self._client.send([*(("DEL", name) for name in names), ("ZREM", ORDER, *names)])
        for reply in replies[:-1]:
            checked(reply)
        yield

    def scan(self) -> Iterator[list[Stored]]:
        for server in self._client.all_servers():
            cursor = None
            while cursor != 0:
                command = "SCAN", cursor or 0, "MATCH", "kvx:[12]:*", "COUNT", SCANNED_AT_ONCE
                cursor, names = checked(*self._client.send_to(server, [command]))
                yield list(self._describe(server, names))

    def _describe(self, server: Any, names: list[bytes]) -> Iterator[Stored]:
        keys = [key for key in map(_key, names) if NAME.fullmatch(key.name)]
        commands: list[Command] = []
        for name in map(_name, keys):
            commands += [("OBJECT", "IDLETIME", name), ("STRLEN", name)]
        untouched, *replies, _ = self._client.send_to(server, _without_touching(commands))
        now = time.time_ns()
        for key, idle, size in zip(keys, replies[::2], replies[1::2], strict=True):
            if idle is None:  # It has gone meanwhile.
                continue
            # A server that evicts by frequency keeps no idle times. One without NO-TOUCH has only
            # the time since the latest listing.
            is_known = not isinstance(idle, Exception) and not isinstance(untouched, Exception)
            # The server may have rounded the idle seconds up.
            last_used_ns = now - max(idle - 1, 0) * 10**9 if is_known else None
            yield Stored(key.name, 0 if _is_wrong_type(size) else checked(size), last_used_ns)

    def erase(self, is_chosen: Choice) -> Iterator[Progress]:
        yield from erase_by_name(self, is_chosen)
        for _ in self._order.remove(lambda name: is_chosen(Stored(_key(name).name, 0, None))):
            yield Progress()
