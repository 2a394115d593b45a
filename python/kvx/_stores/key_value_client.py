"""Commands to one Valkey or Redis server, or to a cluster of them."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

from .backend import missing_extra
from .per_process import PerProcess

Command = tuple[Any, ...]

SCANNED_AT_ONCE = 2000  # the COUNT of SCAN and ZSCAN


def checked(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise reply
    return reply


def _is_redirection(reply: Any) -> bool:
    is_named = type(reply).__name__ in ("MovedError", "AskError")
    return is_named or (isinstance(reply, Exception) and str(reply).startswith(("MOVED ", "ASK ")))


class Client:
    """The URL names one server. If that turns out to be a part of a cluster, all of it is used."""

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
        # Only the client of a cluster takes this. It serves nodes behind a proxy or in containers.
        self._address_remap = settings.pop("address_remap", None)
        self._server = valkey.Valkey.from_url(url, **settings)
        pool = self._server.connection_pool
        pool.connection_kwargs["decode_responses"] = False  # a URL may ask for text
        pool.connection_class(**pool.connection_kwargs)  # checks the options, and opens nothing
        # The pool raises when it has no connection left, so threads wait for one here.
        self._free_connections = PerProcess(partial(threading.Semaphore, pool.max_connections))
        self._is_cluster = False
        self._cluster = PerProcess(self._connect_to_cluster)

    def _connect_to_cluster(self) -> Any:
        import valkey.cluster

        pool = self._server.connection_pool
        # The cluster's client drops the settings that it does not know, some of TLS's among them.
        settings = pool.connection_kwargs | {
            "connection_class": partial(pool.connection_class, **pool.connection_kwargs),
            "max_connections": pool.max_connections,
        }
        settings.pop("db", None)  # A cluster has only the first.
        # With a URL, the client makes its pools from these settings, as the one above was made.
        address = f"[{settings['host']}]" if ":" in settings["host"] else settings["host"]
        return valkey.cluster.ValkeyCluster(
            url=f"valkey://{address}:{settings.get('port', 6379)}",
            address_remap=self._address_remap,
            **settings,
        )

    def send(self, commands: Iterable[Command]) -> list[Any]:
        """Returns each command's reply or error. Each must have one key, which finds its server."""
        commands = list(commands)
        if not self._is_cluster:
            replies = self.send_to(self._server, commands)
            if not any(map(_is_redirection, replies)):
                return replies
            self._is_cluster = True
        return self.send_to(self._cluster.get(), commands)

    def send_to(self, server: Any, commands: Iterable[Command]) -> list[Any]:
        """Like `send`, but to one of `servers`.

        Errors are returned, because those that the client raises quote a chunk's bytes.
        """
        with self._free_connections.get():
            pipeline = server.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            replies: list[Any] = pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, Exception):
                reply.__traceback__ = None  # it is in a cycle that would hold the chunks
        return replies

    def servers(self) -> list[Any]:
        """The one server, or a cluster's primaries as far as a redirection has shown it."""
        if not self._is_cluster:
            return [self._server]
        cluster = self._cluster.get()
        return [cluster.get_valkey_connection(node) for node in cluster.get_primaries()]

    def all_servers(self) -> list[Any]:
        """Like `servers`, but it first asks whether there is a cluster, and for its nodes."""
        if not self._is_cluster:
            (info,) = self.send_to(self._server, [("INFO", "cluster")])
            self._is_cluster = bool(checked(info).get("cluster_enabled"))
        if self._is_cluster:
            with self._free_connections.get():
                self._cluster.get().nodes_manager.initialize()
        return self.servers()
