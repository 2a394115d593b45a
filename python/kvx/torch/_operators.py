"""Defining operators, and bringing arguments into the form that they take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.fx.experimental.symbolic_shapes import has_static_value

from .._tracing import is_exporting, real_tensor, refuse_in_export

Kernel = Callable[..., Any]

# torch.library.custom_op would be simpler, but its wrappers cost over 100 µs a call.
_LIBRARY = torch.library.Library("kvx", "FRAGMENT")  # type: ignore[no-untyped-call]
# A replayed CUDA graph would skip the work that a call does on the host.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)

# Every call on a cache claims to write this, so torch.compile neither drops nor reorders any. One
# tensor serves all, as a batch and its sequences, or two forks, depend on each other.
_ORDER = real_tensor(0)


def returns_nothing(*_: Any, **__: Any) -> None:
    """The fake kernel of an operator that has no result."""


def define(
    name: str, signature: str, kernel: Kernel, fake: Kernel = returns_nothing, *tags: Any
) -> Any:
    """Make `torch.ops.kvx.<name>`, where the name may end with a dot and an overload.

    No argument should have a default. torch passes such by keyword, at about a microsecond each.
    """
    _LIBRARY.define(name + signature, tags=(*_TAGS, *tags))  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"kvx::{name}", fake, lib=_LIBRARY)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.kvx, packet), overload or "default")


class CacheOperator:
    """An operator that reads or changes a cache, which torch cannot see.

    It has two overloads. An exported program may not write a constant such as `_ORDER`, so there
    the operator has an effect instead. With an effect, torch.compile could not cache its work.
    """

    def __init__(
        self, name: str, arguments: str, result: str, kernel: Kernel, fake: Kernel = returns_nothing
    ) -> None:
        self._compiled = define(
            name,
            f"(Tensor(a!) order, {arguments}) -> {result}",
            lambda _, *values: kernel(*values),
            lambda _, *values: fake(*values),
        )
        # The handle is a constant there. Without this tag, torch would compute the result once.
        varies = torch.Tag.nondeterministic_seeded
        signature = f"({arguments}) -> {result}"
        self._exported = define(f"{name}.exported", signature, kernel, fake, varies)
        _register_effectful_op(self._exported, _EffectType.ORDERED)

    def __call__(self, *arguments: Any) -> Any:
        if is_exporting():
            return self._exported(*arguments)
        return self._compiled(_ORDER, *arguments)


def count_operator(name: str, arguments: str, count: Callable[..., int]) -> Callable[..., int]:
    """An operator whose result is a count that is known only as the graph runs."""
    like: dict[str, Any] = {"dtype": torch.int64, "device": "cpu"}
    operator = CacheOperator(
        name,
        arguments,
        "Tensor",
        lambda *values: torch.scalar_tensor(count(*values), **like),
        lambda *_: torch.empty((), **like),
    )

    def call(*values: Any) -> int:
        result: int = operator(*values).item()
        torch._check(result >= 0)  # type: ignore[no-untyped-call]
        return result

    return call


def are_tensors(*values: Any) -> bool:
    """Whether each value is torch's tensor, or None."""
    return all(x is None or isinstance(x, torch.Tensor) for x in values)


def detached(x: Any) -> Any:
    """kvx computes no gradients, so its results need none, as outside a graph."""
    return x.detach() if x is not None and x.requires_grad else x


def index_tensor(indices: Any) -> Any:
    """Integers in lists, or in numpy's array, as a tensor."""
    if indices is None or isinstance(indices, torch.Tensor):
        return indices
    if isinstance(indices, (list, tuple, range)):
        # An empty list has no type to go by.
        return torch.tensor(list(indices), dtype=None if indices else torch.int64, device="cpu")
    return torch.as_tensor(indices, device="cpu")


def integer(value: Any) -> Any:
    """An integer that may come as a tensor, as numpy's do under torch.compile."""
    if value is None or isinstance(value, (int, torch.SymInt)):
        return value
    return value.item() if hasattr(value, "item") else value


def are_constants(*values: Any) -> bool:
    """Whether each value is None, or a number of Python's that is the same in every call."""
    return all(x is None or (isinstance(x, (int, float)) and has_static_value(x)) for x in values)


def split_number(value: Any) -> tuple[float | None, torch.Tensor | None]:
    """A number as a constant or, if it may differ between calls, as a tensor."""
    if are_constants(value):
        return value, None
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        zero: Any = torch.zeros((), dtype=torch.float64, device="cpu")
        return None, zero + value
    return None, torch.as_tensor(value, device="cpu").detach()


def deliver(operation: str, result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """The result, or `out` once that holds it."""
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(
            f"{operation}: out has shape {tuple(out.shape)} but must have {tuple(result.shape)}."
        )
    detached(out).copy_(result)
    return out


def new_output(q: torch.Tensor, dim: int, dtype: torch.dtype | None) -> torch.Tensor:
    """Memory for attention's output."""
    return q.new_empty((*q.shape[:-1], dim), dtype=dtype)


def new_lse(q: torch.Tensor) -> torch.Tensor:
    """Memory for attention's log-sum-exp."""
    return q.new_empty(q.shape[:-1], dtype=torch.float32)


_REASON = "kvx records only calls with torch's tensors, no queue, and a constant softcap and alibi"


@torch.compiler.disable(reason=_REASON)  # type: ignore[untyped-decorator,no-untyped-call]
def outside_graph(function: Kernel, *arguments: Any, **options: Any) -> Any:
    """Make a call that no operator stands for. This breaks the graph."""
    refuse_in_export()
    return function(*arguments, **options)
