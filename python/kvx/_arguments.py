"""Token ids, salts and paths, as the C++ library takes them."""

from __future__ import annotations

import os
from reprlib import repr as brief
from typing import Any

import numpy as np

from ._core import Array
from ._frameworks import from_dlpack

Path = str | bytes | os.PathLike[str]
Salt = str | bytes | None


def token_ids(operation: str, tokens: Any) -> Array:
    """A row-major int64 copy of a list or of any framework's tensor, which may have one row."""
    plain = (
        tokens if isinstance(tokens, np.ndarray) else getattr(tokens, "tolist", lambda: tokens)()
    )
    try:
        ids = np.array(plain)
    except ValueError:  # rows of unequal length
        ids = np.array(None)
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            f"{operation}: tokens is {brief(plain)} but must be the integer ids of one sequence."
        )
    return from_dlpack(np.ascontiguousarray(ids, np.int64))


def salt_bytes(operation: str, salt: Any) -> bytes:
    if isinstance(salt, str):
        return salt.encode(errors="surrogatepass")
    if not isinstance(salt, bytes | None):
        raise TypeError(f"{operation}: salt is {brief(salt)} but must be text or bytes.")
    return salt or b""


def path_bytes(operation: str, name: str, path: Any) -> bytes:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{operation}: {name} is {brief(path)} but must be a path.")
    encoded = os.fsencode(path)
    if not encoded or b"\0" in encoded:
        raise ValueError(f"{operation}: {name} is {brief(path)}, which cannot name a file.")
    return os.path.expanduser(encoded)
