"""Getting a GPU ready, and waiting for one without blocking the event loop."""

import asyncio
import sys
from collections.abc import Coroutine
from typing import Any

from aiocoll._buffers.libraries import imported
from aiocoll._buffers.shared import check_type
from aiocoll._gpu.events import read_stream, record_event
from aiocoll_transports.devices.cuda import kernels, modules
from aiocoll_transports.devices.cuda.driver import current_device, load, threads
from aiocoll_transports.devices.cuda.streams import StreamEvent

__all__ = ["wait", "warm_up"]

_USUAL_TYPES = "float32", "bfloat16", "float16"


def wait(stream_or_event: Any = None) -> Coroutine[Any, Any, None]:
    """Await a CUDA event, or all work that is now on a stream; by default, CuPy's current stream.

    The event or stream may be CuPy's or torch's. If the GPU has failed, it raises `DeviceError`. Cancelling
    ends only the waiting, and the GPU goes on.
    """
    given = load().cuda.get_current_stream() if stream_or_event is None else stream_or_event
    if hasattr(given, "cuda_event"):
        if not given.cuda_event:  # torch makes its event when it is first recorded
            return asyncio.sleep(0)
        return _reach(StreamEvent(given.device.index, 0, given, event=given.cuda_event))
    if issubclass(type(given), imported("cupy.cuda", "Event")):
        return _reach(StreamEvent(current_device(), 0, given, event=given.ptr))
    read_stream(given, "stream_or_event")
    return _reach(record_event(given))


async def _reach(event: StreamEvent) -> None:
    if not event.settled():
        await asyncio.wrap_future(threads().submit(event.block))
    event.check()


def warm_up(*dtypes: Any, device: Any = None) -> Coroutine[Any, Any, None]:
    """Compile and load all kernels for these types: by default float32, bfloat16 and float16.

    A call does that on first use of a type. But loading waits for all work that is queued on the GPU, and
    holds up every other use of it, so it is best done at the start. It lasts as long as the process.
    `device` is a number, "cuda:1", or a device of CuPy's or torch's; by default, the current one.
    """
    types = [check_type(dtype) for dtype in dtypes or _USUAL_TYPES]
    for dtype in types:
        if not kernels.operations(dtype):
            raise TypeError(f"{dtype!s:.80} cannot be reduced, so it has no kernels of its own; leave it out")
    wanted = [kernels.Module(kind, dtype) for dtype in types for kind in ("reductions", "allreduces")]
    return _load(_device_number(device), [kernels.COPIES, *wanted])


def _device_number(device: Any) -> int:
    name = str(getattr(device, "id", device)).strip().lower()
    if device is None or name == "cuda":
        if (torch_cuda := sys.modules.get("torch.cuda")) and torch_cuda.is_initialized():
            return int(torch_cuda.current_device())
        return current_device()
    if not (number := name.removeprefix("cuda:")).isdecimal():
        raise ValueError(f"device={device!r:.80} is not a GPU; give its number, or a name such as 'cuda:0'")
    return int(number)


async def _load(device: int, wanted: list[kernels.Module]) -> None:
    count = await asyncio.wrap_future(threads().submit(lambda: load().cuda.runtime.getDeviceCount()))
    if device >= count:
        raise ValueError(f"there is no GPU {device}: this process sees {count}; check CUDA_VISIBLE_DEVICES")
    # Calls may be waiting for the same loads, so cancelling this must not cancel those.
    loads = [asyncio.wrap_future(modules.functions(device, module)) for module in wanted]
    await asyncio.shield(asyncio.gather(*loads))
