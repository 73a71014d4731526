"""Users' GPU buffers as `DeviceArray`s, new ones for results, and the streams that they follow."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from aiocoll._gpu.events import read_stream, record_event
from aiocoll_transports.devices.cuda.driver import current, current_device, load
from aiocoll_transports.devices.dtypes import numpy_type, torch_type
from aiocoll_transports.devices.memory import Array, DeviceArray, Origin
from aiocoll_transports.devices.span import array_at
from aiocoll_transports.errors import DeviceError

# The device types of dlpack.h that are CUDA's: plain and managed.
DLPACK_DEVICES = (2, 13)


class _ChosenStreams(NamedTuple):
    given: object = None
    """The call's `stream=`."""
    at_call: Mapping[tuple[str, int], object] = {}
    """By library and device, the streams that were current when the call was made."""


# That of the call whose buffers are being viewed.
_choice: ContextVar[_ChosenStreams] = ContextVar("streams")


def following(stream: object) -> contextlib.AbstractContextManager[None]:
    """Buffers that are viewed inside follow `stream`, and not the current one."""
    read_stream(stream)
    return _choosing(_ChosenStreams(stream))


def following_later(stream: object) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """`following`, for a call that views its buffers after it has returned.

    With no `stream`, they follow the one that is current now as well as the one that is current then.
    """
    if stream is not None:
        read_stream(stream)
        return partial(following, stream)
    at_call = {(library, device): _current(library, device) for library, device in _devices_in_use()}
    return partial(_choosing, _ChosenStreams(None, at_call)) if at_call else contextlib.nullcontext


@contextlib.contextmanager
def _choosing(choice: _ChosenStreams) -> Iterator[None]:
    token = _choice.set(choice)
    try:
        yield
    finally:
        _choice.reset(token)


def stream_is_given() -> bool:
    return _choice.get(_ChosenStreams()).given is not None


def _devices_in_use() -> Iterator[tuple[str, int]]:
    """Each library that may have chosen a stream, with each of its devices."""
    if sys.modules.get("cupy"):
        with contextlib.suppress(DeviceError):  # there is no GPU
            yield from (("cupy", device) for device in range(load().cuda.runtime.getDeviceCount()))
    if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
        yield from (("torch", device) for device in range(cuda.device_count()))


def _current(library: str, device: int) -> object:
    if library == "cupy":
        return load().cuda.get_current_stream(device)
    return sys.modules["torch"].cuda.current_stream(device)


def _followed(library: str, device: int) -> list[object]:
    given, at_call = _choice.get(_ChosenStreams())
    if given is not None:
        return [given]
    now = _current(library, device)
    return [now, at_call.get((library, device), now)]


def from_cupy(array: Any) -> Array:
    return _from_cupy(array, _followed("cupy", _device_of(array)))


def from_tensor(tensor: Any, dtype: np.dtype[Any]) -> Array:
    return _from_tensor(tensor, dtype, _followed("torch", tensor.device.index))


def from_dlpack(producer: Any) -> Array:
    """The producer makes CuPy's current stream wait for it."""
    cupy, device = load(), producer.__dlpack_device__()[1]
    with current(device, keep_gil=True):
        return _from_cupy(cupy.from_dlpack(producer), [_current("cupy", device), *_followed("cupy", device)])


def _device_of(array: Any) -> int:
    device: int = array.data.device_id
    return device if device >= 0 else current_device()  # an empty array has no memory


def _from_cupy(array: Any, streams: list[object]) -> Array:
    view = array_at(DeviceArray, array.data.ptr, array.dtype, array.shape, array.strides, array)
    return _placed(view, _device_of(array), streams)


def _from_tensor(tensor: Any, dtype: np.dtype[Any], streams: list[object]) -> Array:
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    shape, owner = tuple(tensor.shape), (tensor, tensor.untyped_storage())
    view = array_at(DeviceArray, tensor.data_ptr(), dtype, shape, strides, owner)
    return _placed(view, tensor.device.index, streams)


def _placed(view: DeviceArray, device: int, streams: list[object]) -> Array:
    distinct = {read_stream(stream): stream for stream in streams}
    view.origin = Origin(device, tuple(record_event(stream, device) for stream in distinct.values()))
    return view


# A pool hands out memory that the current stream may still be using, so a new array follows that one.


def new_cupy(device: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, Any]:
    with current(device, keep_gil=True):
        try:
            array = load().empty(shape, numpy_type(dtype))
        except (TypeError, ValueError) as error:
            raise TypeError(f"like: CuPy cannot hold the result, which is {dtype}; use like=numpy") from error
        return _from_cupy(array, [_current("cupy", device)]).view(dtype), array


def new_tensor(like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, Any]:
    if (theirs := torch_type(dtype)) is None:
        raise TypeError(f"like: torch cannot hold the result, which is {dtype}; use like=numpy")
    with current(like.device.index, keep_gil=True):  # allocating must not spoil a capture either
        tensor = like.new_empty(shape, dtype=theirs)
    return _from_tensor(tensor, dtype, [_current("torch", tensor.device.index)]), tensor
