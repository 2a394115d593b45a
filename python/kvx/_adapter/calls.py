"""The call of a model that is storing tokens, as the call stack shows it.

A cache is given keys and values, but neither the ids nor the model that they come from. Hooks
would show those, but MLX has none, a transformers cache is made without its model, and a call of
`forward` skips them. Reading the stack works in all these cases, and leaves the model as it is.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any, NamedTuple

from .reader import ModelReader


class Doubt(NamedTuple):
    """Why the keys from one token on must not be shared."""

    position: int
    reason: str
    """A clause that can follow "because"."""


class ModelCall(NamedTuple):
    """One forward pass."""

    reader: ModelReader
    model: Any
    ids: Any
    """[rows, new tokens], which nothing will change, or None if the model got no such ids."""
    marks: Any
    """[rows, new tokens] of numbers for each token's padding, position and so on. None is all 0."""
    other_inputs: Doubt | None
    """The first token whose keys depend on yet another input, such as an image."""


def running_frames() -> Iterator[FrameType]:
    """The running calls, from the innermost on."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_method(frame: FrameType) -> bool:
    """Whether the call has a `self`."""
    return frame.f_code.co_varnames[:1] == ("self",)


def running_methods(names: Collection[str]) -> Iterator[FrameType]:
    """The running calls of methods with these names, from the innermost on."""
    for frame in running_frames():
        if frame.f_code.co_name in names and is_method(frame):
            yield frame


def arguments_of(frame: FrameType) -> dict[str, Any]:
    """A method's arguments that are not None, in their order, and then its further keywords."""
    code = frame.f_code
    variables = frame.f_locals
    count = code.co_argcount + code.co_kwonlyargcount
    arguments = {name: variables.get(name) for name in code.co_varnames[:count]}
    if code.co_flags & inspect.CO_VARKEYWORDS:
        has_star_arguments = bool(code.co_flags & inspect.CO_VARARGS)
        arguments.update(variables.get(code.co_varnames[count + has_star_arguments]) or {})
    return {name: value for name, value in arguments.items() if value is not None}
