"""Waiting for a GPU without blocking the event loop."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from aiocoll._buffers.libraries import imported
from aiocoll._gpu.events import read_stream, record_event, wrap_torch_event
from aiocoll_transports.devices.cuda.driver import StreamEvent, is_loaded, load, threads

__all__ = ["wait"]


def wait(stream_or_event: Any = None) -> Coroutine[Any, Any, None]:
    """Wait for an event, or for all that is on a stream at this call; by default CuPy's current one.

    They may be CuPy's or torch's. If the device has failed, it raises `DeviceError`. Cancelling ends only
    the waiting: the device goes on.
    """
    given = load().cuda.get_current_stream() if stream_or_event is None else stream_or_event
    if hasattr(given, "cuda_event"):
        # torch makes its event when it is first recorded.
        return _reach(wrap_torch_event(given)) if given.cuda_event else asyncio.sleep(0)
    if isinstance(given, imported("cupy.cuda", "Event")):
        return _reach(StreamEvent(load().cuda.runtime.getDevice(), 0, given))
    read_stream(given, "stream_or_event")
    return _reach(record_event(given))


async def _reach(event: StreamEvent) -> None:
    if not (is_loaded() and event.settled()):
        await asyncio.wrap_future(threads().submit(event.block))
    event.check()
