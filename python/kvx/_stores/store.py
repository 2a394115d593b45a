"""kvx.PrefixStore: one kind of store, behind a timeout."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import partial
from reprlib import repr as brief
from typing import Any, TypeVar
from urllib.parse import unquote

from .. import _options
from .._arguments import Path, Salt, path_bytes, salt_bytes
from . import readers
from .backend import Backend
from .contents import Contents, StoreEntry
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
_LISTING_TIMEOUTS = 60  # fsspec gives a whole listing as one answer
_MIN_CHECK_SECONDS = 1.0  # even the shortest timeout must leave time to notice a wrong argument


class _Any:
    """The default of `delete`'s arguments. None has a meaning of its own."""

    def __repr__(self) -> str:
        return "<any>"


_ANY: Any = _Any()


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
        ttl: A chunk expires this long after its last use: seconds, a timedelta, or text such as
            "30d". Through fsspec, it counts from the chunk's writing.
        timeout: Seconds to wait for each answer of the store: one file, or up to 16 MiB.
        options: For the Valkey client, or for fsspec.

    Raises:
        TypeError: An argument has the wrong type, or a folder is given `options`.
        ValueError: The location is of no use, or a limit is out of range. A store that cannot
            be used is no error, here or in a cache: it gives misses and one warning.
        ImportError: The URL needs an extra that is not installed.
    """

    def __init__(
        self,
        location: Path,
        *,
        size_limit: int | str | None = None,
        ttl: float | str | timedelta | None = None,
        timeout: float = 5.0,
        **options: Any,
    ) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, int | float):
            raise TypeError(f"PrefixStore: timeout is {brief(timeout)} but must be seconds.")
        if not 0 < timeout <= 86400:
            raise ValueError(f"PrefixStore: timeout is {timeout} but must be above 0, up to 86400.")
        self._timeout = timeout
        self._ttl_ns = (
            None if ttl is None else round(_options.seconds("ttl", ttl, "PrefixStore") * 1e9)
        )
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
        described = repr([place, float(timeout), self._ttl_ns])
        self._identity = hashlib.sha256(described.encode()).hexdigest()
        self._guard = PerProcess(partial(Guard, timeout))
        self._reporter = PerProcess(partial(Reporter, self._name, self._secrets))
        # The names of damaged chunks that the store would not delete. `publish` overwrites them.
        self._damaged: set[str] = set()

    def entries(self) -> list[StoreEntry]:
        """List what the store holds. With a ttl, this first removes what has expired.

        Returns:
            One entry for each model and salt.

        Raises:
            OSError: The store cannot be used.
        """
        with self._contents("entries") as contents:
            return contents.entries(self._ttl_ns)

    def size(self) -> int:
        """Add up the store's chunks. With a ttl, this first removes those that have expired.

        Returns:
            Their bytes.

        Raises:
            OSError: The store cannot be used.
        """
        with self._contents("size") as contents:
            return sum(chunk.size for chunk in contents.chunks(self._ttl_ns))

    def delete(self, *, model_id: str | None = _ANY, salt: Salt = _ANY) -> int:
        """Remove the prefixes of a model, of a salt, or of both together. With neither, all go.

        They also leave this process's caches that have a store. Running sequences keep their
        tokens, and other processes what they have in memory. Chunks of format 1 tell no owner. They
        miss for this model or salt from now on, and a RuntimeWarning says that their bytes remain.

        Args:
            model_id: The model's id. None, alone, stands for the chunks of format 1.
            salt: The salt. None stands for the prefixes that were published without one.

        Returns:
            The bytes that were freed.

        Raises:
            TypeError: `model_id` is not text, or `salt` is not text or bytes.
            OSError: The store cannot be used, so some of the chunks may remain.

        Example:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     kvx.PrefixStore(folder).delete(salt="user-17")
            0
        """
        own_salt = None if salt is _ANY else salt_bytes("delete", salt)
        has_model = model_id is not _ANY and model_id is not None
        own_model = _options.model_id(model_id, "delete") if has_model else None
        old_bytes = 0
        try:
            with self._contents("delete") as contents:
                if has_model or own_salt is not None:
                    freed, old_bytes = contents.delete(own_model, own_salt)
                elif model_id is None:
                    freed = contents.delete_old_format()
                else:
                    freed = contents.delete_all()
        finally:
            readers.forget(own_model, own_salt)
        if old_bytes:
            message = (
                f"The store has {old_bytes:,} bytes in chunks of format 1, which tell no owner. "
                "They now miss for what was deleted, but their bytes remain. To remove them all, "
                "call delete(model_id=None), or run kvx store rm --format-1."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return freed

    @contextlib.contextmanager
    def _contents(self, operation: str) -> Iterator[Contents]:
        """Lend the store's contents. A failure raises OSError, where a match would only warn."""
        patience = _LISTING_TIMEOUTS if isinstance(self._backend, FileSystem) else 1

        def ask(request: Callable[[Backend], Iterable[_T]], access: Access) -> list[_T]:
            return Request(access, partial(request, self._backend), patience * self._timeout).wait()

        try:
            yield Contents(ask)
        except StoreFailure as failure:
            # The reason may hold a password, and the failure stays attached to the error.
            explanation = self._reporter.get().explain(failure)
            failure.args = ()
            raise OSError(f"{operation}: cannot use {explanation}") from None

    def _folder(self, path: str, size_limit: Any, options: dict[str, Any]) -> Folder:
        if options:
            raise TypeError(f"PrefixStore: a folder takes no {', '.join(options)}.")
        if _is_file(path, self._timeout):
            raise ValueError(f"PrefixStore: {path} is a file. Name a folder.")
        if size_limit is None:
            return Folder(path, _DEFAULT_SIZE_LIMIT, self._ttl_ns)
        limit = _options.byte_count("size_limit", size_limit, "PrefixStore")
        if limit < 1:
            raise ValueError(f"PrefixStore: size_limit is {size_limit} but must be 1 or more.")
        return Folder(path, limit, self._ttl_ns)

    def _remote(self, url: str, size_limit: Any, options: dict[str, Any]) -> Backend:
        if size_limit is not None:
            raise ValueError(
                f"PrefixStore: size_limit is for folders. Limit {self._name} on its server."
            )
        try:
            if url.partition("://")[0] in SCHEMES:
                return KeyValueServer(url, self._timeout, self._ttl_ns, options)
            return FileSystem(url, self._ttl_ns, options)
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
