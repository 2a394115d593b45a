"""The functions of kvx.ops as operators. Their effects are all in their tensors."""

from __future__ import annotations

from typing import Any

import torch

from .. import ops
from .._pool_options import value_dim_of_pool
from ._operators import (
    Kernel,
    are_constants,
    are_tensors,
    define,
    deliver,
    detached,
    index_tensor,
    integer,
    new_lse,
    new_output,
    outside_graph,
    returns_nothing,
    split_number,
)

_FORMATS = "str? format, str? key_format, str? value_format"
_PAGED_ARGUMENTS = (
    "Tensor q, Tensor k_pool, Tensor v_pool, Tensor block_table, Tensor lengths, "
    "Tensor? key_scale, Tensor? value_scale, SymInt? window, SymInt sink_tokens, bool causal, "
    "float? scale, Tensor? mask, Tensor? positions, float? softcap, Tensor? sink_logits, "
    f"float? alibi, {_FORMATS}, str precision, ScalarType? out_dtype, Tensor? varying_scale"
)
_DRAFT_INDICES = ("rewinds", "slot_remap", "batch_slots", "block_table")


def _define_by_names(
    name: str, arguments: str, result: str, kernel: Kernel, fake: Kernel = returns_nothing
) -> Kernel:
    """An operator whose kernels take keywords, as may the function that this returns."""
    names = tuple(argument.split()[-1] for argument in arguments.split(","))

    def with_keywords(function: Kernel) -> Kernel:
        return lambda *values: function(**dict(zip(names, values, strict=True)))

    operator = define(
        name, f"({arguments}) -> {result}", with_keywords(kernel), with_keywords(fake)
    )
    return lambda *first, **rest: operator(*first, *[rest[own] for own in names[len(first) :]])


# The kernels


def _run_store(key_plane: Any, value_plane: Any, **arguments: Any) -> None:
    """Scales have two arguments each, as torch must know that it is only planes which change."""
    if key_plane is not None:
        arguments["key_scale"] = key_plane
    if value_plane is not None:
        arguments["value_scale"] = value_plane
    ops.store(**arguments)


def _paged_output(q: torch.Tensor, v_pool: torch.Tensor, out_dtype: Any, **options: Any) -> Any:
    dim = value_dim_of_pool(v_pool.shape[-1], v_pool.element_size(), q.shape[-1], options)
    return new_output(q, dim, out_dtype)


def _run_paged_attention(out_dtype: Any, varying_scale: Any, **arguments: Any) -> Any:
    if varying_scale is not None:
        arguments["scale"] = varying_scale
    if out_dtype is not None:
        arguments["out"] = _paged_output(out_dtype=out_dtype, **arguments)
    return ops.paged_attention(**arguments)


_store = _define_by_names(
    "store",
    "Tensor k, Tensor v, Tensor(a!) k_pool, Tensor(b!) v_pool, Tensor slots, Tensor? key_scale, "
    f"Tensor? value_scale, Tensor(c!)? key_plane, Tensor(d!)? value_plane, {_FORMATS}",
    "()",
    _run_store,
)
_copy_slots = define(
    "copy_slots", "(Tensor(a!)[] pools, Tensor dst, Tensor src) -> ()", ops.copy_slots
)
_accept_drafts = _define_by_names(
    "accept_drafts",
    "Tensor(a!)[] pools, Tensor offsets, Tensor indices, Tensor lengths, SymInt rewind, "
    "Tensor? rewinds, Tensor? slot_remap, Tensor? batch_slots, Tensor? block_table, str layout",
    "()",
    ops.accept_drafts,
)
_paged_attention = _define_by_names(
    "paged_attention", _PAGED_ARGUMENTS, "Tensor", _run_paged_attention, _paged_output
)
_paged_attention_with_lse = _define_by_names(
    "paged_attention_with_lse",
    _PAGED_ARGUMENTS,
    "(Tensor, Tensor)",
    lambda **arguments: _run_paged_attention(**arguments, return_lse=True),
    lambda **arguments: (_paged_output(**arguments), new_lse(arguments["q"])),
)
_merge_attention = define(
    "merge_attention",
    "(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)",
    ops.merge_attention,
    lambda outs, _: (outs[0].new_empty(outs[0].shape), new_lse(outs[0])),
)
_rotate = define("rotate", "(Tensor x) -> Tensor", ops.rotate, lambda x: x.new_empty(x.shape))


