"""kvx under `jax.jit` and `jax.lax.scan`, on the CPU.

A compiled function has no side effects that JAX can order, so a sequence goes through it as a
*handle*. Each call returns the handle for the next one.
"""

from __future__ import annotations

import os as _os
import warnings as _warnings
import weakref as _weakref
from typing import Any as _Any

import jax as _jax
import jax.numpy as _jnp
import numpy as _np

from . import _core, _handles, _options, _pool_options, _sparse
from ._batch import Batch as _Batch
from ._sequence import Sequence as _Sequence
from ._typing import Tensor as _Tensor

__all__ = ["append", "attend", "handle", "paged_attention"]

_HANDLE = _jax.ShapeDtypeStruct((2,), _np.uint32)
_NUMBER_OPTIONS = ("scale", "softcap", "alibi")
_TENSOR_OPTIONS = ("mask", "positions", "sink_logits")

_importing_process = _os.getpid()
_with_handles: _weakref.WeakSet[_Sequence | _Batch] = _weakref.WeakSet()

for _name, _handler in _core.xla_handlers().items():
    _jax.ffi.register_ffi_target(f"kvx_{_name}", _handler, platform="cpu")


def _wait_for_jax() -> None:
    if _os.getpid() != _importing_process:  # A forked child lacks the threads to wait for.
        return
    try:
        _jax.effects_barrier()
    except (_jax.errors.JaxRuntimeError, ValueError) as error:
        # The step's results raise this too, but nothing may ever read them.
        _warnings.warn(
            f"An earlier step of JAX's has failed: {error}", RuntimeWarning, stacklevel=3
        )


def handle(seq: _Sequence | _Batch) -> _Tensor:
    """Name a sequence or a batch for compiled functions. One function serves any handle.

    Args:
        seq: The sequence or the batch. The handle does not keep it alive.

    Returns:
        A JAX array, uint32 [2].

    Raises:
        TypeError: `seq` is neither.
    """
    if not isinstance(seq, _Sequence | _Batch):
        raise TypeError(f"handle: seq is {seq!r} but must be a kvx.Sequence or a kvx.Batch.")
    number = _handles.number_of(seq)
    if seq not in _with_handles:
        _with_handles.add(seq)
        _core.add_xla_target(number, seq._native, _wait_for_jax)
        _weakref.finalize(seq, _core.remove_xla_target, number)
    return _jnp.asarray(_np.array([number], _np.uint64).view(_np.uint32))


def append(
    handle: _Tensor, layer: _Any, k: _Tensor, v: _Tensor, *, counts: _Tensor = None
) -> _Tensor:
    """Store new tokens in one layer.

    Args:
        handle: From `handle`, or from the call before this one.
        layer: The layer's index, which may be traced.
        k, v, counts: As `Sequence.append` or `Batch.append` takes them.

    Returns:
        The handle for the next call.

    Raises:
        JaxRuntimeError: As the program runs: the handle is stale, or `Sequence.append`
            would raise.
    """
    operands = _step_operands("append", handle, layer) | {"k": k, "v": v, "counts": counts}
    return _call("append", operands, {"next_handle": _HANDLE}, {})[0]


def attend(
    handle: _Tensor,
    layer: _Any,
    q: _Tensor,
    k: _Tensor = None,
    v: _Tensor = None,
    *,
    value_dim: int | None = None,
    **options: _Any,
) -> tuple[_Tensor, _Any]:
    """Store new tokens, if there are any, and compute the attention of queries over the layer.

    Args:
        handle: From `handle`, or from the call before this one.
        layer: The layer's index, which may be traced.
        q, k, v: As `Sequence.attend` or `Batch.attend` takes them.
        value_dim: The width of the values, if `v` is not given and they differ from the keys.
        options: That method's other options, but for `out` and `queue`. Only tensors may be traced.

    Returns:
        The handle for the next call, and what that method returns.

    Raises:
        TypeError: An option is unknown, or has the wrong type.
        JaxRuntimeError: As the program runs: the handle is stale, or that method would
            raise.
    """
    operands = _step_operands("attend", handle, layer) | {"q": q, "k": k, "v": v}
    operands |= {name: options.pop(name, None) for name in ("counts", "blocks")}
    settings = _sparse_settings(options.pop("sparse", None))
    settings["importance"] = _flag("attend", "importance", options.pop("importance", False))
    if value_dim is None:
        value_dim = _last_axis("attend", "q", q) if v is None else _last_axis("attend", "v", v)
    results = {"next_handle": _HANDLE}
    next_handle, *outputs = _attention("attend", operands, results, settings, value_dim, options)
    return next_handle, outputs[0] if len(outputs) == 1 else tuple(outputs)


