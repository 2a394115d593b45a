"""Finds the modules that assign to their own weights in every forward pass, as Gemma 3n's do.

Elsewhere a new array means that the weights have changed. In these modules it means nothing, and
only their values can tell.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

# A module is a dict, which cannot be hashed, so its id stands for it while it lives.
_module_ids: set[int] = set()


def is_rewritten(module: Any) -> bool:
    """Whether a forward pass was seen to replace one of the module's own weights."""
    return id(module) in _module_ids


@contextmanager
def noting_rewrites(model: Any) -> Iterator[None]:
    """Note which modules get new weights from the forward passes in this block."""
    before = [(module, dict(module)) for module in model.modules()]
    yield
    for module, entries in before:
        if not is_rewritten(module) and _has_new_weight(module, entries):
            _module_ids.add(id(module))
            weakref.finalize(module, _module_ids.discard, id(module))


def _has_new_weight(module: Any, former_entries: dict[str, Any]) -> bool:
    return any(
        isinstance(entry, mx.array) and not name.startswith("_") and module.get(name) is not entry
        for name, entry in former_entries.items()
    )