# What torch traces in place of the functions


def _scale_tensor(scale: Any) -> Any:
    if scale is None or isinstance(scale, torch.Tensor):
        return detached(scale)
    return torch.tensor(scale, dtype=torch.float32, device="cpu")


def _is_list_of_tensors(values: Any) -> bool:
    return isinstance(values, (list, tuple)) and len(values) > 0 and are_tensors(*values)


def _with_format_names(options: dict[str, Any]) -> dict[str, Any]:
    """A format may be given as a dtype."""
    given = {name: options[name] for name in ("format", "key_format", "value_format")}
    names = {name: str(x).removeprefix("torch.") for name, x in given.items() if x is not None}
    return options | names


def store(k: Any, v: Any, k_pool: Any, v_pool: Any, slots: Any, **options: Any) -> None:
    tensors = k, v, k_pool, v_pool
    scales = options["key_scale"], options["value_scale"]
    # A plane of scales is written, so a copy of numpy's array would not do.
    planes = [x if getattr(x, "ndim", 0) > 1 else None for x in scales]
    if not are_tensors(*tensors, *planes):
        outside_graph(ops.store, *tensors, slots, **options)
        return
    del options["key_scale"], options["value_scale"]
    static = [None if getattr(x, "ndim", 0) > 1 else _scale_tensor(x) for x in scales]
    _store(
        *map(detached, tensors),
        index_tensor(slots),
        *static,
        *map(detached, planes),
        **_with_format_names(options),
    )


def copy_slots(pools: Any, dst: Any, src: Any) -> None:
    if not _is_list_of_tensors(pools):
        outside_graph(ops.copy_slots, pools, dst, src)
        return
    _copy_slots([detached(pool) for pool in pools], index_tensor(dst), index_tensor(src))


def accept_drafts(pools: Any, *indices: Any, **options: Any) -> None:
    if not _is_list_of_tensors(pools):
        outside_graph(ops.accept_drafts, pools, *indices, **options)
        return
    options |= {name: index_tensor(options[name]) for name in _DRAFT_INDICES}
    options["rewind"] = integer(options["rewind"])
    _accept_drafts([detached(pool) for pool in pools], *map(index_tensor, indices), **options)


def paged_attention(q: Any, k_pool: Any, v_pool: Any, *indices: Any, **options: Any) -> Any:
    tensors = q, k_pool, v_pool
    is_direct = are_tensors(*tensors, options["mask"], options["sink_logits"], options["out"])
    if not is_direct or not are_constants(options["softcap"], options["alibi"]):
        return outside_graph(ops.paged_attention, *tensors, *indices, **options)
    out, return_lse = options.pop("out"), options.pop("return_lse")
    options |= {name: detached(options[name]) for name in ("mask", "sink_logits")}
    options |= {name: _scale_tensor(options[name]) for name in ("key_scale", "value_scale")}
    options |= {name: integer(options[name]) for name in ("window", "sink_tokens")}
    options["scale"], options["varying_scale"] = split_number(options["scale"])
    options["positions"] = index_tensor(options["positions"])
    options["out_dtype"] = None if out is None else out.dtype
    operator = _paged_attention_with_lse if return_lse else _paged_attention
    results = operator(
        *map(detached, tensors), *map(index_tensor, indices), **_with_format_names(options)
    )
    if return_lse:
        return deliver("paged_attention", results[0], out), results[1]
    return deliver("paged_attention", results, out)


def merge_attention(outs: Any, lses: Any) -> tuple[Any, Any]:
    parts = [x.unbind() if isinstance(x, torch.Tensor) else x for x in (outs, lses)]
    if all(map(_is_list_of_tensors, parts)):
        out, lse = _merge_attention(*([detached(x) for x in side] for side in parts))
    else:
        out, lse = outside_graph(ops.merge_attention, outs, lses)
    return out, lse


def rotate(x: Any) -> Any:
    return _rotate(detached(x)) if are_tensors(x) else outside_graph(ops.rotate, x)
