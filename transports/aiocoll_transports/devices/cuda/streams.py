"""Streams of our own, and points in anyone's. These call the driver, so they work before CuPy is loaded."""

import ctypes
import itertools
from collections import defaultdict
from functools import partial

from aiocoll_transports.devices.cuda.driver import capture_error, check, current, free_after, libcuda, using
from aiocoll_transports.devices.cuda.gate import Closed, gate_of
from aiocoll_transports.errors import DeviceError

# From cuda.h.
_NON_BLOCKING, _PER_THREAD_STREAM, _NOT_READY = 1, 2, 600
_BLOCKING_SYNC, _DISABLE_TIMING = 1, 2

_serials = itertools.count()
# By device. None is ever destroyed, for that too would wait for a load.
_spare_events: defaultdict[int, list[ctypes.c_void_p]] = defaultdict(list)


class Stream:
    """It has the highest priority, so that a step does not queue behind the whole of a backward pass."""

    def __init__(self, device: int) -> None:
        """The device must be current."""
        driver, handle, least, greatest = libcuda(), ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        check(device, driver.cuCtxGetStreamPriorityRange(ctypes.byref(least), ctypes.byref(greatest)))
        check(device, driver.cuStreamCreateWithPriority(ctypes.byref(handle), _NON_BLOCKING, greatest))
        self.device_id, self.ptr = device, handle.value or 0
        free_after(self, device, partial(driver.cuStreamDestroy_v2, handle))

    def record(self) -> "StreamEvent":
        return StreamEvent(self.device_id, self.ptr, self)


class StreamEvent:
    """The point that a stream has been filled to, or else an `event` of someone's. It keeps `owner` alive.

    While kernels are being loaded, the point is taken when that ends. Nobody can fill the stream meanwhile.
    """

    __slots__ = ("_error", "_event", "_owner", "_passed", "_spares", "device", "serial", "stream", "watched")

    def __init__(self, device: int, stream: int, owner: object = None, *, event: int | None = None) -> None:
        self._spares: list[ctypes.c_void_p] | None = None
        self.device, self.stream, self._owner, self.serial = device, stream, owner, next(_serials)
        self.watched = self._passed = False
        self._error: DeviceError | None = None
        self._event = ctypes.c_void_p(event)
        if event is not None:
            return
        if stream == _PER_THREAD_STREAM:  # no other thread can name it
            with using(device):
                self._record()
        else:
            gate_of(device).run_soon(self._record)
        self.check()

    def __del__(self) -> None:
        if self._spares is not None:
            self._spares.append(self._event)

    def _record(self) -> None:
        device, stream, is_capturing = self.device, ctypes.c_void_p(self.stream), ctypes.c_int()
        try:
            with current(device, keep_gil=True) as driver:
                check(device, driver.cuStreamIsCapturing(stream, ctypes.byref(is_capturing)))
                if is_capturing:
                    raise capture_error(device, f"its handle is {self.stream:#x}")
                try:
                    self._event = _spare_events[device].pop()
                except IndexError:
                    flags = _BLOCKING_SYNC | _DISABLE_TIMING
                    check(device, driver.cuEventCreate(ctypes.byref(self._event), flags))
                self._spares = _spare_events[device]
                check(device, driver.cuEventRecord(self._event, stream))
        except DeviceError as error:
            self._fail(error)

    def settled(self) -> bool:
        """Whether the stream is known to have passed this point, or never will. It does not block."""
        if not self._passed and self._error is None:
            try:
                with using(self.device, on_loop=True) as driver:
                    if self._error is None and (status := driver.cuEventQuery(self._event)) != _NOT_READY:
                        check(self.device, status)
                        self._passed = True
            except Closed:
                pass
            except DeviceError as error:
                self._fail(error)
        return self._passed or self._error is not None

    def block(self) -> None:
        """Sleep until it is settled. For a thread: this releases the GIL."""
        gate = gate_of(self.device)
        gate.enter(wait=True)  # by which time it has been recorded
        gate.leave()
        if self._error is not None:
            return
        try:
            with current(self.device) as driver:
                check(self.device, driver.cuEventSynchronize(self._event))
            self._passed = True
        except DeviceError as error:
            self._fail(error)

    def check(self) -> None:
        if self._error is not None:
            raise DeviceError(*self._error.args)

    def _fail(self, error: DeviceError) -> None:
        self._error = DeviceError(*error.args)  # with no traceback to keep buffers alive
