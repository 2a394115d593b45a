"""kvx.Sparse: the rule for which blocks a query sees, and its form for the C++ library."""

from __future__ import annotations

from reprlib import repr as brief
from typing import Any

from . import _core, _options

CHOICES = {"anchor": _core.ANCHORS, "retrieval": _core.RETRIEVALS}
DEFAULTS = _core.SPARSE_DEFAULTS


def _parse(name: str, value: Any) -> Any:
    if name not in CHOICES:
        return _options.integer(name, value, "Sparse")
    choices = CHOICES[name]
    if isinstance(value, str):
        word = value.strip().lower().replace("-", "_")
        if word in choices:
            return word
    raise ValueError(f"Sparse: {name} is {brief(value)}. Choose one of {', '.join(choices)}.")


class Sparse:
    """Which blocks a single query sees: the first, the last, and the rest that score best.

    Give it to `Cache`. Given to `attend`, it changes only what it names, for that call.

    Args:
        anchor: What stands for a block's keys: quest (the default), mean, max, fixed or dynamic.
        retrieval: Who shares a choice of blocks: layer, kv_head (the default) or q_head.
        pick_tokens: The budget for the blocks with the best scores; 3008 by default.
        init_tokens: The budget for the first blocks; 64 by default.
        local_tokens: The budget for the last full blocks; 1024 by default. The unfinished block is
            always seen.
        anchor_samples: The keys in a fixed or dynamic anchor; 4 by default.
        layer_step, layer_offset: Only layers where layer % layer_step == layer_offset choose; by
            default all. The others reuse a choice.
        token_step: Layers choose on every token_step-th token, and reuse the choice in between.

    Raises:
        TypeError: A count is no integer. The call that takes the `Sparse` checks its range.
        ValueError: `anchor` or `retrieval` is unknown.

    Example:
        >>> sparse = kvx.Sparse(pick_tokens=32, init_tokens=16, local_tokens=16)
        >>> seq = kvx.Cache(layers=1, kv_heads=2, head_dim=64, sparse=sparse).sequence()
        >>> k = v = np.ones((1600, 2, 64), np.float32)
        >>> seq.append(0, k, v)
        >>> out = seq.attend(0, k[-1:])
        >>> seq.chosen_blocks(0).shape  # each KV head saw 4 of the 100 blocks
        (2, 4)
    """

    __slots__ = ("_given",)
    anchor: str
    retrieval: str
    pick_tokens: int
    init_tokens: int
    local_tokens: int
    anchor_samples: int
    layer_step: int
    token_step: int
    layer_offset: int

    def __init__(
        self,
        anchor: str | None = None,
        retrieval: str | None = None,
        pick_tokens: int | None = None,
        init_tokens: int | None = None,
        local_tokens: int | None = None,
        anchor_samples: int | None = None,
        layer_step: int | None = None,
        token_step: int | None = None,
        layer_offset: int | None = None,
    ) -> None:
        arguments = locals()
        # Only what was given is kept, since a Sparse for one call changes only what it names.
        self._given = {
            name: _parse(name, arguments[name]) for name in DEFAULTS if arguments[name] is not None
        }

    def __getattr__(self, name: str) -> Any:
        if name not in DEFAULTS:
            raise AttributeError(f"Sparse has no {name}. It has {', '.join(DEFAULTS)}.")
        return self._given.get(name, DEFAULTS[name])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sparse) and self._given == other._given

    def __hash__(self) -> int:
        return hash(tuple(self._given.items()))

    def __repr__(self) -> str:
        return f"kvx.Sparse({', '.join(f'{name}={x!r}' for name, x in self._given.items())})"


def checked(operation: str, sparse: Any) -> Sparse | None:
    """A `sparse=` argument as a Sparse, or as None for dense attention."""
    if sparse is None or sparse is False:
        return None
    if sparse is True:
        return Sparse()
    if isinstance(sparse, Sparse):
        return sparse
    raise TypeError(f"{operation}: sparse is {brief(sparse)} but must be a kvx.Sparse, or False.")


def native_options(sparse: Sparse) -> _core.SparseOptions:
    return _core.SparseOptions(**(DEFAULTS | sparse._given))


def native_override(of_cache: Sparse | None, argument: Any) -> _core.SparseOptions | bool:
    """The cache's options, changed by the `sparse=` of one `attend`. False means dense."""
    of_call = checked("attend", argument)
    if of_call is None:
        return False
    settings = DEFAULTS if of_cache is None else DEFAULTS | of_cache._given
    return _core.SparseOptions(**(settings | of_call._given))
