"""Callers' streams, whichever library's, as `StreamEvent`s."""

from typing import Any

from aiocoll_transports.devices.cuda.driver import current_device
from aiocoll_transports.devices.cuda.streams import StreamEvent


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


def record_event(stream: Any, device: int | None = None) -> StreamEvent:
    """Its end as it stands. One that names no device is taken to be on `device`, else on the current one."""
    named, handle = read_stream(stream)
    device = device if named is None else named
    return StreamEvent(current_device() if device is None else device, handle, stream)
