"""Results as the kind of array that the user passed or asked for."""

import contextlib
import importlib
import math
import reprlib
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from aiocoll._buffers import dlpack, tensors
from aiocoll._buffers.advice import is_tracer
from aiocoll._buffers.descriptions import describe
from aiocoll._buffers.libraries import imported
from aiocoll._buffers.views import view
from aiocoll._engine.plans import Unmade as Unmade
from aiocoll._gpu import buffers as gpu
from aiocoll_transports.devices.cuda.driver import load as load_cupy
from aiocoll_transports.devices.dtypes import numpy_type, same_type, torch_type
from aiocoll_transports.devices.span import address_of

_Allocator: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]

_NAMES = ("numpy", "torch", "jax", "cupy")
_CHOICES = f"give {', '.join(map(repr, _NAMES))}, or an example array on the host or a CUDA GPU"
# Libraries share memory that is aligned so, and copy any other.
_ALIGNMENT = 64


def made(result: Any) -> Any:
    return result.make() if type(result) is Unmade else result


class Kind:
    """A kind of array, on a device. This one is NumPy's."""

    name = "numpy"
    is_on_gpu = False

    def check(self, dtype: np.dtype[Any]) -> None:
        """Refuse a type that this kind cannot hold."""

    def new(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], allocate: _Allocator = np.empty
    ) -> tuple[NDArray[Any], Any]:
        """Uninitialised memory for the call to fill, and its result, which may be `Unmade`."""
        array = allocate(shape, dtype)
        return array, self.wrap(array)

    def wrap(self, array: NDArray[Any]) -> Any:
        """The result for host memory that has yet to be filled."""
        dtype = numpy_type(array.dtype)
        return array if dtype is array.dtype else array.view(dtype)

    def _refusal(self, dtype: np.dtype[Any], fix: str = "use like=numpy, or pass out") -> TypeError:
        return TypeError(
            f"like: {self.name} cannot hold the result, whose type is {describe(dtype, ())[:-2]:.80}; {fix}"
        )


class _Torch(Kind):
    name = "torch"

    def check(self, dtype: np.dtype[Any]) -> None:
        if torch_type(dtype) is None:
            raise self._refusal(dtype)

    def wrap(self, array: NDArray[Any]) -> Any:
        try:
            return tensors.wrap(array)
        except (TypeError, ValueError) as error:
            raise self._refusal(array.dtype) from error


class _OnGpu(Kind):
    is_on_gpu = True

    def __init__(self, new: Callable[[tuple[int, ...], np.dtype[Any]], tuple[NDArray[Any], Any]]) -> None:
        self._new = new

    def new(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], allocate: _Allocator = np.empty
    ) -> tuple[NDArray[Any], Any]:
        return self._new(shape, dtype)


class _Foreign(Kind):
    """That of a library which may copy what it is given, or change its type."""

    def __init__(self, namespace: Any) -> None:
        self.namespace, self.name = namespace, getattr(namespace, "__name__", "its library")

    def check(self, dtype: np.dtype[Any]) -> None:
        self._make(np.zeros(1, dtype))

    def new(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], allocate: _Allocator = np.empty
    ) -> tuple[NDArray[Any], Any]:
        room = allocate((math.prod(shape) * dtype.itemsize + _ALIGNMENT,), np.dtype(np.uint8))
        array = np.ndarray(shape, dtype, room, -address_of(room) % _ALIGNMENT)
        return array, self.wrap(array)

    def wrap(self, array: NDArray[Any]) -> Any:
        self.check(array.dtype)
        return Unmade(partial(self._make, array))

    def _make(self, array: NDArray[Any]) -> Any:
        try:
            result = dlpack.from_numpy(array, self.namespace.from_dlpack)
            seen = view(result, "result", writable=False)
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            raise self._refusal(array.dtype) from error
        if not same_type(seen.dtype, array.dtype) or seen.shape != array.shape:
            raise self._refusal(array.dtype)
        return result


