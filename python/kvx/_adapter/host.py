"""How errors and warnings speak of a host."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Host:
    """A host's names and advice, for the messages that shared code gives."""

    constructor_name: str
    """The function or class through which a user makes a cache."""
    append_name: str
    """The method through which a model stores keys and values."""
    tensors_name: str
    """The framework's word for its tensors."""
    model_advice: str
    """What to pass instead of an object that is not a model."""
    no_layers_advice: str
    """What to do with a model in which kvx can hold no layer."""
    row_count_advice: str
    """What to do when the model's batch has another size than the cache's."""
    interrupted_advice: str
    """How to drop the tokens of a forward pass that did not finish."""
    stale_explanation: str
    """The end of the sentence "These keys were taken before the kvx cache ...", and the fix."""
    dense_refusal_advice: str
    """What to do when an option needs fused attention, and the model does not allow it."""
    dense_warning_advice: str = ""
    """How to avoid dense copies, if a user can."""
    restorable_states: frozenset[str]
    """The kinds of state beside kvx's layers that snapshots and prefixes can carry."""
    warns_once: bool
    """Whether only a cache's first dense copy warns. If not, Python's filters drop the repeats."""


@contextmanager
def explain_missing_extra(module: str, extra: str) -> Iterator[None]:
    """Turn a failed import of a host into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{module} needs {error.name}. Install kvx with its extra: pip install ".[{extra}]"',
            name=error.name,
        ) from error
