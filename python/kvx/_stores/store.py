"""kvx.PrefixStore: one kind of store, behind a timeout."""

from __future__ import annotations

import hashlib
import os
import re
import threading
import time
import warnings
from collections.abc import Callable
from concurrent import futures
from reprlib import repr as brief
from typing import Any, TypeVar
from urllib.parse import unquote

from .. import _options
from .._arguments import Path, path_bytes
from .backend import Backend
from .file_system import FileSystem
from .folder import Folder
from .key_value import SCHEMES, KeyValueServer
from .secrets import Secrets

_T = TypeVar("_T")

_URL = re.compile(r"\s*(?P<scheme>[a-zA-Z][\w+.:-]*)://(?P<rest>.*?)\s*", re.DOTALL)
_SERVER_SCHEME = re.compile(rf"({'|'.join(SCHEMES)}|s3):", re.IGNORECASE)
_DEFAULT_SIZE_LIMIT = 10 << 30
_REST_TIMEOUTS = 6  # a store that hung is left alone for this many times its timeout


class StoreFailure(Exception):
    """A request failed. The message may hold a password, so it must not be shown as it is."""


class PrefixStore:
    """Where published prefixes outlive the process. Pass it, or just its location, to a cache.

    Args:
        location: A folder, `valkey://` or `redis://`, or any fsspec URL such as `s3://`.
        size_limit: For a folder: bytes, or text such as "2GiB". By default 10 GiB.
        timeout: Seconds that one request, of up to 16 MiB, may take.
        options: For the Valkey client, or for fsspec.

    Raises:
        TypeError: An argument has the wrong type, or a folder is given `options`.
        ValueError: The location is of no use, or a limit is out of range. A server that is down
            is no error, here or later: it gives misses and one warning.
        ImportError: The URL needs an extra that is not installed.
    """

    def __init__(
        self,
        location: Path,
        *,
        size_limit: int | str | None = None,
        timeout: float = 5.0,
        **options: Any,
    ) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, int | float):
            raise TypeError(f"PrefixStore: timeout is {brief(timeout)} but must be seconds.")
        if not 0 < timeout <= 86400:
            raise ValueError(f"PrefixStore: timeout is {timeout} but must be above 0, up to 86400.")
        self._timeout = timeout
        self._failing: set[str] = set()
        self._resting_until = 0.0
        text = os.fsdecode(path_bytes("PrefixStore", "location", location))
        # Unlike the name, the identity tells apart two stores that differ only in their secrets.
        described = repr([text, size_limit, timeout, options]).encode()
        self._identity = hashlib.sha256(described).hexdigest()
        url = _URL.fullmatch(text)
        if url and url["scheme"].lower() != "file":
            text = f"{url['scheme'].lower()}://{url['rest']}"
            self._secrets = Secrets(text, options)
            self._name = self._secrets.shown
            self._backend = self._remote(text, size_limit, options)
        elif _SERVER_SCHEME.match(text):
            raise ValueError("PrefixStore: location looks like a URL, but lacks the // after its :")
        else:
            self._secrets = Secrets("", {})
            self._name = unquote(url["rest"]) if url else text
            self._backend = self._folder(self._name, size_limit, options)

    def _folder(self, path: str, size_limit: Any, options: dict[str, Any]) -> Backend:
        if options:
            raise TypeError(f"PrefixStore: a folder takes no {', '.join(options)}.")
        if os.path.exists(path) and not os.path.isdir(path):
            raise ValueError(f"PrefixStore: {path} is a file. Name a folder.")
        if size_limit is None:
            return Folder(path, _DEFAULT_SIZE_LIMIT)
        limit = _options.byte_count("size_limit", size_limit, "PrefixStore")
        if limit < 1:
            raise ValueError(f"PrefixStore: size_limit is {size_limit} but must be 1 or more.")
        return Folder(path, limit)

    def _remote(self, url: str, size_limit: Any, options: dict[str, Any]) -> Backend:
        if size_limit is not None:
            raise ValueError(
                f"PrefixStore: size_limit is for folders. Limit {self._name} on its server."
            )
        try:
            if url.partition("://")[0] in SCHEMES:
                return KeyValueServer(url, self._timeout, options)
            return FileSystem(url, options)
        except (TypeError, ValueError) as error:
            if "@" in url and isinstance(error, ValueError):
                # A parser's own message may quote any piece of a login that it has misread.
                reason = "it is no valid URL of a known kind"
            else:
                reason = self._secrets.hide(str(error)).rstrip(".")
        # This is raised outside the handler, so that the original error is not attached to it.
        raise ValueError(
            f"PrefixStore: cannot use {self._name}: {reason}. Check the URL and the options, and "
            "percent-encode any @, /, ? or # in a password."
        )

    def _start(self, request: Callable[[Backend], _T]) -> Callable[[], _T]:
        """Begin a request, and return a function that waits for its result.

        It runs on a daemon thread, as a call that hangs cannot be stopped.
        """
        if time.monotonic() < self._resting_until:
            raise StoreFailure("it did not answer a moment ago")
        future: futures.Future[_T] = futures.Future()

        def work() -> None:
            try:
                future.set_result(request(self._backend))
            except Exception as error:  # each client has errors of its own
                future.set_exception(StoreFailure(f"{type(error).__name__}: {error}"))

        def wait() -> _T:
            done = futures.wait([future], max(deadline - time.monotonic(), 0)).done
            # A client's own timeout shows as an error that comes at the deadline.
            if not done or (future.exception() and time.monotonic() >= deadline):
                self._resting_until = time.monotonic() + _REST_TIMEOUTS * self._timeout
                raise StoreFailure(f"it gave no answer within {self._timeout:g} s")
            return future.result()

        deadline = time.monotonic() + self._timeout
        threading.Thread(target=work, name="kvx prefix store", daemon=True).start()
        return wait

    def _ask(self, request: Callable[[Backend], _T]) -> _T:
        """Run a request, and wait for its result."""
        wait = self._start(request)
        return wait()

    def _report(self, operation: str, failure: str | None) -> None:
        """Note an outcome. There is one warning, until each failed operation has worked again."""
        if failure is None:
            self._failing.discard(operation)
            return
        was_warned = bool(self._failing)
        self._failing.add(operation)
        if not was_warned:
            warnings.warn(
                f"kvx goes on without the prefix store {self._name}: "
                f"{self._secrets.hide(failure).rstrip('.')}.",
                RuntimeWarning,
                stacklevel=5,  # the line that called `match` or `publish`
            )

    def __repr__(self) -> str:
        return f"<kvx.PrefixStore: {self._name}>"
