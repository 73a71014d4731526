"""Between torch's tensors and NumPy's arrays, with no copy."""

import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocoll._buffers.advice import refusal
from aiocoll._buffers.descriptions import number_type
from aiocoll._buffers.libraries import imported
from aiocoll._engine import storages
from aiocoll._gpu import buffers as gpu
from aiocoll_transports.devices.dtypes import STAND_INS, torch_type
from aiocoll_transports.devices.memory import LARGEST_RESOLVED, LazyArray
from aiocoll_transports.devices.span import array_at

_LAZY_TYPES = ("complex64", "complex128", "float32", "float64")


def view(tensor: Any, argument: str, writable: bool, *, holds: bool = True) -> NDArray[Any]:
    """With `holds`, a host tensor cannot be resized while the view lives."""
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(
            f"{argument} is a tensor on {tensor.device}, not in host or CUDA memory; pass {argument}.cpu()"
        )
    if tensor.is_nested:
        raise TypeError(f"{argument} is a nested tensor; pass each tensor of {argument}.unbind()")
    if tensor.layout is not sys.modules["torch"].strided:
        raise refusal(tensor, argument, writable)
    if tensor.is_conj() or tensor.is_neg():
        return _view_lazy(tensor, argument, writable, holds)
    return _view_memory(tensor, argument, holds)


def _view_lazy(tensor: Any, argument: str, writable: bool, holds: bool) -> NDArray[Any]:
    if writable:
        raise ValueError(
            f"{argument} is a lazily conjugated or negated view, which cannot be written; "
            f"pass {argument}.resolve_conj().resolve_neg()"
        )
    if tensor.is_cuda:
        if gpu.stream_is_given():  # torch would resolve it on the current stream
            raise ValueError(
                f"{argument} is a lazily conjugated or negated view, which cannot follow stream=; "
                f"pass {argument}.resolve_conj().resolve_neg(), made on that stream"
            )
    elif tensor.nbytes > LARGEST_RESOLVED and _type_name(tensor.dtype) in _LAZY_TYPES:
        lazy: LazyArray = _view_memory(tensor, argument, holds).view(LazyArray)
        lazy.pending = (np.conjugate,) * tensor.is_conj() + (np.negative,) * tensor.is_neg()
        return lazy
    return _view_memory(tensor.resolve_conj().resolve_neg(), argument, holds)


def _view_memory(tensor: Any, argument: str, holds: bool) -> NDArray[Any]:
    try:
        dtype = element_type(tensor.dtype)
        return gpu.from_tensor(tensor, dtype) if tensor.is_cuda else _view_on_host(tensor, dtype, holds)
    except (TypeError, RuntimeError) as error:
        if isinstance(tensor, imported("torch.masked", "MaskedTensor")):
            raise refusal(tensor, argument, writable=False) from None
        raise TypeError(
            f"{argument} is a {type(tensor).__name__} of {tensor.dtype} that cannot be used as a buffer "
            f"({error}); pass a plain tensor of numbers"
        ) from error


def _view_on_host(tensor: Any, dtype: np.dtype[Any], holds: bool) -> NDArray[Any]:
    """`Tensor.numpy()` would forbid resizing the tensor ever after."""
    shape, count, itemsize = tuple(tensor.shape), tensor.numel(), dtype.itemsize
    if not count:
        return np.empty(shape, dtype)
    storage = tensor.untyped_storage()
    if not (start := storage.data_ptr()):
        raise RuntimeError("it has no memory of its own")
    address, strides, extent = tensor.data_ptr(), None, count * itemsize
    if not tensor.is_contiguous():
        strides = tuple([stride * itemsize for stride in tensor.stride()])
        extent = itemsize + sum([(length - 1) * step for length, step in zip(shape, strides, strict=True)])
    if address + extent > start + storage.nbytes():
        raise RuntimeError(f"its storage has only {storage.nbytes()} bytes, too few for its shape")
    owner = storages.hold(storage) if holds else storage
    array: NDArray[Any] = array_at(np.ndarray, address, dtype, shape, strides, owner)
    return array


def element_type(dtype: Any) -> np.dtype[Any]:
    """NumPy's type for one of torch's, or its stand-in."""
    return number_type(_type_name(dtype))


@functools.cache
def _type_name(dtype: Any) -> str:
    return str(dtype) if str(dtype) in STAND_INS else str(dtype).removeprefix("torch.")


def wrap(array: NDArray[Any]) -> Any:
    torch, dtype = sys.modules["torch"], array.dtype
    is_extension = dtype.kind == "V" or dtype.type.__module__ == "ml_dtypes"
    if is_extension and (theirs := torch_type(dtype)) is not None:
        return torch.from_numpy(array.view(f"i{dtype.itemsize}")).view(theirs)
    return torch.from_numpy(array)
