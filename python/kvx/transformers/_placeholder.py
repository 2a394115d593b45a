"""Tensors with no data that stand for a layer's keys or values.

A model passes them on to scaled_dot_product_attention, which they turn into a kvx call. For any
other use they make dense tensors, so a model that kvx does not know is slow but never wrong.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .._adapter.view import KEYS, VALUES
from .._tracing import is_tracing
from ._view import TorchView

_Tensor: Any = torch.Tensor
_make_wrapper = _Tensor._make_wrapper_subclass

_PROPERTIES = (
    "shape",
    "dtype",
    "device",
    "ndim",
    "layout",
    "requires_grad",
    "is_cuda",
    "is_cpu",
    "is_meta",
)
_METHODS = ("size", "dim", "numel", "element_size", "is_floating_point", "__len__")
# torch answers these from a tensor's description, without its data.
_METADATA_FUNCTIONS = {
    *(getattr(_Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(_Tensor, name) for name in _METHODS),
}
# In a graph, these have the names of the `operator` module, without the underscores.
_IN_PLACE_OPERATORS = {"setitem", "set", "iadd", "isub", "imul", "itruediv"}


class Placeholder(torch.Tensor):
    """The keys or the values of a view, [rows, heads, tokens, dim].

    After a model's repeat_kv, each KV head is repeated. Within it, the shape is
    [rows, KV heads, repeats, tokens, dim].
    """

    layer_view: Any  # a TorchView or, in a graph, a TracedView
    side: int  # KEYS or VALUES
    sizes: tuple[int, ...]

    def dense_copy(self, reason: str) -> torch.Tensor:
        """A plain tensor with the data. `reason` is a clause that can follow "because"."""
        dense: torch.Tensor = self.layer_view.dense_side(self.side, reason)
        if len(self.sizes) == 5:
            return dense[:, :, None].expand(self.sizes)
        repeats = self.sizes[1] // dense.shape[1]
        if repeats == 1:
            return dense
        return dense.repeat_interleave(repeats, 1)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call(func, args, kwargs or {})


def _is_being_inspected() -> bool:
    """Whether torch.compile is describing a real placeholder, such as its strides, for a guard."""
    return not is_tracing() and torch._guards.CompileContext.try_get() is not None


def _call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a torch function of which some arguments are placeholders."""
    handler = _HANDLERS.get(func)
    if handler is not None:
        result = handler(*args, **kwargs)
        if result is not None:
            return result
    if func in _METADATA_FUNCTIONS or _is_being_inspected():
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    return _run_on_dense_copies(func, args, kwargs)


# After a graph break, torch.compile may meet the placeholders of an eager `update`.
_call_untraced = torch.compiler.disable(_call)  # type: ignore[no-untyped-call]