def paged_attention(
    q: _Tensor,
    k_pool: _Tensor,
    v_pool: _Tensor,
    block_table: _Tensor,
    lengths: _Tensor,
    **options: _Any,
) -> _Any:
    """Compute attention over paged pools that are JAX's own arrays. It needs no handle.

    Args:
        q, k_pool, v_pool, block_table, lengths: As `kvx.ops.paged_attention` takes them.
        options: That function's options, but for `out`. Only tensors may be traced.

    Returns:
        What that function returns.

    Raises:
        TypeError: An option is unknown, or has the wrong type.
        JaxRuntimeError: As the program runs: that function would raise.
    """
    name = "paged_attention"
    operands = {"q": q, "k_pool": k_pool, "v_pool": v_pool}
    operands |= {"block_table": block_table, "lengths": lengths}
    for side in "key_scale", "value_scale":
        if (scale := options.pop(side, None)) is not None:
            operands[side] = _jnp.asarray(scale, _np.float32)
    row, query_dim = _last_axis(name, "v_pool", v_pool), _last_axis(name, "q", q)
    value_dim = _pool_options.value_dim_of_pool(row, v_pool.dtype.itemsize, query_dim, options)

    given = [options.pop(x, None) for x in ("format", "key_format", "value_format")]
    key_format, value_format = _pool_options.pool_formats(name, *given)
    settings: dict[str, _Any] = {"key_format": key_format, "value_format": value_format}
    settings["precision"] = _options.precision(options.pop("precision", "exact"))
    for option in "window", "sink_tokens":
        if (count := options.pop(option, None)) is not None:
            settings[option] = _options.integer(option, count, name)
    outputs = _attention(name, operands, {}, settings, value_dim, options)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _last_axis(operation: str, name: str, x: _Any) -> int:
    if not getattr(x, "shape", None):
        raise TypeError(f"{operation}: {name} is {x!r} but must be an array with axes.")
    return int(x.shape[-1])


def _flag(operation: str, name: str, value: _Any) -> int:
    if not isinstance(value, int | _np.bool_):
        raise TypeError(f"{operation}: {name} is {value!r} but must be True or False.")
    return int(bool(value))


def _step_operands(operation: str, handle: _Any, layer: _Any) -> dict[str, _Any]:
    if (getattr(handle, "shape", None), getattr(handle, "dtype", None)) != ((2,), _np.uint32):
        raise TypeError(f"{operation}: handle is {handle!r}, but must come from kvx.jax.handle.")
    if _jnp.ndim(layer) != 0:
        raise TypeError(f"{operation}: layer is {layer!r} but must be one integer.")
    return {"handle": handle, "layer": layer}


def _sparse_settings(argument: _Any) -> dict[str, _Any]:
    if argument is None:
        return {}
    sparse = _sparse.checked("attend", argument)
    return {"sparse": 0} if sparse is None else {"sparse": 1, **sparse._given}


def _attention(
    operation: str,
    operands: dict[str, _Any],
    results: dict[str, _Any],
    settings: dict[str, _Any],
    value_dim: int,
    options: dict[str, _Any],
) -> list[_Any]:
    """Add the options and the results that all attention has, and make the call."""
    q = operands["q"]
    operands |= {name: options.pop(name, None) for name in _TENSOR_OPTIONS}
    settings["causal"] = _flag(operation, "causal", options.pop("causal", True))
    for name in _NUMBER_OPTIONS:
        if (number := options.pop(name, None)) is not None:
            settings[name] = float(number)
    dtype = _jnp.result_type(q)
    results["out"] = _jax.ShapeDtypeStruct((*q.shape[:-1], value_dim), dtype)
    if _flag(operation, "return_lse", options.pop("return_lse", False)):
        results["lse"] = _jax.ShapeDtypeStruct(q.shape[:-1], _np.float32)
    if options:
        raise TypeError(f"{operation}: kvx.jax has no option {min(options)!r}. Leave it out.")
    return _call(operation, operands, results, settings)


def _attribute(value: int | float | str) -> _Any:
    if isinstance(value, str):
        return value
    return _np.float64(value) if isinstance(value, float) else _np.int64(value)


def _call(
    operation: str, operands: dict[str, _Any], results: dict[str, _Any], settings: dict[str, _Any]
) -> list[_Any]:
    """The handler finds its tensors by the names in `tensors`. Whatever is None is left out."""
    tensors = {name: _jnp.asarray(x) for name, x in operands.items() if x is not None}
    attributes = {name: _attribute(x) for name, x in settings.items() if x is not None}
    function = _jax.ffi.ffi_call(
        f"kvx_{operation}",
        list(results.values()),
        has_side_effect="handle" in tensors,
        vmap_method="sequential",
    )
    return list(function(*tensors.values(), tensors=" ".join([*tensors, *results]), **attributes))
