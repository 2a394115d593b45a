"""Finds the model behind a call. transformers gives a cache, or a mask function, only a config."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from .._adapter.calls import is_method, running_frames


def running_model() -> Any:
    """The innermost model that has a method on the stack, or None."""
    for frame in filter(is_method, running_frames()):
        owner = frame.f_locals.get("self")
        if isinstance(owner, PreTrainedModel):
            return owner
    return None


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def model_classes(config: Any) -> list[Any]:
    """The imported model classes that take this kind of config, or one that it derives from."""
    classes = list(_subclasses(PreTrainedModel))
    for config_class in type(config).__mro__:
        if config_class is PreTrainedConfig:
            break
        if found := [cls for cls in classes if cls.config_class is config_class]:
            return found
    return []


def _takes_cache(model_class: Any) -> bool:
    parameters = inspect.signature(model_class.forward).parameters
    return "cache" in parameters or "past_key_values" in parameters


def why_no_cache(config: Any) -> str | None:
    """Why the config's model would ignore or reject kvx's cache, as words after its name."""
    # Only transformers' own models are sure to call a cache by its usual names.
    classes = [x for x in model_classes(config) if x.__module__.startswith("transformers.")]
    generators = [cls for cls in classes if hasattr(cls, "_supports_default_dynamic_cache")]
    if not generators:
        return None
    if not any(cls._supports_default_dynamic_cache() for cls in generators):
        return "keeps its past in a state of its own kind, which kvx does not hold"
    if not any(_takes_cache(cls) for cls in classes):
        return "takes no cache"
    return None
