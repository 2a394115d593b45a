"""Token ids, salts and paths, as the C++ library takes them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any

import numpy as np

from ._core import Array
from ._frameworks import from_dlpack

Path = str | bytes | os.PathLike[str]
Salt = str | bytes | None


def as_python(value: Any) -> Any:
    """Any framework's tensor, on any device, as nested lists. Other values stay as they are."""
    return value.tolist() if hasattr(value, "tolist") else value


def token_ids(operation: str, tokens: Any) -> Array:
    """A row-major int64 copy of a list or of any framework's tensor, which may have one row."""

    def refusal() -> TypeError:
        return TypeError(
            f"{operation}: tokens is {brief(tokens)} but must be the integer ids of one sequence."
        )

    if not isinstance(tokens, np.ndarray):
        tokens = as_python(tokens)
    try:
        ids = np.array(tokens)
    except ValueError:  # its rows differ in length
        raise refusal() from None
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    # An empty list has no type to go by.
    holds_integers = ids.size == 0 or ids.dtype.kind in "iu"
    if ids.ndim != 1 or not holds_integers:
        raise refusal()
    return from_dlpack(np.ascontiguousarray(ids, np.int64))


def salt_bytes(operation: str, salt: Any) -> bytes:
    if salt is None:
        return b""
    if isinstance(salt, str):
        return salt.encode(errors="surrogatepass")
    if isinstance(salt, bytes):
        return salt
    raise TypeError(f"{operation}: salt is {brief(salt)} but must be text or bytes.")


def metadata_text(metadata: Any) -> dict[str, str]:
    """The metadata of `save`."""
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"save: metadata is {brief(metadata)} but must be a dict of text.")
    for entry in (metadata or {}).items():
        if not all(isinstance(text, str) for text in entry):
            raise TypeError(
                f"save: metadata has the entry {brief(entry)}, but its keys and values must be "
                "text. Convert them with str or json.dumps."
            )
        try:
            "".join(entry).encode()
        except UnicodeEncodeError:
            raise ValueError(
                f"save: metadata has the entry {brief(entry)}, which is not valid Unicode. "
                "Convert it with json.dumps."
            ) from None
    return dict(metadata or {})


def path_bytes(operation: str, name: str, path: Any) -> bytes:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{operation}: {name} is {brief(path)} but must be a path.")
    encoded = os.fsencode(path)
    if not encoded or b"\0" in encoded:
        raise ValueError(f"{operation}: {name} is {brief(path)}, which cannot name a file.")
    return os.path.expanduser(encoded)
