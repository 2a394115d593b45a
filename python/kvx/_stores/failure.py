"""How a store's failures become one short warning."""

from __future__ import annotations

import re
import threading
import traceback
from collections.abc import Iterable
from typing import Literal

from .secrets import Secrets

# A store may allow one of these and not another, so each fails and recovers by itself.
Access = Literal["find", "read", "write"]

_MAX_CHARACTERS = 200  # of the store's name, and of the reason
# A client or a server may quote the data that it refused, so a reason ends before any such word.
_DATA = re.compile(
    r"""
    kvxchnk              # the start of a chunk
    | \bb['"] | \\x      # bytes as Python prints them
    | [^\x20-\x7e]       # bytes taken for text
    | [A-Za-z0-9+]{40}   # hexadecimal or base64
    """,
    re.VERBOSE,
)


class StoreFailure(Exception):
    """A request failed. The message may hold a password or a chunk, so only `Reporter` shows it."""

    def __init__(self, access: Access, reason: str, *, lacks_right: bool = False) -> None:
        super().__init__(reason)
        self.access = access
        self.lacks_right = lacks_right


def describe(error: BaseException) -> str:
    """An error as text, without a chunk's path, so that Python sees repeated warnings as one."""
    if isinstance(error, OSError) and error.strerror:
        return f"{type(error).__name__}: {error.strerror}"
    return traceback.format_exception_only(error)[0]


def _shortened(text: str) -> str:
    if len(text) <= _MAX_CHARACTERS:
        return text
    return f"{text[:_MAX_CHARACTERS]}[...]"


def _without_data(reason: str) -> str:
    words = reason.split(maxsplit=_MAX_CHARACTERS)
    for index, word in enumerate(words):
        if _DATA.search(word):
            return " ".join([*words[:index], "[...]"])
    return " ".join(words)


class Reporter:
    """Warns once, and then not until all that failed has worked again."""

    def __init__(self, name: str, secrets: Secrets) -> None:
        self._name = _shortened(name)
        self._secrets = secrets
        self._lock = threading.Lock()
        self._failing: set[Access] = set()
        self._has_lacked_right = False

    def note_success(self, accesses: Iterable[Access]) -> None:
        with self._lock:
            self._failing.difference_update(accesses)

    def note_failure(self, failure: StoreFailure) -> str | None:
        """Returns the warning to give, if one is due."""
        with self._lock:
            # A right may be lacking for only some chunks, so a success does not show it granted.
            if failure.lacks_right and self._has_lacked_right:
                return None
            was_warned = bool(self._failing)
            self._failing.add(failure.access)
            if was_warned:
                return None
            self._has_lacked_right |= failure.lacks_right
        return f"kvx goes on without {self.explain(failure)}"

    def explain(self, failure: StoreFailure) -> str:
        """The end of a sentence, with the store and the reason."""
        # Secrets are hidden first, as one that has been cut would not be found.
        reason = _shortened(_without_data(self._secrets.hide(str(failure))))
        return f"the prefix store {self._name}: {reason.rstrip('.')}."
