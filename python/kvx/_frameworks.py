"""Tensors on their way from and to numpy, torch, MLX, JAX and CuPy. Only numpy is imported here."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, cast

import numpy as np
import numpy.typing as npt

from . import _core
from ._core import Array

Converter = Callable[[Array], Any]

# DLPack's codes for the types that numpy lacks. They travel as unsigned integers.
EXTENSION_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
UNSIGNED_CODE = 1
_CPU_DEVICE = 1
_CUDA_DEVICES = (2, 13)  # plain and managed memory
_METAL_DEVICE = 8
_IMMUTABLE = ("mlx", "jax")
_ARRAY_MODULES = {"torch": "torch", "mlx": "mlx.core", "jax": "jax.numpy", "cupy": "cupy"}
_FLOAT_TYPES = {"float32": (2, 32), "float16": (2, 16), "bfloat16": (4, 16)}


def from_dlpack(x: object) -> Array:
    """Wrap any framework's tensor, without a copy, as an array that any other framework takes.

    Args:
        x: A tensor with `__dlpack__`, or a DLPack capsule.

    Returns:
        An array that shares the memory of `x`, and keeps it alive. If `x` can only be exported as
        a copy, the array holds that, and no call takes it as a destination.

    Raises:
        TypeError: `x` cannot be shared through DLPack.

    Example:
        >>> array = kvx.from_dlpack(np.zeros((2, 3), np.float16))
        >>> array.shape, array.dtype, array.device
        ((2, 3), 'float16', 'cpu')
    """
    array = _core.take_array("from_dlpack", "x", x)
    if is_capsule(x):
        _core.set_is_copy(array, False)  # whatever a capsule holds, it now lives on as the array
    return array


@cache
def _framework(kind: Any) -> str:
    """The framework that a tensor's class or one of its bases is from, or "" if it is unknown."""
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if "jaxlib" in packages:
        return "jax"
    for name in "numpy", "torch", "mlx", "jax", "cupy":
        if name in packages:
            return name
    return ""


def is_capsule(x: object) -> bool:
    return type(x).__name__ == "PyCapsule"


def is_called_by_jax() -> bool:
    """For `Array.__dlpack__`, which has no frame of its own: whether its caller is JAX's code."""
    caller = sys._getframe().f_back
    return caller is not None and caller.f_globals.get("__name__", "").startswith("jax.")


def to_array(operation: str, name: str, x: Any, *, avoid_copy: bool = False) -> Array:
    """Wrap any tensor. The bindings call this for all but plain numpy arrays and torch tensors."""
    if is_capsule(x):
        return _core.from_capsule(x, False, False)
    if not hasattr(x, "__dlpack__"):
        raise TypeError(
            f"{operation}: {name} is of type {type(x).__name__}, but must be a tensor with "
            "__dlpack__, such as a numpy array. Convert it with numpy.asarray."
        )
    framework = _framework(cast(Hashable, type(x)))
    try:
        if framework == "numpy":
            return _from_numpy(x, avoid_copy)
        if framework == "torch":
            return _from_torch(x, avoid_copy)
        if framework == "mlx" and x.__dlpack_device__()[0] == _METAL_DEVICE:
            _check_mlx_version()
        # The legacy capsules of MLX and JAX cannot say that their arrays are immutable.
        return _export(x, avoid_copy, read_only=framework in _IMMUTABLE)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(
            f"{operation}: {name} cannot be shared through DLPack: {str(error).rstrip('.')}. "
            "Pass a plain, dense array of numbers."
        ) from error


def to_own_array(operation: str, name: str, x: Any) -> Array:
    """Wrap a tensor's own memory if it can be had, and else a copy that is marked as one."""
    return to_array(operation, name, x, avoid_copy=True)


def _from_torch(x: Any, avoid_copy: bool) -> Array:
    torch_converter()  # this connects the bindings to torch, so that they take later tensors
    torch = sys.modules["torch"]
    detached = x.detach()
    resolved = detached.resolve_conj().resolve_neg()  # these copy a lazy view, and no other tensor
    avoid_copy = avoid_copy and type(resolved) is not torch.Tensor  # only a subclass might copy
    if x.is_mps:
        _check_mps_version()
    if x.is_cuda:
        _core.follow_torch_streams()
    # torch exports only from its current GPU.
    with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():
        array = _export(resolved, avoid_copy, from_torch=True)
    if resolved is not detached:
        _core.set_is_copy(array, True)
    return array


def _check_mps_version() -> None:
    """After this, the bindings take MPS tensors by themselves. They also order torch's work."""
    torch = sys.modules["torch"]
    if torch.__version__ < "2.12":  # a TorchVersion, which compares as a version
        raise TypeError(f"MPS tensors need torch 2.12 or later, and this is {torch.__version__}")
    _core.take_mps_tensors()


@cache
def _check_mlx_version() -> None:
    """Earlier releases may reuse a buffer that kvx lent them, or deadlock when they drop it."""
    version = sys.modules["mlx.core"].__version__
    if [int(part) for part in re.findall(r"\d+", version)[:3]] < [0, 32, 5]:
        raise TypeError(f"arrays on the GPU need MLX 0.32.5 or later, and this is {version}")


def _device_of(x: Any) -> str:
    if not hasattr(x, "__dlpack_device__"):
        return "cpu"
    kind, index = x.__dlpack_device__()
    if kind in _CUDA_DEVICES:
        return f"cuda:{index}"
    return "metal" if kind == _METAL_DEVICE else "cpu"


