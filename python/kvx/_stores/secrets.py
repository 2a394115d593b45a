"""Keeps a store's passwords out of messages."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

_SECRET_NAME = re.compile("pass|secret|token|key|credential|sig|auth|connection_string", re.I)


def _secret_values(name: str, value: Any) -> Iterator[str]:
    """The text in a value, or in nested dictionaries, whose name suggests a secret."""
    if isinstance(value, dict):
        for inner_name, entry in value.items():
            yield from _secret_values(f"{name} {inner_name}", entry)
    elif isinstance(value, str | bytes) and _SECRET_NAME.search(name):
        yield value if isinstance(value, str) else value.decode(errors="replace")


def _quoted_forms(secret: str) -> set[str]:
    """How a client's message may quote a secret: whole or cut at a delimiter, decoded or not."""
    pieces = [piece for piece in re.split(r"[][:/?#@\\]", secret) if len(piece) > 2]
    forms = {secret, *pieces}
    return forms | {unquote(form) for form in forms}


class Secrets:
    """The passwords and keys in a store's URL and options.

    The URL is read more loosely than a parser would, as a password may hold the characters that
    would end it.

    Attributes:
        shown: The URL without its login and its query.
    """

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        scheme, _, rest = url.partition("://")
        login, _, address = rest.rpartition("@")
        if re.search(r"\?\w+=", login):  # that @ may be in the query, so nothing is safe to show
            login = rest
            address = ""
        hidden_login = "***@" if login else ""
        without_query = re.split("[?#]", address)[0]
        self.shown = f"{scheme}://{hidden_login}{without_query}"

        password = login.partition(":")[2] or login
        secrets = [password, *_secret_values("", options)]
        for name, value in re.findall(r"[?&]([^=&]*)=([^&]*)", rest):
            secrets += _secret_values(name, value)
        forms = {form for secret in secrets if secret for form in _quoted_forms(secret)}
        self._longest_first = sorted(forms, key=len, reverse=True)

    def hide(self, message: str) -> str:
        if not self._longest_first:
            return message
        pattern = "|".join(map(re.escape, self._longest_first))
        return re.sub(pattern, "***", message, flags=re.IGNORECASE)
