"""Waiting for a GPU without blocking the event loop."""

import asyncio
from collections.abc import Coroutine
from types import SimpleNamespace
from typing import Any

from aiocoll._gpu.buffers import read_stream
from aiocoll_transports.devices.cuda.driver import Mark, load, threads

__all__ = ["wait"]


def wait(stream_or_event: Any = None) -> Coroutine[Any, Any, None]:
    """Wait for an event, or for all that is on a stream at this call; by default CuPy's current one.

    They may be CuPy's or torch's. If the device has failed, it raises `DeviceError`. Cancelling ends only
    the waiting: the device goes on.
    """
    cuda = load().cuda
    given = cuda.get_current_stream() if stream_or_event is None else stream_or_event
    current = cuda.runtime.getDevice()
    if isinstance(given, cuda.Event):
        return _reach(Mark(current, 0, given))
    if hasattr(given, "cuda_event"):
        if not given.cuda_event:  # torch makes its event when it is first recorded
            return asyncio.sleep(0)
        return _reach(Mark(given.device.index, 0, SimpleNamespace(ptr=given.cuda_event, owner=given)))
    device, handle = read_stream(given, "stream_or_event")
    return _reach(Mark(current if device is None else device, handle))


async def _reach(mark: Mark) -> None:
    if not mark.settled():
        await asyncio.wrap_future(threads().submit(mark.block))
    mark.check()
