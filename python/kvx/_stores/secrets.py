"""Keeps a store's passwords out of messages."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

_SECRET_NAME = re.compile("pass|secret|token|key|credential|sig|auth|connection_string", re.I)


def _strings(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for inner, entry in value.items():
            yield from _strings(f"{name} {inner}", entry)
    elif isinstance(value, str | bytes) and _SECRET_NAME.search(name):
        yield value if isinstance(value, str) else value.decode(errors="replace")


class Secrets:
    """It reads the URL loosely, as a password may hold the characters that would end it."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        scheme, _, rest = url.partition("://")
        login, _, place = rest.rpartition("@")
        if re.search(r"\?\w+=", login):  # that @ may be in the query
            login, place = rest, ""
        self.shown = f"{scheme}://{'***@' if login else ''}{re.split('[?#]', place)[0]}"
        words = [login.partition(":")[2] or login, *_strings("", options)]
        for name, value in re.findall(r"[?&]([^=&]*)=([^&]*)", rest):
            words += _strings(name, value)
        words += [
            part for word in words for part in re.split(r"[][:/?#@\\]", word) if len(part) > 2
        ]
        words += [unquote(word) for word in words]
        longest_first = sorted({word for word in words if word}, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)", re.I)

    def hide(self, message: str) -> str:
        return self._pattern.sub("***", message)