class _Jax(_Foreign):
    def __init__(self, example: Any) -> None:
        super().__init__(jax := sys.modules["jax"])
        is_array = isinstance(example, jax.Array)
        self._first = next(iter(example.devices())) if is_array else jax.local_devices(backend="cpu")[0]
        self.device = example.device if is_array else self._first
        # A committed array cannot be used together with one on other devices, and makes jit compile again.
        self._is_committed = not is_array or example.committed
        self.x64 = jax.config.jax_enable_x64

    def check(self, dtype: np.dtype[Any]) -> None:
        dtype = numpy_type(dtype)
        with self._as_at_the_call():
            if dtype.isnative and self.namespace.dtypes.canonicalize_dtype(dtype) != dtype:
                raise self._refusal(dtype, "turn on jax_enable_x64, use like=numpy, or pass out")
        self._put(np.zeros(1, dtype), self._first)  # one element cannot be sharded

    def _make(self, array: NDArray[Any]) -> Any:
        if self._is_committed:
            return self._put(array, self.device)
        with self.namespace.default_device(self._first):
            return self._put(array, None)

    def _put(self, array: NDArray[Any], device: Any) -> Any:
        try:
            with self._as_at_the_call():
                return self.namespace.device_put(array.view(numpy_type(array.dtype)), device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._refusal(array.dtype) from error

    def _as_at_the_call(self) -> Any:
        """The call may have been made in a `with jax.enable_x64()` block, which may have ended since."""
        jax = self.namespace
        if jax.config.jax_enable_x64 == self.x64:
            return contextlib.nullcontext()
        return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(self.x64)


_NUMPY, _TORCH = Kind(), _Torch()


def kind_of(buf: object) -> Kind:
    """That of results for this input: NumPy's where its own cannot be made, as for bytes or a scalar."""
    return _NUMPY if buf is None or type(buf) is np.ndarray else _find(buf) or _NUMPY


def jax_kind(example: object) -> Kind:
    """For a result with the shape of `example`, which may then be spread over devices as that is."""
    return _Jax(example)


def check_like(like: object, otherwise: object = None) -> Kind:
    """The kind that an array, type, module or name asks for. For None, that of the input `otherwise`."""
    if like is None or isinstance(like, Kind):
        return like or kind_of(otherwise)
    example: Any = _import(like) if isinstance(like, str) and not isinstance(like, np.str_) else like
    if (kind := _find(example)) is None:
        is_placed = not isinstance(like, type) and not is_tracer(like) and hasattr(like, "device")
        shown = f"a {type(like).__name__} on {example.device}" if is_placed else reprlib.repr(like)
        raise TypeError(f"like is {shown}, and no result of that kind can be made; {_CHOICES}")
    return kind


def _import(like: str) -> ModuleType:
    name = like.strip().lower()
    if name not in _NAMES:
        raise ValueError(f"like={like!r:.80} names no kind of array; {_CHOICES}")
    try:
        module: ModuleType = load_cupy() if name == "cupy" else importlib.import_module(name)
    except ImportError as error:
        raise ValueError(f"like={like!r} cannot be imported ({error}); install it, or give 'numpy'") from None
    return module


def _find(like: Any) -> Kind | None:
    if isinstance(like, ModuleType):
        return _of_library(like)
    cls = like if isinstance(like, type) else type(like)
    if issubclass(cls, np.ndarray | np.generic):
        return _NUMPY
    if issubclass(cls, imported("torch", "Tensor")):
        if cls is not like and like.is_cuda:
            return _OnGpu(partial(gpu.new_tensor, like))
        return _TORCH if cls is like or like.is_cpu or like.is_meta else None
    if is_tracer(like):
        return None
    if cls is not like and hasattr(like, "__dlpack_device__"):
        try:
            device_type, device = like.__dlpack_device__()
        except (BufferError, TypeError):  # it is spread over several devices, or is Arrow's with nulls
            return None
        if device_type in gpu.DLPACK_DEVICES:
            return _OnGpu(partial(gpu.new_cupy, device))
        if device_type not in dlpack.HOST_DEVICES:
            return None
    if isinstance(like, imported("jax", "Array")) or issubclass(cls, imported("jax", "Array")):
        return _Jax(like)
    if cls is not like and hasattr(like, "__array_namespace__"):
        return _of_library(like.__array_namespace__())
    return (
        _of_library(sys.modules.get(cls.__module__.partition(".")[0])) if hasattr(cls, "__dlpack__") else None
    )


def _of_library(namespace: Any) -> Kind | None:
    match getattr(namespace, "__name__", None):
        case "numpy":
            return _NUMPY
        case "torch":
            return _TORCH
        case "jax" | "jax.numpy" | "jaxlib":
            return _Jax(None)
        case "cupy":
            return _find(load_cupy().empty(0))  # on the GPU that is current now
    return _Foreign(namespace) if hasattr(namespace, "from_dlpack") else None
