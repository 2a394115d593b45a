"""Lets a forward pass run with autograd on, but makes a backward pass through kvx raise."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from .._tracing import is_tracing


def refuse_gradient(_: torch.Tensor) -> NoReturn:
    raise RuntimeError("kvx computes no gradients. Train without a cache: use_cache=False.")


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.shapes = [x.shape for x in inputs]
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        if not is_tracing():
            refuse_gradient(gradients[0])
        from . import _graph

        refused = _graph.gradient(gradients[0])
        return None, *[refused.expand(shape) for shape in ctx.shapes]


def refuse_backward(out: torch.Tensor, inputs: Iterable[torch.Tensor]) -> torch.Tensor:
    """`out`, such that a backward pass from it to any of the inputs raises."""
    with_grad = [x for x in inputs if x.requires_grad]
    if not with_grad:
        return out
    return _NoGradient.apply(out, *with_grad)  # type: ignore[no-untyped-call,no-any-return]
