"""kvx.Sparse: the rule for which tokens a query sees, and its form for the C++ library."""

from __future__ import annotations

from numbers import Real
from reprlib import repr as brief
from typing import Any

from . import _core, _options

CHOICES = {"anchor": _core.ANCHORS, "retrieval": _core.RETRIEVALS}
DEFAULTS = _core.SPARSE_DEFAULTS


def _parse(name: str, value: Any) -> Any:
    if name == "threshold":
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"Sparse: threshold is {brief(value)} but must be a number, as 0.8 is.")
        try:
            return float(value)
        except OverflowError:
            raise ValueError(
                f"Sparse: threshold is {brief(value)}, far beyond any limit."
            ) from None
    if name not in CHOICES:
        return _options.integer(name, value, "Sparse")
    choices = CHOICES[name]
    if isinstance(value, str):
        word = value.strip().lower().replace("-", "_")
        if word in choices:
            return word
    raise ValueError(f"Sparse: {name} is {brief(value)}. Choose one of {', '.join(choices)}.")


def _with_defaults(given: dict[str, Any]) -> dict[str, Any]:
    return (_core.SKETCH_DEFAULTS if given.get("anchor") == "sketch" else DEFAULTS) | given


class Sparse:
    """Which tokens a single query sees: the first, the last, and the rest that matter most.

    Give it to `Cache`. Given to `attend`, it changes only what it names, for that call.

    `anchor="sketch"` estimates every token's weight from a 2-bit copy of its key, and stays close
    to dense attention. It needs a cache on the CPU. A head that picks too many tokens runs dense
    for some steps, so a result also depends on the steps before it. The other anchors choose a
    fixed number of whole blocks, which is faster and can miss what a model wants to recall.

    Args:
        anchor: What stands for the keys: sketch, quest (the default), mean, max, fixed or dynamic.
        threshold: The sketch picks the tokens whose estimated weight is over threshold / length;
            0.8 by default. A lower one reads more, and 0 reads all.
        pick_tokens: The budget for the blocks with the best scores; 3008 by default. With the
            sketch, it is how many tokens a KV head picks at least; 32 by default.
        init_tokens: The budget for the first blocks; 64 by default, or 4 with the sketch.
        local_tokens: The budget for the last full blocks; 1024 by default, or 32 with the sketch.
            The unfinished block is always seen.
        retrieval: Who shares a choice of blocks: layer, kv_head (the default) or q_head. The sketch
            takes neither this nor the arguments below.
        anchor_samples: The keys in a fixed or dynamic anchor; 4 by default.
        layer_step, layer_offset: Only layers where layer % layer_step == layer_offset choose; by
            default all. The others reuse a choice.
        token_step: Layers choose on every token_step-th token, and reuse the choice in between.

    Raises:
        TypeError: A count is no integer, or `threshold` no number. The call that takes the
            `Sparse` checks their range.
        ValueError: `anchor` or `retrieval` is unknown.

    Example:
        >>> sparse = kvx.Sparse(anchor="sketch")
        >>> seq = kvx.Cache(layers=1, kv_heads=1, head_dim=64, sparse=sparse).sequence()
        >>> k, v = np.random.default_rng(0).standard_normal((2, 6400, 1, 64), np.float32)
        >>> seq.append(0, k, v)
        >>> out = seq.attend(0, 4 * k[1000:1001])
        >>> np.asarray(seq.tokens_read(0)).tolist()  # the first and the last 64, and the best 32
        [160]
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
    threshold: float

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
        threshold: float | None = None,
    ) -> None:
        arguments = locals()
        # Only what was given is kept, since a Sparse for one call changes only what it names.
        self._given = {
            name: _parse(name, arguments[name]) for name in DEFAULTS if arguments[name] is not None
        }

    def __getattr__(self, name: str) -> Any:
        if name not in DEFAULTS:
            raise AttributeError(f"Sparse has no {name}. It has {', '.join(DEFAULTS)}.")
        return _with_defaults(self._given)[name]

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


def _native(operation: str, given: dict[str, Any]) -> _core.SparseOptions:
    settings = _with_defaults(given)
    if "threshold" in given and settings["anchor"] != "sketch":
        raise ValueError(
            f"{operation}: threshold is {given['threshold']}, but only the anchor 'sketch' has "
            "one. Use that anchor, or set pick_tokens instead."
        )
    return _core.SparseOptions(**settings)


def native_options(sparse: Sparse) -> _core.SparseOptions:
    return _native("Cache", sparse._given)


def native_override(of_cache: Sparse | None, argument: Any) -> _core.SparseOptions | bool:
    """The cache's options, changed by the `sparse=` of one `attend`. False means dense."""
    of_call = checked("attend", argument)
    if of_call is None:
        return False
    return _native("attend", ({} if of_cache is None else of_cache._given) | of_call._given)


def is_sketch(sparse: Sparse | None) -> bool:
    return sparse is not None and sparse.anchor == "sketch"
