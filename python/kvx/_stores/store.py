"""kvx.PrefixStore: one kind of store, behind a timeout."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from reprlib import repr as brief
from typing import Any, TypeVar
from urllib.parse import unquote

from .. import _options
from .._arguments import Path, path_bytes
from .backend import Backend
from .failure import Access, Reporter, StoreFailure
from .file_system import FileSystem
from .folder import Folder
from .key_value import SCHEMES, KeyValueServer
from .per_process import PerProcess
from .secrets import Secrets
from .timeouts import Guard, Request

_T = TypeVar("_T")

_URL = re.compile(r"\s*(?P<scheme>[a-zA-Z][\w+.:-]*)://(?P<rest>.*?)\s*", re.DOTALL)
_SERVER_SCHEME = re.compile(rf"({'|'.join(SCHEMES)}|s3):", re.IGNORECASE)
_DEFAULT_SIZE_LIMIT = 10 << 30
_MIN_CHECK_SECONDS = 1.0  # even the shortest timeout must leave time to notice a wrong argument


def _is_file(path: str, timeout: float) -> bool:
    """Whether something other than a folder is there. A mount that hangs is a miss, later."""

    def look() -> list[bool]:
        return [os.path.exists(path) and not os.path.isdir(path)]

    try:
        return any(Request("find", look, max(timeout, _MIN_CHECK_SECONDS)).wait())
    except StoreFailure:
        return False


class PrefixStore:
    """Where published prefixes outlive the process. Pass it, or just its location, to a cache.

    Args:
        location: A folder, `valkey://` or `redis://`, or any fsspec URL such as `s3://`.
        size_limit: For a folder: bytes, or text such as "2GiB". By default 10 GiB. A folder also
            leaves a tenth of its disk free, or 1 GiB if that is less.
        timeout: Seconds to wait for each answer of the store: one file, or up to 16 MiB.
        options: For the Valkey client, or for fsspec.

    Raises:
        TypeError: An argument has the wrong type, or a folder is given `options`.
        ValueError: The location is of no use, or a limit is out of range. A store that cannot
            be used is no error, here or later: it gives misses and one warning.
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
        text = os.fsdecode(path_bytes("PrefixStore", "location", location))
        url = _URL.fullmatch(text)
        if url and url["scheme"].lower() != "file":
            text = f"{url['scheme'].lower()}://{url['rest']}"
            self._secrets = Secrets(text, options)
            self._name = self._secrets.shown
            self._backend = self._remote(text, size_limit, options)
            place: object = [text.rstrip("/"), sorted(options.items())]
        elif _SERVER_SCHEME.match(text):
            raise ValueError("PrefixStore: location looks like a URL, but lacks the // after its :")
        else:
            self._secrets = Secrets("", {})
            self._name = unquote(url["rest"]) if url else text
            folder = self._folder(self._name, size_limit, options)
            self._backend = folder
            place = folder.description()
        # Unlike the name, the identity tells apart two stores that differ only in their secrets.
        self._identity = hashlib.sha256(repr([place, float(timeout)]).encode()).hexdigest()
        self._guard = PerProcess(partial(Guard, timeout))
        self._reporter = PerProcess(partial(Reporter, self._name, self._secrets))
        # The digests of damaged chunks that the store would not delete. `publish` overwrites them.
        self._damaged: set[bytes] = set()

    def _folder(self, path: str, size_limit: Any, options: dict[str, Any]) -> Folder:
        if options:
            raise TypeError(f"PrefixStore: a folder takes no {', '.join(options)}.")
        if _is_file(path, self._timeout):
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

    def _start(
        self, request: Callable[[Backend], Iterable[_T]], access: Access = "find"
    ) -> Callable[[], list[_T]]:
        """Begin a request, and return a function that waits for its answers."""
        return self._guard.get().start(access, partial(request, self._backend))

    def _ask(self, request: Callable[[Backend], Iterable[_T]], access: Access) -> list[_T]:
        """Run a request, and wait for its answers."""
        wait = self._start(request, access)
        return wait()

    def __repr__(self) -> str:
        return f"<kvx.PrefixStore: {self._name}>"
