"""Decides whether a model can run under attn_implementation="kvx", and what it gets if not.

transformers lets any model ask for a registered name, even one that never calls the function
behind it. Such a model would get SDPA's masks for its own code, and attend to the future.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from ._models import model_classes, running_model

NAME = "kvx"

# In some supported release, these models look the name up in a table as they are built.
_MODELS_WITH_A_TABLE = ("bark", "deepseek_ocr2", "falcon", "git", "gpt_neo", "sam", "unlimited_ocr")

# The configs that keep NAME, by their ids, because a config cannot be hashed.
_accepted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _Substitute(NamedTuple):
    """The implementation that a model gets instead of kvx's."""

    name: str
    reason: str


def _words_of(function: Any) -> set[str]:
    """The names, strings and keywords in a function. Its source may not be there to read."""
    code = function.__code__
    words = set(code.co_names)
    for constant in code.co_consts:
        entries = constant if isinstance(constant, tuple | frozenset) else (constant,)
        words.update(entry for entry in entries if isinstance(entry, str))
    return words


def module_classes(model_class: type) -> Iterator[type]:
    """The torch modules in the files that define a model class and its bases."""
    for base in model_class.__mro__:
        if base is PreTrainedModel or not issubclass(base, PreTrainedModel):
            continue
        for value in getattr(sys.modules.get(base.__module__), "__dict__", {}).values():
            is_module_class = isinstance(value, type) and issubclass(value, torch.nn.Module)
            if is_module_class and value is not PreTrainedModel:
                yield value


@functools.cache
def _substitute_for(model_class: Any) -> _Substitute | None:
    classes = set(module_classes(model_class))
    members = [member for cls in classes for member in vars(cls).values()]
    methods = [_words_of(inspect.unwrap(x)) for x in members if inspect.isfunction(x)]
    callers = [words for words in methods if "ALL_ATTENTION_FUNCTIONS" in words]

    # A model with no attention classes wraps other models, each of which is judged by itself.
    if not callers and any("Attention" in cls.__name__ for cls in classes):
        return _Substitute("eager", "it has attention code of its own")
    if model_class._supports_sdpa:
        if any({"_attn_implementation", "sdpa"} <= words for words in methods):
            return _Substitute("sdpa", "its code makes SDPA's masks only under the name 'sdpa'")
        return None
    # kvx's function is SDPA with a soft cap and sink logits. A model that lacks SDPA only for those
    # passes them on, and has some other implementation that is not eager.
    passes_extras = any(words & {"softcap", "s_aux"} for words in callers)
    if passes_extras and (model_class._supports_flash_attn or model_class._supports_flex_attn):
        return None
    return _Substitute("eager", "it works only with its eager attention")


def _substitute_for_config(config: Any) -> _Substitute | None:
    model = running_model()
    if model is not None and model.config is config:
        return _substitute_for(model.__class__)
    substitutes = [_substitute_for(cls) for cls in model_classes(config)]
    return substitutes[0] if substitutes and all(substitutes) else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def settle(config: Any) -> str:
    """The implementation to use for a config that asks for kvx's. Any other is written to it."""
    if id(config) in _accepted:
        return NAME
    substitute = _substitute_for_config(config)
    if substitute is None:
        _accepted[id(config)] = config
        return NAME
    warnings.warn(
        f"kvx gives {config.model_type or 'this model'} {substitute.name!r} attention instead of "
        f"its own, because {substitute.reason}. Leave out attn_implementation.",
        RuntimeWarning,
        stacklevel=2,
    )
    # The public setter would also change the sub-configs, which belong to other models.
    config._attn_implementation_internal = substitute.name
    return substitute.name


def implementation_that_fuses() -> str | None:
    """The name under which the running model would need no dense copies, if there is one."""
    model = running_model()
    return None if model is None else _fusing_name(model)


def choose_fusing_implementation(model: Any) -> None:
    """Switch a decoder from its eager attention to one that gives the same results, and fuses."""
    decoder = model.get_decoder()
    if not isinstance(decoder, PreTrainedModel) or decoder.config._attn_implementation != "eager":
        return
    if name := _fusing_name(decoder):
        # The public setter would also change the sub-configs, which belong to other models.
        decoder.config._attn_implementation_internal = name


def _fusing_name(model: Any) -> str | None:
    if model.config._attn_implementation in ("sdpa", NAME):
        return None
    substitute = _substitute_for(model.__class__)
    name = NAME if substitute is None else substitute.name
    return None if name == "eager" else name


def add_name_to_tables() -> None:
    """Let the models with a table of attention classes be built, so that `settle` can act."""
    for model in _MODELS_WITH_A_TABLE:
        with suppress(ImportError):
            module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
            for name, table in vars(module).items():
                if name.endswith("_ATTENTION_CLASSES"):
                    table.setdefault(NAME, table["eager"])