def _capsule(x: Any, *, forbid_copy: bool = False) -> object:
    kind, _, index = _device_of(x).partition(":")
    # The producer makes the stream that kvx will work in wait for the tensor.
    stream = {"stream": _core.current_stream(int(index))} if kind == "cuda" else {}
    if forbid_copy:
        # Not every producer knows `copy`. One that knows it and must copy raises BufferError.
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            return x.__dlpack__(max_version=(1, 0), copy=False, **stream)
    try:
        return x.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:  # a producer from before DLPack 1.0
        return x.__dlpack__(**stream)


def _export(
    x: Any, avoid_copy: bool, *, read_only: bool = False, from_torch: bool = False
) -> Array:
    if not avoid_copy or read_only:
        return _core.from_capsule(_capsule(x), read_only, from_torch)
    try:
        array = _core.from_capsule(_capsule(x, forbid_copy=True), read_only, from_torch)
        is_copy = array.device == "cpu" and _moves_between_exports(x, array)
    except BufferError:
        array = _core.from_capsule(_capsule(x), read_only, from_torch)
        is_copy = True
    if is_copy:
        _core.set_is_copy(array, True)
    return array


def _moves_between_exports(x: Any, first: Array) -> bool:
    """A legacy capsule cannot say that it holds a copy, but a second copy has another address."""
    try:
        second = _core.from_capsule(_capsule(x, forbid_copy=True), False, False)
    except Exception:
        return False  # this producer hands its tensor over only once
    return not _core.is_same_memory(first, second)


def _from_numpy(x: npt.NDArray[Any], avoid_copy: bool) -> Array:
    if not x.dtype.isnative:
        raise TypeError("its byte order is foreign; astype(dtype.newbyteorder('=')) swaps it")
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError("it is a masked array, and its mask would be lost; call filled()")
    code = EXTENSION_CODES.get(x.dtype.name)
    if code is not None:
        return _core.retyped(_from_numpy(x.view(f"u{x.itemsize}"), avoid_copy), code)
    read_only = not x.flags.writeable
    if read_only and np.lib.NumpyVersion(np.__version__) < "2.1.0":
        x = x.copy()  # before 2.1, numpy cannot export a read-only array
    avoid_copy = avoid_copy and type(x) is not np.ndarray  # only a subclass might copy
    return _export(x, avoid_copy, read_only=read_only)


def to_numpy(array: Array) -> npt.NDArray[Any]:
    if array.device != "cpu":
        array = array.to("cpu")
    if array.dtype not in EXTENSION_CODES:
        try:
            return np.asarray(memoryview(array))  # type: ignore[arg-type]
        except BufferError:
            raise TypeError(f"numpy has no {array.dtype}. Give the array to torch.") from None
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError(
            f"numpy has no {array.dtype}. Install ml_dtypes, or ask kvx for float32."
        ) from None
    bits = to_numpy(_core.retyped(array, UNSIGNED_CODE))
    values: npt.NDArray[Any] = bits.view(np.dtype(getattr(ml_dtypes, array.dtype)))
    return values


def as_numpy(array: Array, dtype: npt.DTypeLike | None, copy: bool | None) -> npt.NDArray[Any]:
    """The body of `Array.__array__`, which the bindings call."""
    if copy is False and array.device != "cpu":
        try:
            array.__dlpack__(max_version=(1, 0), dl_device=(_CPU_DEVICE, 0), copy=False)
        except BufferError:
            raise ValueError(
                f"copy is False, but the array is on {array.device} and reaches numpy only as a "
                "copy. Allow one."
            ) from None
    values = to_numpy(array)
    if copy is None:
        return np.asarray(values, dtype)
    return np.array(values, dtype, copy=copy)


@cache
def torch_converter() -> Converter:
    """What turns a result into a torch tensor on the CPU."""
    torch = sys.modules["torch"]
    has_exchange_api = _core.connect_torch(torch.Tensor, os.fsencode(torch._C.__file__))
    return _core.to_torch if has_exchange_api else _importer(torch, "cpu")


def _importer(module: Any, device: str) -> Converter:
    return lambda array: module.from_dlpack(array.to(device))


def converter(like: Any, *, pending: bool = False) -> Converter:
    """What turns a result into the framework of `like`, on its device.

    A `pending` result is not written yet, so it stays an Array where that might take a copy.
    """
    kind: Any = type(like)
    framework = _framework(kind)
    if framework == "numpy":
        return to_numpy
    if framework == "torch" and like.is_cpu:
        return torch_converter()
    if framework == "torch" and like.is_cuda:
        device = str(like.device)
        if torch_converter() is _core.to_torch:
            return lambda x: _core.to_torch_on_gpu(x if x.device == device else x.to(device))
        return _importer(sys.modules["torch"], device)
    if framework and not pending:
        return _importer(sys.modules[_ARRAY_MODULES[framework]], _device_of(like))
    return lambda array: array


def attention_results(convert: Converter, out: Any, result: Array, lse: Array | None) -> Any:
    out = convert(result) if out is None else out
    return out if lse is None else (out, convert(lse))


def dtype_name(dtype: object) -> str:
    """The name of any framework's dtype or scalar type; a string stays as it is."""
    return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]


def float_type(operation: str, dtype: object) -> tuple[int, int]:
    """DLPack's code and width for a type that results can have."""
    try:
        return _FLOAT_TYPES[_core.format_name(dtype_name(dtype))]
    except (KeyError, ValueError):
        raise TypeError(
            f"{operation}: dtype is {dtype!r} but must be float32, float16 or bfloat16."
        ) from None
