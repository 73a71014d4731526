"""CUDA's driver and CuPy: loading them, choosing a device, and their errors."""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiocoll_transports.devices.cuda.gate import gate_of
from aiocoll_transports.errors import DeviceError

INSTALL = "pip install 'aiocoll[cuda13]', or 'aiocoll[cuda12]' for CUDA 12"
_NO_GPU = (
    "CUDA finds no GPU ({}); install an NVIDIA driver for this version of CUDA, "
    "and check nvidia-smi and CUDA_VISIBLE_DEVICES"
)

# From cuda.h. The runtime's errors have the same numbers.
_OUT_OF_MEMORY, _CAPTURE_ERRORS, _RELAXED_CAPTURE = 2, range(900, 909), 2
# Each sleeps in CUDA for one stream, so the limit is only a backstop.
_MOST_THREADS = 1024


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
        raise DeviceError(_NO_GPU.format(error)) from error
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
def libcuda(*, keep_gil: bool = False) -> ctypes.CDLL:
    """The driver. Calls that return at once `keep_gil`: getting it back from a busy thread takes 5 ms."""
    try:
        return (ctypes.PyDLL if keep_gil else ctypes.CDLL)("libcuda.so.1")
    except OSError as error:
        raise DeviceError(_NO_GPU.format(error)) from error


@functools.cache
def threads() -> ThreadPoolExecutor:
    """Where the calls that block are made."""
    return ThreadPoolExecutor(_MOST_THREADS, "aiocoll cuda")


def check(device: int, status: int) -> None:
    """Of a call to the driver."""
    if status:
        name = ctypes.c_char_p()
        libcuda(keep_gil=True).cuGetErrorName(status, ctypes.byref(name))
        raise _failure(device, status, (name.value or b"error %d" % status).decode())


def capture_error(device: int, detail: str) -> DeviceError:
    return DeviceError(
        f"a stream of GPU {device} is being captured into a CUDA graph ({detail}), and aiocoll's calls "
        "cannot be part of one; end the capture before the call, and capture what follows it in another graph"
    )


def _failure(device: int, status: int, detail: object) -> DeviceError:
    if status in _CAPTURE_ERRORS:
        return capture_error(device, str(detail))
    if status == _OUT_OF_MEMORY:
        return DeviceError(
            f"GPU {device} is out of memory ({detail}); "
            "free some, lower cuda_workspace_size, or pass out= for the result"
        )
    return DeviceError(f"GPU {device} failed: {detail}")


@functools.cache
def context_of(device: int) -> ctypes.c_void_p:
    """Its primary context, which CuPy, torch and JAX use too."""
    handle, context, driver = ctypes.c_int(), ctypes.c_void_p(), libcuda()
    if status := driver.cuInit(0):
        raise DeviceError(_NO_GPU.format(f"error {status}"))
    check(device, driver.cuDeviceGet(ctypes.byref(handle), device))
    check(device, driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle))
    return context


def current_device() -> int:
    """That of this thread, without starting CUDA or making a context."""
    device = ctypes.c_int()
    return 0 if libcuda(keep_gil=True).cuCtxGetDevice(ctypes.byref(device)) else device.value


class current:
    """Makes a device current, yields the driver, and turns CuPy's errors into `DeviceError`.

    The current device belongs to the thread, so nothing may be awaited inside. So does the capture mode,
    which is relaxed meanwhile: otherwise querying an event would spoil a graph that another thread captures.
    """

    __slots__ = ("_device", "_driver", "_mode")

    def __init__(self, device: int, *, keep_gil: bool = False) -> None:
        self._device, self._driver = device, libcuda(keep_gil=keep_gil)
        self._mode = ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))

    def __enter__(self) -> ctypes.CDLL:
        check(self._device, self._driver.cuCtxPushCurrent_v2(context_of(self._device)))
        self._driver.cuThreadExchangeStreamCaptureMode(self._mode)
        return self._driver

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._driver.cuThreadExchangeStreamCaptureMode(self._mode)
        self._driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
        if error is None or not is_loaded():
            return
        cuda = load().cuda
        if isinstance(error, cuda.memory.OutOfMemoryError):
            raise _failure(self._device, _OUT_OF_MEMORY, error) from error
        if isinstance(error, cuda.runtime.CUDARuntimeError | cuda.driver.CUDADriverError):
            raise _failure(self._device, error.status, error) from error


class using(current):
    """`current`, inside the device's gate. A thread waits for that, but `on_loop` it raises `Closed`."""

    __slots__ = ("_on_loop",)

    def __init__(self, device: int, *, on_loop: bool = False) -> None:
        super().__init__(device, keep_gil=on_loop)
        self._on_loop = on_loop

    def __enter__(self) -> ctypes.CDLL:
        gate_of(self._device).enter(wait=not self._on_loop)
        try:
            return super().__enter__()
        except BaseException:
            gate_of(self._device).leave()
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            super().__exit__(kind, error, traceback)
        finally:
            gate_of(self._device).leave()


def free_after(owner: object, device: int, free: Callable[[], object]) -> None:
    """Call `free` once `owner` is gone, in a thread: freeing waits for all work on the device."""

    def run() -> None:
        with contextlib.suppress(DeviceError), current(device):  # a failed device has nothing to give back
            free()

    def start() -> None:
        # Not the pool's thread: a finalizer may run while the pool's lock is held.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=run, name="aiocoll cuda free", daemon=False).start()

    weakref.finalize(owner, start).atexit = False
