"""Users' buffers as NumPy views."""

import ctypes
import mmap
import reprlib
from array import array as TypedArray
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocoll._buffers import dlpack, tensors
from aiocoll._buffers.advice import check_tree, refusal
from aiocoll._buffers.descriptions import describe
from aiocoll._buffers.libraries import imported
from aiocoll._gpu import buffers as gpu
from aiocoll_transports.devices.memory import LazyArray
from aiocoll_transports.devices.span import address_of
from aiocoll_transports.errors import DeviceError

_EXPORT_THEIR_OWN = (bytearray, memoryview, mmap.mmap, TypedArray)


def view(obj: object, argument: str, *, writable: bool) -> NDArray[Any]:
    """A plain NumPy array over the memory of `obj`, with its strides. Errors blame `argument`.

    Over a GPU's memory it is a `DeviceArray`.
    Only an input with no such memory is copied: a scalar, or a lazily conjugated or negated tensor
    that is too small to be a `LazyArray`.
    """
    array = obj if type(obj) is np.ndarray else _as_array(obj, argument, writable)
    if array.dtype.hasobject:
        raise TypeError(
            f"{argument} holds Python objects (dtype {array.dtype!s:.80}), which mean nothing to another "
            "process; convert it with astype to numbers or fixed-width strings, or serialise it to bytes"
        )
    if writable:
        flags = array.flags
        if not flags.forc and _may_overlap_itself(array):
            raise ValueError(
                f"{argument} ({_shown(obj, array)} with strides {array.strides}) has elements that share "
                "memory, so it cannot hold a result; pass a contiguous copy"
            )
        if not flags.writeable:
            check_tree(obj, argument)
            copier = "bytearray" if type(obj) is bytes else "np.array"
            raise ValueError(
                f"{argument} ({_shown(obj, array)}) is read-only, but this call writes to it; "
                f"pass a writable copy, such as {copier}({argument})"
            )
    return array


def check_lasting(arrays: list[NDArray[Any]], again: Iterable[object], name: Callable[[int], str]) -> None:
    """Refuse a container whose buffers, looked up `again`, are not the `arrays` that would be written."""
    for index, (array, buffer) in enumerate(zip(arrays, again, strict=False)):
        if not _is_same_memory(array, view(buffer, name(index), writable=False)) and not _maps_a_file(buffer):
            raise TypeError(
                f"{name(index)} is a new array at each look-up, so what this call writes would be lost; "
                "load the arrays into a dict or list first, and pass that"
            )


def _is_same_memory(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return not a.size or address_of(a) == address_of(b)


def _maps_a_file(buffer: object) -> bool:
    return isinstance(buffer, np.memmap) and buffer.mode in ("r+", "w+")


def _shown(obj: object, array: NDArray[Any]) -> str:
    return f"{type(obj).__name__} of {describe(array.dtype, array.shape):.80}"


def _may_overlap_itself(array: NDArray[Any]) -> bool:
    """False if each axis steps over all that the finer ones span, as in any slice or transpose."""
    span = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < span:
            return True
        span += stride * (length - 1)
    return False


def _as_array(obj: Any, argument: str, writable: bool) -> NDArray[Any]:
    if isinstance(obj, imported("torch", "Tensor")):
        return tensors.view(obj, argument, writable)
    if isinstance(obj, imported("cupy", "ndarray")):
        return gpu.from_cupy(obj)
    if isinstance(obj, imported("numpy.ma", "MaskedArray")):
        raise refusal(obj, argument, writable)
    if isinstance(obj, np.ndarray):
        return obj if type(obj) is LazyArray else np.asarray(obj)
    if isinstance(obj, np.generic | int | float | complex):
        if writable:
            raise TypeError(
                f"{argument}={reprlib.repr(obj)} is a scalar, which cannot be written in place; "
                f"pass np.array({argument})"
            )
        return np.asarray(obj)
    if isinstance(obj, list | tuple | Mapping):
        raise refusal(obj, argument, writable)
    array, is_copy = _exported(obj, argument, writable)
    if not (writable and array.flags.writeable) or type(obj) in _EXPORT_THEIR_OWN:
        return array
    # Not every copy says so.
    if is_copy or not _is_same_memory(array, _exported(obj, argument, writable)[0]):
        raise ValueError(
            f"{argument} ({_shown(obj, array)}) exports a copy of its data, so what this call writes "
            "would be lost; pass an array that shares its memory, such as a NumPy array"
        )
    return array


def _exported(obj: Any, argument: str, writable: bool) -> tuple[NDArray[Any], bool]:
    """A view of what `obj` exports, and whether it says that this is a copy."""
    try:
        exports_dlpack = hasattr(obj, "__dlpack__") and hasattr(obj, "__dlpack_device__")
        device = obj.__dlpack_device__()[0] if exports_dlpack and not _is_sharded(obj) else None
        if device in gpu.DLPACK_DEVICES:
            return dlpack.to_numpy(obj)
        if device is None or device in dlpack.HOST_DEVICES:
            return _exported_on_host(obj, exports_dlpack)
    except DeviceError:
        raise
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        if str(error).startswith("memoryview: a bytes-like"):  # it exports nothing
            raise refusal(obj, argument, writable) from None
        raise refusal(obj, argument, writable, error) from error
    raise TypeError(
        f"{argument} is a {type(obj).__name__} on a GPU or other device (DLPack type {int(device)}) "
        "that is not CUDA's; copy it to the host"
    )


def _is_sharded(obj: Any) -> bool:
    """DLPack cannot describe such an array, so JAX gathers it on the host."""
    return issubclass(type(obj), imported("jax", "Array")) and len(obj.devices()) > 1


def _exported_on_host(obj: Any, exports_dlpack: bool) -> tuple[NDArray[Any], bool]:
    if isinstance(obj, ctypes.Array | ctypes.Structure | ctypes.Union):
        # The format strings of ctypes leave out padding, so read the layout from the type.
        return np.ndarray((), np.dtype(type(obj)), memoryview(obj)), False
    if isinstance(obj, imported("jax", "Array")):  # read-only, and in the types that DLPack lacks too
        return np.asarray(obj), False
    try:
        return np.asarray(memoryview(obj)), False
    except (TypeError, ValueError, BufferError):
        if not exports_dlpack:
            raise
    return dlpack.to_numpy(obj)
