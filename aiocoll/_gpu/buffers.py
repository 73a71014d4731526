"""Users' GPU buffers as `DeviceArray`s, new ones for results, and the streams that they follow."""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from aiocoll_transports.devices.cuda.driver import Mark, load, using
from aiocoll_transports.devices.memory import Array, DeviceArray, Origin
from aiocoll_transports.devices.span import array_at

# The device types of dlpack.h that are CUDA's: plain and managed.
DLPACK_DEVICES = (2, 13)

# A call's `stream=`, while its arguments are being looked at.
_given_stream: ContextVar[tuple[int | None, int] | None] = ContextVar("stream", default=None)


def read_stream(stream: Any, argument: str = "stream") -> tuple[int | None, int]:
    """A stream's device, if it names one, and its handle."""
    if hasattr(stream, "cuda_stream"):
        return stream.device.index, stream.cuda_stream
    if hasattr(stream, "ptr") and hasattr(stream, "wait_event"):  # CuPy's
        return stream.device_id if stream.device_id >= 0 else None, stream.ptr
    if hasattr(stream, "__cuda_stream__"):
        return None, stream.__cuda_stream__()[1]
    raise TypeError(
        f"{argument}={stream!r:.80} is not a CUDA stream; pass one of CuPy's or torch's, "
        "or wrap a raw handle in cupy.cuda.ExternalStream"
    )


@contextlib.contextmanager
def following(stream: object) -> Iterator[None]:
    """Buffers that are viewed inside follow `stream`, and not the current one."""
    token = _given_stream.set(read_stream(stream))
    try:
        yield
    finally:
        _given_stream.reset(token)


def from_cupy(array: Any, *, is_new: bool = False) -> Array:
    device = array.data.device_id
    if device < 0:  # an empty array has no memory
        device = load().cuda.runtime.getDevice()
    stream = load().cuda.get_current_stream(device).ptr
    view = array_at(DeviceArray, array.data.ptr, array.dtype, array.shape, array.strides, array)
    return _placed(view, device, stream, is_new)


def from_tensor(tensor: Any, dtype: np.dtype[Any], *, is_new: bool = False) -> Array:
    load()
    stream = sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    shape, owner = tuple(tensor.shape), (tensor, tensor.untyped_storage())
    view = array_at(DeviceArray, tensor.data_ptr(), dtype, shape, strides, owner)
    return _placed(view, tensor.device.index, stream, is_new)


def from_dlpack(producer: Any) -> Array:
    """The producer makes CuPy's current stream wait for it."""
    with using(producer.__dlpack_device__()[1]):
        return from_cupy(load().from_dlpack(producer), is_new=True)


def _placed(view: DeviceArray, device: int, stream: int, is_new: bool) -> Array:
    # A pool hands out memory that its stream may still be using, so a new array follows that stream.
    given_device, handle = (None if is_new else _given_stream.get()) or (device, stream)
    view.origin = Origin(device, Mark(device if given_device is None else given_device, handle))
    return view


def new_cupy(device: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, Any]:
    with using(device):
        try:
            array = load().empty(shape, dtype)
        except (TypeError, ValueError) as error:
            raise TypeError(f"like: CuPy cannot hold the result, which is {dtype}; use like=numpy") from error
        return from_cupy(array, is_new=True), array


def new_tensor(like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, Any]:
    torch = sys.modules["torch"]
    if not dtype.isnative or not isinstance(getattr(torch, dtype.name, None), torch.dtype):
        raise TypeError(f"like: torch cannot hold the result, which is {dtype}; use like=numpy")
    tensor = like.new_empty(shape, dtype=getattr(torch, dtype.name))
    return from_tensor(tensor, dtype, is_new=True), tensor
