"""The methods of kvx.Array that numpy's users know."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from numbers import Number
from typing import Any

import numpy as np

from .. import _core, _options
from .._core import Array
from .._frameworks import to_numpy
from .._tracing import untraced
from . import pickles, views
from .creation import asarray
from .dtypes import decode, parse_dtype
from .host import bits_of, from_bits, from_values, values_of


def _entries(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _numpy_index(index: Any) -> tuple[Any, ...]:
    """The index, with any framework's tensors as numpy's."""
    return tuple(values_of(asarray(x)) if hasattr(x, "__dlpack__") else x for x in _entries(index))


def _scatter(array: Array, index: tuple[Any, ...], bits: Any) -> None:
    """Write elements that the host cannot address, as rows of one element each."""
    span, places = views.places(array)
    slots = np.asarray(places[index])
    rows = np.empty(slots.shape, bits.dtype)
    rows[...] = bits
    if slots.size == 0:
        return
    codes = from_bits(rows.reshape(-1, 1, 1), array.dtype, "cpu")
    pool = span.reshape(-1, 1, 1)
    _core.store(codes, codes, pool, pool, slots.reshape(-1), None, None, None, None)


def _value_of_scalar(array: Array) -> Any:
    if array.shape:
        raise TypeError(
            f"An array of shape {array.shape} is no number. Index it, or give it to numpy.asarray."
        )
    return array.item()


class ArrayMethods:
    """`add_methods` gives these to the bindings' class, which cannot have a Python base."""

    @property
    def ndim(self: Any) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self: Any) -> int:
        """The number of elements."""
        return int(math.prod(self.shape))

    @property
    def itemsize(self: Any) -> int:
        """The bytes of one element."""
        return _core.element_bytes(self)

    @property
    def nbytes(self) -> int:
        """The bytes of all elements."""
        return self.size * self.itemsize

    @property
    def strides(self: Any) -> tuple[int, ...]:
        """The bytes from one element to the next along each axis."""
        return tuple(stride * self.itemsize for stride in _core.element_strides(self))

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return self.transpose()

    # Views

    def reshape(self: Any, *shape: Any) -> Array:
        """Give the elements another shape, in row-major order.

        Args:
            shape: The sizes, one by one or in a tuple. One may be -1, for whatever is left.

        Returns:
            A view if the strides allow one, and else a copy.

        Raises:
            ValueError: The shape has another number of elements.
        """
        return views.reshaped(self, shape)

    def transpose(self: Any, *axes: Any) -> Array:
        """Put the axes in another order.

        Args:
            axes: The order, one by one or in a tuple; by default the reverse.

        Returns:
            A view.

        Raises:
            ValueError: They do not name each axis once.
        """
        return views.transposed(self, axes)

    def swapaxes(self: Any, axis1: int, axis2: int) -> Array:
        """Exchange two axes.

        Args:
            axis1, axis2: The axes.

        Returns:
            A view.

        Raises:
            ValueError: There is no such axis.
        """
        return views.swapped(self, axis1, axis2)

    def __getitem__(self: Any, index: Any) -> Array:
        view = views.sliced(self, _entries(index))
        if view is not None:
            return view
        return from_bits(np.array(bits_of(self)[_numpy_index(index)]), self.dtype, self.device)

    def __setitem__(self: Any, index: Any, value: Any) -> None:
        if not _core.is_writable(self):
            raise ValueError("This array is read-only. Write to its copy() instead.")
        bits = bits_of(asarray(value, self.dtype))
        view = views.sliced(self, _entries(index))
        target, rest = (self, _numpy_index(index)) if view is None else (view, (...,))
        if _core.is_addressable(target):
            bits_of(target)[rest] = bits
        else:
            _scatter(target, rest, bits)

    def __len__(self: Any) -> int:
        if not self.shape:
            raise TypeError("An array with no axis has no length. Call item() for its value.")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    # Copies

    def copy(self: Any) -> Array:
        """Copy the elements.

        Returns:
            A writable, row-major array on the same device.
        """
        return _core.copy_of_array(self)

    def astype(self: Any, dtype: Any, *, copy: bool = True) -> Array:
        """Cast the elements as numpy does. Those of a GPU go by way of the host.

        Args:
            dtype: The new type, as any framework names it. "bfloat16" and "fp8" work too.
            copy: Whether to copy an array that has that type already.

        Returns:
            An array on the same device.

        Raises:
            TypeError: The dtype is unknown.
        """
        name = parse_dtype("astype", dtype)
        if name != self.dtype:
            return from_values(values_of(self), name, self.device)
        array: Array = self.copy() if copy else self
        return array

    def tolist(self: Any) -> Any:
        """Read the elements.

        Returns:
            Python's numbers in nested lists, or one number if the array has no axis.
        """
        return values_of(self).tolist()

    def item(self: Any, *index: Any) -> Any:
        """Read one element.

        Args:
            index: Its place in row-major order, or along each axis. One element needs none.

        Returns:
            A Python number.

        Raises:
            ValueError: There is no index, but more elements than one.
            IndexError: There is no such element.
        """
        return values_of(self).item(*index)

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return pickles.reduce(self)

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, _: object) -> Array:
        return self.copy()

    def __jax_array__(self: Any) -> Any:
        """JAX would take the name in `dtype` for a value."""
        return sys.modules["jax.numpy"].asarray(to_numpy(self))

    def __repr__(self: Any) -> str:
        described = f"dtype={self.dtype}, device={self.device})"
        is_shortened = self.size > np.get_printoptions()["threshold"]
        if is_shortened or self.size == 0:
            described = f"shape={self.shape}, {described}"
        try:
            text = _elements_text(self, is_shortened)
        except TypeError:  # numpy has no such dtype
            text = "..."
        return f"kvx.Array({text}, {described}"

    # An index that names one element gives an array with no axis, which acts as its number.

    def __bool__(self: Any) -> bool:
        # Programs tell an array from None by its truth, whatever it holds.
        return bool(self.shape or self.item())

    def __int__(self: Any) -> int:
        return int(_value_of_scalar(self))

    def __float__(self: Any) -> float:
        return float(_value_of_scalar(self))

    def __complex__(self: Any) -> complex:
        return complex(_value_of_scalar(self))

    def __index__(self: Any) -> int:
        return _options.integer("the value", _value_of_scalar(self), "Array")

    def __eq__(self: Any, other: Any) -> Any:
        # A plain False would make `array[array == 1]` pick nothing, without a word.
        if self.shape and not isinstance(other, Number):
            return NotImplemented
        return _value_of_scalar(self) == other

    def __lt__(self: Any, other: Any) -> Any:
        return _value_of_scalar(self) < other

    def __le__(self: Any, other: Any) -> Any:
        return _value_of_scalar(self) <= other

    def __gt__(self: Any, other: Any) -> Any:
        return _value_of_scalar(self) > other

    def __ge__(self: Any, other: Any) -> Any:
        return _value_of_scalar(self) >= other

    def __hash__(self: Any) -> int:
        is_number = not self.shape and self == self  # NaN is none.
        return hash(self.item()) if is_number else id(self)

    def __format__(self: Any, spec: str) -> str:
        return format(_value_of_scalar(self), spec) if spec else str(self)

    def __contains__(self: Any, value: Any) -> bool:
        return values_of(asarray(value)) in values_of(self)


def _elements_text(array: Array, is_shortened: bool) -> str:
    """Only the elements that it shows are decoded."""
    edge = np.get_printoptions()["edgeitems"]
    bits = bits_of(array)
    for axis, size in enumerate(array.shape):
        if is_shortened and size > 2 * edge:
            # The one more element makes numpy print its dots.
            bits = bits[(slice(None),) * axis + ([*range(edge), 0, *range(-edge, 0)],)]
    threshold = 0 if is_shortened else sys.maxsize
    values = decode(bits, array.dtype)
    return np.array2string(values, separator=", ", prefix="kvx.Array(", threshold=threshold)


def add_methods() -> None:
    for name, member in vars(ArrayMethods).items():
        if callable(member):
            setattr(Array, name, untraced(member))
        elif isinstance(member, property):
            setattr(Array, name, member)
