"""The steps of sequences and batches as operators."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

import torch

from .._batch import Batch
from .._frameworks import converter
from .._handles import owner_of
from .._sparse import Sparse, checked
from ._operators import (
    CacheOperator,
    are_constants,
    are_tensors,
    count_operator,
    deliver,
    detached,
    index_tensor,
    integer,
    new_lse,
    new_output,
    outside_graph,
    split_number,
)

# Each argument costs time in every call, so the usual ones have an operator of their own.
_USUAL_ARGUMENTS = (
    "Tensor handle, SymInt layer, Tensor q, SymInt value_dim, Tensor? k, Tensor? v, "
    "float? scale, bool causal"
)
_ALL_ARGUMENTS = (
    f"{_USUAL_ARGUMENTS}, ScalarType? out_dtype, Tensor? mask, Tensor? counts, Tensor? positions, "
    "float? softcap, float? alibi, Tensor? sink_logits, str? sparse, Tensor? blocks, "
    "Tensor? varying_scale, bool importance"
)


# The kernels, which run with the graph


@lru_cache(64)
def _parse_sparse(text: str) -> Sparse | bool:
    given = json.loads(text)
    return False if given is None else Sparse(**given)


def _run_usual_attend(
    handle: Any, layer: int, q: Any, value_dim: int, k: Any, v: Any, scale: Any, causal: bool
) -> Any:
    owner = owner_of("attend", handle.item())
    if type(owner) is Batch:
        out, _ = owner._target.attend(layer, q, None, None, k=k, v=v, scale=scale, causal=causal)
    else:
        out, _ = owner._target.attend(layer, q, None, causal, scale=scale, k=k, v=v)
    return converter(q)(out)


def _run_attend(
    handle: torch.Tensor,
    layer: int,
    q: torch.Tensor,
    value_dim: int,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    scale: float | None,
    causal: bool,
    out_dtype: torch.dtype | None,
    mask: torch.Tensor | None,
    counts: torch.Tensor | None,
    positions: torch.Tensor | None,
    softcap: float | None,
    alibi: float | None,
    sink_logits: torch.Tensor | None,
    sparse: str | None,
    blocks: torch.Tensor | None,
    varying_scale: Any,
    importance: bool,
    *,
    return_lse: bool = False,
) -> Any:
    # Only a batch takes the one, and only a sequence the other.
    own_options = {} if counts is None else {"counts": counts}
    if blocks is not None:
        own_options["blocks"] = blocks
    return owner_of("attend", int(handle.item())).attend(
        layer,
        q,
        k=k,
        v=v,
        scale=scale if varying_scale is None else varying_scale,
        causal=causal,
        mask=mask,
        positions=positions,
        softcap=softcap,
        alibi=alibi,
        sink_logits=sink_logits,
        out=None if out_dtype is None else new_output(q, value_dim, out_dtype),
        sparse=None if sparse is None else _parse_sparse(sparse),
        importance=importance,
        return_lse=return_lse,
        **own_options,
    )


def _run_append(
    handle: torch.Tensor, layer: int, k: torch.Tensor, v: torch.Tensor, counts: Any
) -> None:
    options = {} if counts is None else {"counts": counts}
    owner_of("append", int(handle)).append(layer, k, v, **options)


def _run_length(handle: torch.Tensor, layer: int | None) -> int:
    sequence = owner_of("length", int(handle))
    return len(sequence) if layer is None else int(sequence.length(layer))


def _fake_attend(_: Any, layer: int, q: torch.Tensor, dim: int, *options: Any) -> Any:
    out_dtype = next((x for x in options if isinstance(x, torch.dtype)), None)
    return new_output(q, dim, out_dtype)


_attend = CacheOperator("attend", _USUAL_ARGUMENTS, "Tensor", _run_usual_attend, _fake_attend)
_attend_with_options = CacheOperator(
    "attend_with_options", _ALL_ARGUMENTS, "Tensor", _run_attend, _fake_attend
)
_attend_with_lse = CacheOperator(
    "attend_with_lse",
    _ALL_ARGUMENTS,
    "(Tensor, Tensor)",
    lambda *arguments: _run_attend(*arguments, return_lse=True),
    lambda handle, layer, q, *rest: (_fake_attend(handle, layer, q, *rest), new_lse(q)),
)
_append = CacheOperator(
    "append",
    "Tensor handle, SymInt layer, Tensor k, Tensor v, Tensor? counts",
    "()",
    _run_append,
)
_truncate = CacheOperator(
    "truncate",
    "Tensor handle, SymInt n",
    "()",
    lambda handle, n: owner_of("truncate", int(handle)).truncate(n),
)
_length = count_operator("length", "Tensor handle, SymInt? layer", _run_length)
position = count_operator(
    "position", "Tensor handle", lambda handle: owner_of("position", int(handle)).position
)


# What torch traces in place of the methods


def _sparse_text(argument: Any) -> str | None:
    if argument is None:
        return None
    sparse = checked("attend", argument)
    if sparse is None:
        return "null"
    # torch.compile cannot trace json.dumps.
    entries = [
        f'"{name}": "{value}"' if isinstance(value, str) else f'"{name}": {value}'
        for name, value in sparse._given.items()
    ]
    return "{" + ", ".join(entries) + "}"


def _value_dim(owner: Any, layer: int, q: torch.Tensor, v: torch.Tensor | None) -> int:
    """If this is wrong, then so is an argument, and the kernel will say which."""
    if v is not None:
        return v.shape[-1]
    dims = owner._shared.value_dims
    if len(dims) == 1:  # Without an index, a graph serves any layer.
        return int(dims[0])
    return int(dims[layer]) if 0 <= layer < len(dims) else q.shape[-1]


def truncate(handle: torch.Tensor, n: Any) -> None:
    _truncate(handle, integer(n))


def length(handle: torch.Tensor, layer: Any) -> int:
    """The tokens of one layer or, for None, the result of `len`."""
    if layer is None and not torch.compiler.is_dynamo_compiling():
        raise RuntimeError(
            "torch.export cannot record len(seq). Use seq.length(0) or seq.position."
        )
    return _length(handle, integer(layer))


def append(owner: Any, layer: int, k: Any, v: Any, **options: Any) -> None:
    """`append` of a sequence or a batch."""
    if options["queue"] is not None or not are_tensors(k, v):
        outside_graph(owner.append, layer, k, v, **options)
        return
    counts = index_tensor(options.get("counts"))
    _append(owner._handle, integer(layer), detached(k), detached(v), counts)


def attend(owner: Any, layer: int, q: Any, **options: Any) -> Any:
    """`attend` of a sequence or a batch, with every one of its options."""
    k, v, out = options["k"], options["v"], options["out"]
    mask, sink_logits = options["mask"], options["sink_logits"]
    is_direct = options["queue"] is None and are_tensors(q, k, v, out, mask, sink_logits)
    if not is_direct or not are_constants(options["softcap"], options["alibi"]):
        return outside_graph(owner.attend, layer, q, **options)
    layer = integer(layer)
    scale, varying_scale = split_number(options["scale"])
    usual = (
        owner._handle,
        layer,
        detached(q),
        _value_dim(owner, layer, q, v),
        detached(k),
        detached(v),
        scale,
        options["causal"],
    )
    further = (
        None if out is None else out.dtype,
        detached(mask),
        index_tensor(options.get("counts")),
        index_tensor(options["positions"]),
        options["softcap"],
        options["alibi"],
        detached(sink_logits),
        _sparse_text(options["sparse"]),
        index_tensor(options.get("blocks")),
        varying_scale,
    )
    if options["return_lse"]:
        result, lse = _attend_with_lse(*usual, *further, options["importance"])
        return deliver("attend", result, out), lse
    if options["importance"] is False and all(x is None for x in further):
        return _attend(*usual)
    return deliver("attend", _attend_with_options(*usual, *further, options["importance"]), out)
