"""Users' buffers as NumPy views, and results as the kind of array that they passed."""

import ctypes
import functools
import importlib
import re
import reprlib
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocoll import _dlpack
from aiocoll._descriptions import describe, number_type, parse
from aiocoll._gpu import buffers as gpu
from aiocoll_transports.devices.cuda.driver import load as load_cupy

__all__ = ["check_like", "describe", "new_like", "parse", "view", "wrap_like"]

# torch and ml_dtypes both have these names, but promise no common layout.
_SUB_BYTE_INTEGER = re.compile(r"u?int[1-7]")


def view(obj: object, argument: str, *, writable: bool) -> NDArray[Any]:
    """A plain NumPy array over the memory of `obj`, with its strides. Errors blame `argument`.

    Over a GPU's memory it is a `DeviceArray`.
    Only an input with no such memory is copied: a scalar, or a lazily conjugated or negated tensor.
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
            copier = "bytearray" if type(obj) is bytes else "np.array"
            raise ValueError(
                f"{argument} ({_shown(obj, array)}) is read-only, but this call writes to it; "
                f"pass a writable copy, such as {copier}({argument})"
            )
    return array


def new_like(
    like: Any, shape: tuple[int, ...], dtype: np.dtype[Any], on_host: Callable[..., NDArray[Any]] = np.empty
) -> tuple[NDArray[Any], Any]:
    """Uninitialised memory for a result, as a view and as `like`'s kind of array on `like`'s device."""
    if like is not None and type(like) is not np.ndarray:
        like = check_like(like)
        if isinstance(like, _imported("torch", "Tensor")):
            if getattr(like, "is_cuda", False):
                return gpu.new_tensor(like, shape, dtype)
        elif not isinstance(like, type) and hasattr(like, "__dlpack_device__"):
            kind, device = like.__dlpack_device__()
            if kind in gpu.DLPACK_DEVICES:
                return gpu.new_cupy(device, shape, dtype)
    array = on_host(shape, dtype)
    return array, wrap_like(array, like)


def wrap_like(array: NDArray[Any], like: object) -> Any:
    """`array` as the kind of array that `like` (an instance, type, module or name) is, without a copy.

    It stays a NumPy array where that kind cannot be made from DLPack, and where `like` is None.
    """
    if like is None or type(like) is np.ndarray:
        return array
    namespace = _namespace(check_like(like))
    if namespace is np or not hasattr(namespace, "from_dlpack"):
        return array
    try:
        if namespace is sys.modules.get("torch"):
            return _to_tensor(array, namespace)
        return _dlpack.from_numpy(array, namespace.from_dlpack)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise TypeError(
            f"like: {namespace.__name__} cannot hold the result, which is "
            f"{describe(array.dtype, array.shape):.80}; use like=numpy"
        ) from error


def check_like(like: object) -> object:
    """`like`, with a library's name turned into the library, and CuPy into an array on the current GPU."""
    if like is None:
        return None
    if like is sys.modules.get("cupy") or like is _imported("cupy", "ndarray"):
        like = "cupy"
    if not isinstance(like, str) or isinstance(like, np.str_):
        return like
    name = like.strip().lower()
    if name == "cupy":
        return load_cupy().empty(0)
    if name not in ("numpy", "torch"):
        raise ValueError(
            f"like={like!r:.80} names no kind of array; give 'numpy', 'torch', 'cupy', or an example array"
        )
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ValueError(f"like={like!r} cannot be imported ({error}); install it, or give 'numpy'") from None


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


def _imported(module: str, name: str) -> type | tuple[()]:
    """A class for `isinstance`. If its module has not been imported, nothing can be one."""
    return getattr(sys.modules.get(module), name, ())


