"""Errors that a command prints without a traceback."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


class UserError(Exception):
    """Something that the user can fix."""


@contextlib.contextmanager
def as_user_errors(*kinds: type[Exception]) -> Iterator[None]:
    """For a block in which errors of these kinds, such as a refused option, are the user's."""
    try:
        yield
    except kinds as error:
        raise UserError(str(error)) from None
