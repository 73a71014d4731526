"""The calls of CUDA's driver that GPUDirect RDMA needs and CuPy lacks."""

import contextlib
import ctypes
import functools
import mmap
import os
from collections.abc import Iterator

from aiocoll_transports.devices.cuda.driver import libcuda, using
from aiocoll_transports.errors import DeviceError

# From cuda.h.
_ATTRIBUTE_FLUSH_OPTIONS, _ATTRIBUTE_WRITES_ORDERING, _ATTRIBUTE_DMA_BUF = 117, 118, 124
_HANDLE_DMA_BUF, _CURRENT_CONTEXT, _OWNER, _FLUSH_BY_HOST = 1, 0, 100, 1


@functools.cache
def _attribute(device: int, attribute: int) -> int:
    value = ctypes.c_int()
    return 0 if libcuda().cuDeviceGetAttribute(ctypes.byref(value), attribute, device) else value.value


@contextlib.contextmanager
def dma_buf(device: int, address: int, nbytes: int) -> Iterator[int | None]:
    """A descriptor for memory that starts on a page, or None if the driver offers none."""
    descriptor = ctypes.c_int()
    exported = False
    if _attribute(device, _ATTRIBUTE_DMA_BUF):
        extent = ctypes.c_uint64(address), ctypes.c_size_t(nbytes + -nbytes % mmap.PAGESIZE)
        with using(device) as driver:
            export = driver.cuMemGetHandleForAddressRange
            exported = not export(ctypes.byref(descriptor), *extent, _HANDLE_DMA_BUF, ctypes.c_uint64(0))
    try:
        yield descriptor.value if exported else None
    finally:
        if exported:
            os.close(descriptor.value)


def can_see_writes(device: int) -> bool:
    """Whether kernels can be made to see what an adapter has written."""
    return _orders_writes(device) or bool(_attribute(device, _ATTRIBUTE_FLUSH_OPTIONS) & _FLUSH_BY_HOST)


def _orders_writes(device: int) -> bool:
    return _attribute(device, _ATTRIBUTE_WRITES_ORDERING) >= _OWNER


def flush_writes(device: int) -> None:
    """Make what an adapter has written visible to kernels, where the hardware does not."""
    if not _orders_writes(device):
        with using(device) as driver:
            if status := driver.cuFlushGPUDirectRDMAWrites(_CURRENT_CONTEXT, _OWNER):
                raise DeviceError(
                    f"GPU {device} cannot flush an adapter's writes (error {status}); leave gpudirect out"
                )
