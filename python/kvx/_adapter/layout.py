"""What a model stores in its cache."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from .host import Host


class LayerSpec(NamedTuple):
    """One attention layer whose keys and values kvx holds."""

    model_index: int
    """The layer's index in the host's list, which also has the layers that kvx does not hold."""
    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None
    """The model's own sliding window. It counts the query's token."""

    def visible_past(self, length: int) -> int:
        """How many of `length` stored tokens the host's own cache shows beside new tokens."""
        if self.window:
            return min(length, self.window - 1)
        return length


@dataclass(frozen=True, kw_only=True)
class ModelLayout:
    """All that kvx needs to know of a model to make its cache.

    Everywhere in the adapters, a `layer` is an index into `layers`.
    """

    layers: tuple[LayerSpec, ...]
    dtype: str | tuple[str, ...]
    """The dtype of the model's keys, or one for each layer. It is the default format."""
    device: str
    """The default device."""
    other_states: frozenset[str]
    """The names of the states that stay with the host, such as recurrent layers."""
    context_length: int | None = None
    """The positions that the model was trained for."""


def refuse_model_without_attention(
    host: Host, operation: str, model_name: str, layer_kinds: Iterable[str]
) -> NoReturn:
    """Raise the ValueError for a model in which kvx can hold no layer."""
    kinds = ", ".join(sorted(set(layer_kinds)))
    raise ValueError(
        f"{operation}: {model_name} has only {kinds} layers, which kvx does not hold. "
        f"{host.no_layers_advice}"
    )


def why_states_are_lost(host: Host, other_states: Iterable[str]) -> str | None:
    """What of a model's state a snapshot or a prefix would miss, as a clause."""
    lost = ", ".join(sorted(set(other_states) - host.restorable_states))
    return f"this model also has {lost} states, which kvx does not hold" if lost else None


def check_states_can_be_kept(host: Host, operation: str, other_states: Iterable[str]) -> None:
    """Raise ValueError if a snapshot or a prefix would miss a part of the model's state."""
    if reason := why_states_are_lost(host, other_states):
        raise ValueError(f"{operation}: {reason}, so its cache cannot be stored or shared.")
