"""What the adapters share for snapshots and prefixes."""

from __future__ import annotations

import hashlib
import json
import math
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from . import _core
from ._arguments import Path, Salt, token_ids
from ._cache import Cache
from ._sequence import Sequence
from ._snapshot import inspect
from ._stores.store import PrefixStore

_T = TypeVar("_T")

# Beside RoPE, the settings that change keys while the weights stay the same.
_SETTING = re.compile(
    r"model_type|\w*norm_eps(ilon)?|hidden_act|attn_logit_softcapping|query_pre_attn_scalar"
    r"|\w+_multiplier"
)
# transformers' names for what mlx-lm, and older configs, call otherwise.
_SAME_SETTING = {"type": "rope_type", "sliding_attention.rope_theta": "rope_local_base_freq"}


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """In the same words for either framework's config, without what is at its default."""
    found: dict[str, Any] = {}

    def add(name: str, value: Any) -> None:
        if isinstance(value, Mapping):
            for inner, entry in value.items():
                add(f"{name}.{inner}" if name.endswith("_attention") else inner, entry)
        elif not (value is None or value is False or value == "default"):
            name = name.removeprefix("full_attention.")
            is_number = isinstance(value, int | float)
            found[_SAME_SETTING.get(name, name)] = float(value) if is_number else value

    for name, value in config.items():
        if "rope" in name or "rotary" in name:
            add(name, value)
    if found.get("partial_rotary_factor") == 1:
        del found["partial_rotary_factor"]
    if found.get("rope_type") in ("dynamic", "longrope", "su", "yarn"):
        add("max_position_embeddings", config.get("max_position_embeddings"))
    return found


def derive_model_id(
    config: Mapping[str, Any], weights: Iterable[tuple[str, Any]], adapters: list[Any]
) -> str:
    """It reads every weight, each time: no cheaper test sees all changes in place."""
    prints = []
    for name, weight in weights:
        if not name.startswith("lm_head."):  # it has no part in the keys, and may be tied or not
            short = name.removeprefix("model.").removeprefix("transformer.")
            prints.append((short, tuple(weight.shape), _core.fingerprint(weight)))
    # mlx-lm's configs leave out the usual activation.
    settings = _rope(config) | {
        name: x
        for name, x in config.items()
        if _SETTING.fullmatch(name) and x not in (None, "silu")
    }
    for name, value in settings.items():
        settings[name] = float(value) if isinstance(value, int) else value
    described = json.dumps([settings, sorted(prints), adapters], sort_keys=True, default=str)
    return f"{config.get('model_type')}-{hashlib.sha256(described.encode()).hexdigest()[:32]}"


def steady_length(config: Mapping[str, Any]) -> float:
    """Past some length, these kinds of RoPE rotate even the first keys differently."""
    rope = _rope(config)
    most: float = rope.get("max_position_embeddings", math.inf)
    if rope.get("rope_type") in ("longrope", "su"):
        name = "original_max_position_embeddings"
        return rope.get(name) or config.get(name) or most
    return most if rope.get("rope_type") == "dynamic" else math.inf


class Lineage(NamedTuple):
    """What `match` leaves on a cache for `publish`."""

    salt: Salt
    # How many tokens may be shared. With RoPE that rescales, only a prompt below its threshold.
    most_tokens: int

    @classmethod
    def of(cls, config: Mapping[str, Any], prompt: Any, salt: Salt) -> Lineage:
        steady, count = steady_length(config), token_ids("match", prompt).shape[0]
        return cls(salt, sys.maxsize if steady == math.inf else count * (count <= steady))

    def match(self, cache: Cache, tokens: Any) -> Sequence:
        ids = token_ids("match", tokens)
        count = ids.shape[0]
        if count > self.most_tokens:
            return cache.sequence()
        # One more token lets the prompt's last block match, and the model then needs only its end.
        sequence = cache.match(np.append(ids, 0), salt=self.salt)
        try:
            sequence.truncate(min(len(sequence), max(count - 1, 0)))
        except ValueError:  # a window has no token to spare
            return cache.match(ids, salt=self.salt)
        return sequence


def publish(lineage: Lineage | None, sequences: list[Sequence], tokens: Any) -> None:
    if lineage is None:
        raise ValueError("publish: the cache must come from match(model, tokens).")
    sequence = _only("publish", sequences)
    sequence.publish(_fed("publish", sequence, tokens)[: lineage.most_tokens], salt=lineage.salt)


def save(sequences: list[Sequence], path: Path, tokens: Any, model_id: str | None) -> None:
    sequence = _only("save", sequences)
    sequence._save(path, None if tokens is None else _fed("save", sequence, tokens), model_id)


def _only(operation: str, sequences: list[Sequence]) -> Sequence:
    if len(sequences) != 1:
        raise ValueError(
            f"{operation}: the cache holds {len(sequences)} sequences, but must hold one. "
            "Run the model on a single prompt, or select one row first."
        )
    return sequences[0]


def _fed(operation: str, sequence: Sequence, tokens: Any) -> Any:
    """Generation returns one token more than it has fed to the model."""
    ids = np.asarray(token_ids(operation, tokens))
    return ids[:-1] if len(ids) == len(sequence) + 1 else ids


def with_saved_formats(path: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Unless the caller has chosen formats."""
    if any(options.get(name) for name in ("format", "key_format", "value_format")):
        return options
    metadata = inspect(path, verify=False).metadata
    saved = {name: metadata.get(name) for name in ("key_format", "value_format")}
    if counts := set(metadata.get("exact_tokens", "none").split(",")) - {"none"}:
        exact = [int(x) if x.isdecimal() and len(x) < 9 else 0 for x in min(counts).split()]
        options = {"exact_tokens": (*exact, 0, 0)[:2]} | options
    elif "int4" in f"{saved}":
        options = {"exact_tokens": (0, 0)} | options
    return options | {name: x.split(",") if x and "," in x else x for name, x in saved.items()}


def refuse_other_states(operation: str, kinds: set[str]) -> None:
    if kinds:
        raise ValueError(
            f"{operation}: this model also has {', '.join(sorted(kinds))} states, which kvx does "
            "not hold, so its cache cannot be stored or shared."
        )


def options_key(options: dict[str, Any]) -> str:
    def plain(option: Any) -> Any:
        """With lists for arrays, whose own text leaves out digits."""
        if isinstance(option, PrefixStore):
            return option._identity
        if isinstance(option, list | tuple):
            return [plain(x) for x in option]
        return option.tolist() if hasattr(option, "tolist") else option

    return repr([(name, plain(options[name])) for name in sorted(options)])


class PerModel(Generic[_T]):
    """Keeps one value for each model and options, for as long as the model lives."""

    def __init__(self) -> None:
        self._models: dict[int, dict[str, tuple[Any, _T]]] = {}

    def find(self, model: Any, key: str, version: Any, make: Callable[[], _T]) -> _T:
        """A value for another `version` is replaced."""
        if id(model) not in self._models:
            self._models[id(model)] = {}
            weakref.finalize(model, self._models.pop, id(model), None)
        values = self._models[id(model)]
        if key not in values or values[key][0] != version:
            values[key] = version, make()
        return values[key][1]