class _EagerPlaceholder(Placeholder):
    """It has no memory, and also catches what skips __torch_function__. torch cannot trace that."""

    __slots__ = ("layer_view", "side", "sizes")
    sizes: torch.Size

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        """Models ask for the shape often, and a property costs no __torch_function__ call."""
        return self.sizes

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call_untraced(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _run_on_dense_copies(func, args, kwargs or {})


def _is_recording_real_code() -> bool:
    """Whether torch.export runs the model as it is, with tensors that can have no subclass."""
    return is_tracing() and not torch.compiler.is_dynamo_compiling()


def make_placeholder(view: Any, side: int, shape: tuple[int, ...]) -> Placeholder:
    tensor: Placeholder
    if isinstance(view, TorchView) or _is_recording_real_code():
        tensor = _make_wrapper(_EagerPlaceholder, shape, dtype=view.dtype, device=view.device)
    else:
        one_element = torch.empty((), dtype=view.dtype, device=view.device)
        tensor = one_element.expand(shape).as_subclass(Placeholder)
    tensor.layer_view = view
    tensor.side = side
    tensor.sizes = torch.Size(shape)
    return tensor


def make_placeholders(view: Any) -> tuple[Placeholder, Placeholder]:
    """The keys and the values of a view."""
    key_shape, value_shape = view.shapes()
    return make_placeholder(view, KEYS, key_shape), make_placeholder(view, VALUES, value_shape)


def view_to_attend(query: Any, key: Any, value: Any) -> Any:
    """The view whose keys and values these are, if kvx can attend to it with these queries."""
    if not isinstance(key, Placeholder) or not isinstance(value, Placeholder):
        return None
    if isinstance(query, Placeholder) or key.side != KEYS or value.side != VALUES:
        return None
    query_shape = query.shape
    if not len(query_shape) == len(key.sizes) == len(value.sizes) == 4:
        return None
    if query_shape[0] != key.sizes[0]:
        return None
    view = key.layer_view
    if value.layer_view is view or value.layer_view.shows_same_tokens(view):
        return view
    return None


# Any use but attention


class _DenseAlias(torch.Tensor):
    """Shares its memory with a dense copy. A write into it would not reach the cache either."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _run_on_dense_copies(func, args, kwargs or {})


def _check_no_write(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    """Raise RuntimeError if the torch function of that name would write into keys or values."""
    is_in_place_method = name.endswith("_") and not name.endswith("__")
    if is_in_place_method or name.strip("_") in _IN_PLACE_OPERATORS or kwargs.get("inplace"):
        written = [*args, *kwargs.values()][0]
    else:
        written = kwargs.get("out")
    if any(isinstance(x, Placeholder | _DenseAlias) for x in tree_leaves(written)):
        raise RuntimeError(
            f"{name} would write into keys or values that kvx holds in its own format, and the "
            "write would be lost. clone() them first."
        )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_of(func: Callable[..., Any]) -> str:
    return getattr(func, "__name__", str(func)).partition(".")[0]


def _run_on_dense_copies(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a torch function with plain tensors in place of the placeholders."""
    name = _name_of(func)
    _check_no_write(name, args, kwargs)
    has_addresses = not is_tracing()
    copy_addresses = set()

    def to_plain(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, Placeholder):
            plain = tensor.dense_copy(f"the model applies {name} to its keys or values")
        elif isinstance(tensor, _DenseAlias):
            plain = tensor.as_subclass(torch.Tensor)
        else:
            return tensor
        if has_addresses:
            copy_addresses.add(plain.untyped_storage().data_ptr())
        return plain

    def mark_if_alias(tensor: torch.Tensor) -> torch.Tensor:
        has_storage = tensor.layout == torch.strided
        if has_storage and tensor.untyped_storage().data_ptr() in copy_addresses:
            return tensor.as_subclass(_DenseAlias)
        return tensor

    with torch._C.DisableTorchFunctionSubclass():
        args, kwargs = tree_map_only(torch.Tensor, to_plain, (args, kwargs))
        result = func(*args, **kwargs)
    # tree_map_only would make a plain tuple of a size.
    if not has_addresses or isinstance(result, torch.Size):
        return result
    return tree_map_only(torch.Tensor, mark_if_alias, result)


# Calls that need no data. Each handler returns None for a call that it does not recognize.

_ALL = slice(None)
_NEW_REPEAT_AXIS = (_ALL, _ALL, None, _ALL, _ALL)


def _shape_argument(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The shape in a call such as `x.reshape(2, 3)` or `x.reshape((2, 3))`."""
    if arguments and isinstance(arguments[0], tuple | list):
        return tuple(arguments[0])
    return arguments


def _getitem(tensor: Any, index: Any) -> Placeholder | None:
    """The first step of repeat_kv, `x[:, :, None, :, :]`, adds an axis for the repeats."""
    if not isinstance(tensor, Placeholder) or len(tensor.sizes) != 4:
        return None
    if not isinstance(index, tuple) or any(isinstance(x, torch.Tensor) for x in index):
        return None
    rows, heads, tokens, dim = tensor.sizes
    if index != _NEW_REPEAT_AXIS or heads != tensor.layer_view.kv_heads:
        return None
    return make_placeholder(tensor.layer_view, tensor.side, (rows, heads, 1, tokens, dim))


def _expand(tensor: Placeholder, *arguments: Any, **named: Any) -> Placeholder | None:
    """The second step of repeat_kv expands the new axis."""
    shape = _shape_argument(arguments)
    if named or len(tensor.sizes) != 5 or len(shape) != 5:
        return None
    rows, heads, old_repeats, tokens, dim = tensor.sizes
    repeats = shape[2]
    if shape != (rows, heads, repeats, tokens, dim) or old_repeats != 1 or repeats <= 0:
        return None
    return make_placeholder(tensor.layer_view, tensor.side, shape)


def _reshape(tensor: Placeholder, *arguments: Any, **named: Any) -> Placeholder | None:
    """The last step of repeat_kv merges the repeats into the heads."""
    if named or len(tensor.sizes) != 5:
        return None
    rows, heads, repeats, tokens, dim = tensor.sizes
    shape = _shape_argument(arguments)
    if shape != (rows, heads * repeats, tokens, dim):
        return None
    return make_placeholder(tensor.layer_view, tensor.side, shape)


def _to(tensor: Any, *arguments: Any, **named: Any) -> Placeholder | None:
    """A conversion to the dtype or the device that the tensor already has changes nothing."""
    if not isinstance(tensor, Placeholder) or named.keys() - {"device", "dtype"}:
        return None
    view = tensor.layer_view
    unchanged = (view.dtype, view.device, str(view.device))
    for target in (*arguments, *named.values()):
        if torch.is_tensor(target) or target not in unchanged:
            return None
    return tensor


def _contiguous(tensor: Placeholder, **named: Any) -> Placeholder | None:
    return None if named else tensor


def _scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor | None:
    view = None if dropout_p else view_to_attend(query, key, value)
    if view is None:
        return None
    if not enable_gqa and not query.shape[1] == key.shape[1] == value.shape[1]:
        return None
    out = view.attend(query, attn_mask, is_causal, scale)
    return None if out is None else out.transpose(1, 2)


_HANDLERS: dict[Callable[..., Any], Callable[..., torch.Tensor | None]] = {
    torch.nn.functional.scaled_dot_product_attention: _scaled_dot_product_attention,
    _Tensor.__getitem__: _getitem,
    operator.getitem: _getitem,  # torch.export calls it so
    _Tensor.expand: _expand,
    _Tensor.reshape: _reshape,
    _Tensor.to: _to,
    _Tensor.contiguous: _contiguous,
}
