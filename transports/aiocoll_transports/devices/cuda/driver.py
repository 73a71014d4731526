"""CuPy's view of CUDA: loading it, choosing a device, its errors, and points in streams."""

import contextlib
import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiocoll_transports.errors import DeviceError

INSTALL = "pip install 'aiocoll[cuda13]', or 'aiocoll[cuda12]' for CUDA 12"

_OUT_OF_MEMORY, _NOT_READY = 2, 600
# Each sleeps in CUDA for one stream, so the limit is only a backstop.
_MOST_THREADS = 1024

_serials = itertools.count()


@functools.cache
def load() -> Any:
    """CuPy, once it has found a GPU."""
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(f"GPU buffers need CuPy, which cannot be imported; {INSTALL}") from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(
            f"CUDA finds no GPU ({error}); install an NVIDIA driver for this version of CUDA, "
            "and check nvidia-smi and CUDA_VISIBLE_DEVICES"
        ) from error
    return cupy


def is_loaded() -> bool:
    return bool(load.cache_info().currsize)


@functools.cache
def preload(wheel: str, library: str) -> None:
    """CuPy 13 finds the library of one of NVIDIA's wheels only if it is loaded already."""
    from importlib import metadata

    with contextlib.suppress(metadata.PackageNotFoundError, OSError):
        for file in metadata.files(wheel) or ():
            if file.name == library:
                ctypes.CDLL(str(file.locate()))


@functools.cache
def libcuda() -> ctypes.CDLL:
    """The driver, for calls that CuPy lacks, or makes without releasing the GIL. They need `using`."""
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def threads() -> ThreadPoolExecutor:
    """Where the calls that block are made."""
    return ThreadPoolExecutor(_MOST_THREADS, "aiocoll cuda")


class using:
    """Makes a device current, yields CUDA's runtime, and turns its errors into `DeviceError`.

    The current device belongs to the thread, so nothing may be awaited inside. A thread that had no context
    keeps this one: it counts as being on device 0, and going back there would take memory on that GPU.
    """

    __slots__ = ("cuda", "device", "previous")

    def __init__(self, device: int) -> None:
        self.device, self.cuda = device, load().cuda

    def __enter__(self) -> Any:
        try:
            self.previous = self.cuda.driver.ctxGetCurrent()
            self.cuda.runtime.setDevice(self.device)
        except RuntimeError as error:
            self._translate(error)
            raise
        return self.cuda.runtime

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.previous:
            self.cuda.driver.ctxSetCurrent(self.previous)
        if error is not None:
            self._translate(error)

    def _translate(self, error: BaseException) -> None:
        cuda = self.cuda
        failed = isinstance(error, cuda.runtime.CUDARuntimeError | cuda.driver.CUDADriverError)
        if isinstance(error, cuda.memory.OutOfMemoryError) or (
            failed and getattr(error, "status", None) == _OUT_OF_MEMORY
        ):
            raise DeviceError(
                f"GPU {self.device} is out of memory ({error}); "
                "free some, lower cuda_workspace_size, or pass out= for the result"
            ) from error
        if failed:
            raise DeviceError(f"GPU {self.device} failed: {error}") from error


class StreamEvent:
    """The point that a stream has been filled to, or an `event` that has been recorded.

    Of that only the handle, `ptr`, is used, so making such an event does not load CuPy.
    """

    __slots__ = ("_error", "_event", "_passed", "device", "serial", "stream", "watched")

    def __init__(self, device: int, stream: int, event: Any = None) -> None:
        self.device, self.stream, self.serial = device, stream, next(_serials)
        self.watched = self._passed = False
        self._error: DeviceError | None = None
        if event is None:
            with using(device) as runtime:
                event = load().cuda.Event(block=True, disable_timing=True)
                runtime.eventRecord(event.ptr, stream)
        self._event = event

    def settled(self) -> bool:
        """Whether the stream has passed this point, or never will."""
        if not self._passed and self._error is None:
            try:
                with using(self.device) as runtime:
                    # CuPy's `Event.done` cannot tell a failed device from a busy one.
                    if (status := runtime.eventQuery(self._event.ptr)) not in (0, _NOT_READY):
                        raise runtime.CUDARuntimeError(status)
                self._passed = not status
            except DeviceError as error:
                self._error = DeviceError(*error.args)
        return self._passed or self._error is not None

    def block(self) -> None:
        """Sleep until it is settled. For a thread: this releases the GIL."""
        try:
            with using(self.device) as runtime:
                runtime.eventSynchronize(self._event.ptr)
            self._passed = True
        except DeviceError as error:
            self._error = DeviceError(*error.args)  # with no traceback to keep buffers alive

    def check(self) -> None:
        if self._error is not None:
            raise DeviceError(*self._error.args)


def free_after(owner: object, device: int, free: Callable[[int], None], address: int) -> None:
    """Call `free(address)` once `owner` is gone, in a thread: freeing waits for all work on the device."""

    def run() -> None:
        with contextlib.suppress(DeviceError), using(device):  # a failed device has nothing to give back
            free(address)

    def start() -> None:
        # Not the pool's thread: a finalizer may run while the pool's lock is held.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=run, name="aiocoll cuda free", daemon=False).start()

    weakref.finalize(owner, start).atexit = False
