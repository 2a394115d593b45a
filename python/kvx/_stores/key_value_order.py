"""Makes room on a Valkey server before the server does.

A server evicts by sampling, and so leaves holes in prefixes, after which the rest is of no use. So
kvx keeps its chunks' order of use in a sorted set, and removes the oldest itself. Wherever that
cannot be done, as for lack of a right, the server's own policy still applies.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .key_value_client import SCANNED_AT_ONCE, Client, Command

ORDER = b"kvx:2:order"
# The server counts its buffers too, so this share of its memory stays free, up to a limit.
_FREE_SHARE = 0.1
_MOST_FREE_BYTES = 64 << 20
_ALLOCATOR_FACTOR = 1.25  # jemalloc rounds a size up by this much at most
_SAMPLES = 8
_MOST_ROUNDS = 16


class NewChunk(NamedTuple):
    name: bytes
    recency: int
    size: int


def note_use(recencies: dict[bytes, int], *, adds: bool = False) -> Command:
    """The command that renews chunks in the order. With `adds`, it also enters new ones.

    A score is in microseconds, which a double holds exactly.
    """
    members = [x for name, recency in recencies.items() for x in (recency // 1000, name)]
    return ("ZADD", ORDER, *members) if adds else ("ZADD", ORDER, "XX", *members)


def _has_failed(replies: list[Any]) -> bool:
    return any(isinstance(reply, Exception) for reply in replies)


class Order:
    def __init__(self, client: Client, ttl_ns: int | None) -> None:
        self._client = client
        self._ttl_ns = ttl_ns

    def _spare_bytes(self) -> list[tuple[float, Any]]:
        """For each server that would evict chunks, what it has left, and the server."""
        spares = []
        for server in self._client.servers():
            (info,) = self._client.send_to(server, [("INFO", "memory")])
            if not isinstance(info, dict) or not info.get("maxmemory"):
                continue
            policy = info["maxmemory_policy"]
            if policy.startswith("allkeys") or (self._ttl_ns and policy.startswith("volatile")):
                free = min(_FREE_SHARE * info["maxmemory"], _MOST_FREE_BYTES)
                used = info["used_memory"] - info.get("mem_not_counted_for_evict", 0)
                spares.append((info["maxmemory"] - free - used, server))
        return spares

    def _has_older_keys(self, server: Any) -> bool:
        """Whether keys outside the order, such as another program's, may be the ones to evict."""
        commands = [("INFO", "keyspace"), *[("RANDOMKEY",)] * _SAMPLES]
        databases, *sampled = self._client.send_to(server, commands)
        # The keys of other databases cannot be sampled.
        if _has_failed([databases, *sampled]) or len(databases) > 1:
            return True
        names = list(set(sampled) - {None, ORDER})
        oldest, *scores = replies = self._client.send(
            [("ZRANGE", ORDER, 0, 0), *(("ZSCORE", ORDER, name) for name in names)]
        )
        if _has_failed(replies) or not oldest:
            return True
        others = [name for name, score in zip(names, scores, strict=True) if score is None]
        if not others:
            return False
        (score,) = self._client.send([("ZSCORE", ORDER, oldest[0])])
        idle = self._client.send_to(server, [("OBJECT", "IDLETIME", name) for name in others])
        if _has_failed([score, *idle]) or score is None:
            return True
        own_idle = math.floor(time.time() - float(score) / 1e6)
        return any(seconds is not None and seconds >= own_idle for seconds in idle)

    def remove(self, is_chosen: Callable[[bytes], bool]) -> Iterator[None]:
        """Take the chosen names out of the order, even those of chunks that the server evicted."""
        cursor = None
        while cursor != 0:
            (reply,) = self._client.send([("ZSCAN", ORDER, cursor or 0, "COUNT", SCANNED_AT_ONCE)])
            if isinstance(reply, Exception):
                return
            cursor, members = reply
            if names := [name for name, _ in members if is_chosen(name)]:
                self._client.send([("ZREM", ORDER, *names)])
            yield

    def make_room(self, chunks: list[NewChunk]) -> set[bytes]:
        """Returns the names of those to write. The new chunks may themselves be the oldest."""
        sizes = {chunk.name: chunk.size * _ALLOCATOR_FACTOR for chunk in chunks}
        spares = self._spare_bytes()
        if not spares:
            return set(sizes)
        commands = [note_use({chunk.name: chunk.recency for chunk in chunks}, adds=True)]
        if self._ttl_ns is not None:
            commands.append(("ZREMRANGEBYSCORE", ORDER, 0, (time.time_ns() - self._ttl_ns) // 1000))
        if _has_failed(self._client.send(commands)):
            return set(sizes)

        usual_size = max(sizes.values())
        for _ in range(_MOST_ROUNDS):
            spare, fullest = min(spares, key=lambda pair: pair[0], default=(math.inf, None))
            # Chunks spread evenly over the servers.
            lacking = sum(sizes.values()) - spare * len(spares)
            if fullest is None or lacking <= 0 or self._has_older_keys(fullest):
                break
            (oldest,) = self._client.send(
                [("ZRANGE", ORDER, 0, math.ceil(lacking / usual_size) - 1)]
            )
            if isinstance(oldest, Exception) or not oldest:
                break
            stored = [name for name in oldest if name not in sizes]
            if _has_failed(self._client.send(("DEL", name) for name in stored)):
                break
            self._client.send([("ZREM", ORDER, *oldest)])
            for name in oldest:
                sizes.pop(name, None)
            spares = self._spare_bytes()
        return set(sizes)
