"""Tensors with no data that stand for a layer's keys or values.

A model passes them on to scaled_dot_product_attention, which they turn into a kvx call. For any
other use they make dense tensors, so a model that kvx does not know is slow but never wrong.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ._moment import Moment

KEYS, VALUES = 0, 1

_Tensor: Any = torch.Tensor
_make_wrapper = _Tensor._make_wrapper_subclass
_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_ALL = slice(None)
_PROPERTIES = ("dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_cpu", "is_meta")
_METADATA = {
    *(getattr(_Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(_Tensor, name) for name in ("size", "dim", "numel", "element_size", "__len__")),
    _Tensor.is_floating_point,
}
_WRITERS = {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class Handle(torch.Tensor):
    """[batch, heads, tokens, dim], with each head repeated if the model has called repeat_kv."""

    moment: Moment
    side: int
    sizes: torch.Size

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        # Models ask for it often, and this way costs no __torch_function__ call.
        return self.sizes

    def to_dense(self, reason: str) -> torch.Tensor:  # type: ignore[override]
        dense = self.moment.dense(reason)[self.side]
        if len(self.sizes) == 5:
            return dense[:, :, None].expand(self.sizes)
        repeats = self.sizes[1] // dense.shape[1]
        return dense if repeats == 1 else dense.repeat_interleave(repeats, 1)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        follow = _FOLLOWED.get(func)
        if follow is not None and (result := follow(*args, **kwargs)) is not None:
            return result
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        return _run_dense(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _run_dense(func, args, kwargs or {})


def _handle(moment: Moment, side: int, sizes: tuple[int, ...]) -> Handle:
    handle: Handle = _make_wrapper(
        Handle, sizes, dtype=moment.store.dtype, device=moment.store.device
    )
    handle.moment = moment
    handle.side = side
    handle.sizes = torch.Size(sizes)
    return handle


def make_handles(moment: Moment) -> tuple[Handle, Handle]:
    heads, key_dim, value_dim = moment.store.geometry[moment.layer]
    sizes = len(moment.store.rows.sequences), heads, moment.stop - moment.start
    return _handle(moment, KEYS, (*sizes, key_dim)), _handle(moment, VALUES, (*sizes, value_dim))


class _DenseView(torch.Tensor):
    """A view of a dense copy. A write into it would be lost just as one into a handle."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _run_dense(func, args, kwargs or {})


def _run_dense(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", str(func)).partition(".")[0]
    in_place = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
    written = (
        [*args, *kwargs.values()][0] if in_place or kwargs.get("inplace") else kwargs.get("out")
    )
    if any(isinstance(x, Handle | _DenseView) for x in tree_leaves(written)):
        raise RuntimeError(
            f"{name} would write into keys or values that kvx holds in its own format, and the "
            "write would be lost. clone() them first."
        )
    reason, copies = f"the model applies {name} to its keys or values", set()

    def plain(x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, Handle | _DenseView):
            return x
        x = x.to_dense(reason) if isinstance(x, Handle) else x.as_subclass(torch.Tensor)
        copies.add(x.untyped_storage().data_ptr())
        return x

    def guarded(x: torch.Tensor) -> torch.Tensor:
        shares = x.layout == torch.strided and x.untyped_storage().data_ptr() in copies
        return x.as_subclass(_DenseView) if shares else x

    with torch._C.DisableTorchFunctionSubclass():
        args, kwargs = tree_map_only(torch.Tensor, plain, (args, kwargs))
        result = func(*args, **kwargs)
    if isinstance(result, torch.Size):
        return result
    return tree_map_only(torch.Tensor, guarded, result)


# Each of the following returns None for a call that it does not recognize.


def _sizes(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return (
        tuple(arguments[0]) if arguments and isinstance(arguments[0], tuple | list) else arguments
    )


def _index(handle: Any, index: Any) -> Handle | None:
    """The first step of repeat_kv: x[:, :, None, :, :]."""
    if not isinstance(handle, Handle) or len(handle.sizes) != 4 or not isinstance(index, tuple):
        return None
    if any(isinstance(x, torch.Tensor) for x in index) or index != (_ALL, _ALL, None, _ALL, _ALL):
        return None
    rows, heads, tokens, dim = handle.sizes
    if heads != handle.moment.store.geometry[handle.moment.layer].kv_heads:
        return None
    return _handle(handle.moment, handle.side, (rows, heads, 1, tokens, dim))


def _expand(handle: Handle, *arguments: Any, **named: Any) -> Handle | None:
    old, new = tuple(handle.sizes), _sizes(arguments)
    if named or not len(old) == len(new) == 5 or new != (*old[:2], new[2], *old[3:]):
        return None
    return _handle(handle.moment, handle.side, new) if old[2] == 1 and new[2] > 0 else None


def _reshape(handle: Handle, *arguments: Any, **named: Any) -> Handle | None:
    old, new = tuple(handle.sizes), _sizes(arguments)
    if named or len(old) != 5 or new != (old[0], old[1] * old[2], *old[3:]):
        return None
    return _handle(handle.moment, handle.side, new)


def _to(handle: Any, *arguments: Any, **named: Any) -> Handle | None:
    if not isinstance(handle, Handle) or named.keys() - {"device", "dtype"}:
        return None
    store = handle.moment.store
    own = (store.dtype, store.device, str(store.device))
    targets = (*arguments, *named.values())
    return handle if all(not torch.is_tensor(x) and x in own for x in targets) else None


def common_moment(query: Any, key: Any, value: Any) -> Moment | None:
    """The moment whose keys and values these are, if they suit the queries."""
    if type(key) is not Handle or type(value) is not Handle or type(query) is Handle:
        return None
    suited = (
        (value.moment is key.moment or value.moment.identity() == key.moment.identity())
        and (key.side, value.side) == (KEYS, VALUES)
        and len(key.sizes) == len(value.sizes) == query.ndim == 4
        and query.shape[0] == key.sizes[0]
    )
    return key.moment if suited else None


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor | None:
    moment = None if dropout_p else common_moment(query, key, value)
    if moment is None or not (enable_gqa or query.shape[1] == key.shape[1] == value.shape[1]):
        return None
    out = moment.attend(query, attn_mask, is_causal, scale=scale)
    return None if out is None else out.transpose(1, 2)


_FOLLOWED: dict[Callable[..., Any], Callable[..., torch.Tensor | None]] = {
    _ATTENTION: _attention,
    _Tensor.__getitem__: _index,
    _Tensor.expand: _expand,
    _Tensor.reshape: _reshape,
    _Tensor.to: _to,
    _Tensor.contiguous: lambda handle, **named: None if named else handle,
}