def _as_array(obj: Any, argument: str, writable: bool) -> NDArray[Any]:
    if isinstance(obj, _imported("torch", "Tensor")):
        return _from_tensor(obj, argument, writable)
    if isinstance(obj, _imported("cupy", "ndarray")):
        return gpu.from_cupy(obj)
    if isinstance(obj, _imported("numpy.ma", "MaskedArray")):
        raise TypeError(
            f"{argument} is a masked array, and its mask would be ignored; "
            f"pass {argument}.filled(value) or {argument}.data"
        )
    if isinstance(obj, np.ndarray):
        return np.asarray(obj)
    if isinstance(obj, np.generic | int | float | complex):
        if writable:
            raise TypeError(
                f"{argument}={reprlib.repr(obj)} is a scalar, which cannot be written in place; "
                f"pass np.array({argument})"
            )
        return np.asarray(obj)
    if isinstance(obj, list | tuple | Mapping):
        raise TypeError(
            f"{argument} is a {type(obj).__name__} of {len(obj)} items, not a buffer; use np.array for "
            "numbers, aiocoll.Replicas for copies of one buffer, or allreduce_many for separate arrays"
        )
    exports_dlpack = hasattr(obj, "__dlpack__") and hasattr(obj, "__dlpack_device__")
    if exports_dlpack and (device := obj.__dlpack_device__()[0]) not in _dlpack.HOST_DEVICES:
        if device in gpu.DLPACK_DEVICES:
            return gpu.from_dlpack(obj)
        raise TypeError(
            f"{argument} is a {type(obj).__name__} on a GPU or other device (DLPack type {int(device)}) "
            "that is not CUDA's; copy it to the host"
        )
    try:
        return _from_exporter(obj, exports_dlpack)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise TypeError(
            f"{argument}={reprlib.repr(obj)} cannot be used as a buffer ({error}); "
            "pass a NumPy array, a CPU tensor, or an object with the buffer protocol or DLPack"
        ) from error


def _from_exporter(obj: Any, exports_dlpack: bool) -> NDArray[Any]:
    if isinstance(obj, ctypes.Array | ctypes.Structure | ctypes.Union):
        # The format strings of ctypes leave out padding, so read the layout from the type.
        return np.ndarray((), np.dtype(type(obj)), memoryview(obj))
    try:
        return np.asarray(memoryview(obj))
    except (TypeError, ValueError, BufferError):
        if not exports_dlpack:
            raise
    return _dlpack.to_numpy(obj)


class _TensorMemory:
    """Lends NumPy a tensor's memory. `Tensor.numpy()` would forbid resizing that tensor ever after."""

    __slots__ = ("__array_interface__", "storage")

    def __init__(self, tensor: Any, dtype: np.dtype[Any]) -> None:
        self.storage = tensor.untyped_storage()
        if not self.storage.data_ptr():
            raise RuntimeError("it has no memory of its own")
        itemsize = dtype.itemsize
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": f"|V{itemsize}",
            "shape": tuple(tensor.shape),
            "strides": None if tensor.is_contiguous() else tuple(s * itemsize for s in tensor.stride()),
        }


def _from_tensor(tensor: Any, argument: str, writable: bool) -> NDArray[Any]:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(
            f"{argument} is a tensor on {tensor.device}, not in host or CUDA memory; pass {argument}.cpu()"
        )
    if tensor.is_nested:
        raise TypeError(f"{argument} is a nested tensor; pass each tensor of {argument}.unbind()")
    if tensor.layout is not sys.modules["torch"].strided:
        raise TypeError(f"{argument} is a tensor of layout {tensor.layout}; pass {argument}.to_dense()")
    if tensor.is_conj() or tensor.is_neg():
        if writable:
            raise ValueError(
                f"{argument} is a lazily conjugated or negated view, which cannot be written; "
                f"pass {argument}.resolve_conj().resolve_neg()"
            )
        tensor = tensor.resolve_conj().resolve_neg()
    try:
        dtype = _numpy_type(tensor.dtype)
        if tensor.is_cuda:
            return gpu.from_tensor(tensor, dtype)
        if not tensor.numel():
            return np.empty(tensor.shape, dtype)
        return np.asarray(_TensorMemory(tensor, dtype)).view(dtype)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"{argument} is a {type(tensor).__name__} of {tensor.dtype} that cannot be used as a buffer "
            f"({error}); pass a plain tensor of numbers"
        ) from error


@functools.cache
def _numpy_type(torch_type: Any) -> np.dtype[Any]:
    name = str(torch_type).removeprefix("torch.")
    if _SUB_BYTE_INTEGER.fullmatch(name):
        raise TypeError("its elements are smaller than a byte")
    return number_type(name)


def _to_tensor(array: NDArray[Any], torch: Any) -> Any:
    name = array.dtype.type.__name__
    extension = array.dtype.type.__module__ == "ml_dtypes" and not _SUB_BYTE_INTEGER.fullmatch(name)
    if extension and array.dtype.isnative and hasattr(torch, name):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return torch.from_numpy(array)


def _namespace(like: Any) -> Any:
    """The module that makes arrays of the same kind as `like`."""
    if isinstance(like, ModuleType):
        return like
    kind = like if isinstance(like, type) else type(like)
    if issubclass(kind, _imported("torch", "Tensor")):
        return sys.modules["torch"]
    if issubclass(kind, np.ndarray | np.generic):
        return np
    if kind is not like and hasattr(like, "__array_namespace__"):
        return like.__array_namespace__()
    return sys.modules.get(kind.__module__.partition(".")[0]) if hasattr(kind, "__dlpack__") else np
