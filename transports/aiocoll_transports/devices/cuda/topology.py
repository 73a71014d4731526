"""What lies between two GPUs of a host, as NVML tells. It comes with the driver. These calls block."""

import ctypes
import enum
import functools

from aiocoll_transports.devices.cuda.driver import load, using

# From nvml.h.
_CAPABILITY_NVLINK, _SUPPORTED, _COMMON_HOST_BRIDGE = 2, 0, 30


class Path(enum.Enum):
    DIRECT = enum.auto()
    """They are one GPU, or NVLink joins them."""
    PCIE = enum.auto()
    """Switches only, or it is not known: a container may hide the other GPU."""
    HOST_BRIDGE = enum.auto()
    """A processor's PCIe root, through which traffic between GPUs is often slower than through memory."""


@functools.cache
def pci_address(device: int) -> str:
    runtime = load().cuda.runtime
    with using(device):
        return str(runtime.deviceGetPCIBusId(device)).lower()


def path_between(ours: str, theirs: str) -> Path:
    """Of two PCI addresses."""
    if ours == theirs:
        return Path.DIRECT
    nvml, gpus, answer = _nvml(), (ctypes.c_void_p(), ctypes.c_void_p()), ctypes.c_int()
    if nvml is None or any(
        nvml.nvmlDeviceGetHandleByPciBusId_v2(address.encode(), ctypes.byref(gpu))
        for address, gpu in zip((ours, theirs), gpus, strict=True)
    ):
        return Path.PCIE
    failed = nvml.nvmlDeviceGetP2PStatus(*gpus, _CAPABILITY_NVLINK, ctypes.byref(answer))
    if not failed and answer.value == _SUPPORTED:
        return Path.DIRECT
    failed = nvml.nvmlDeviceGetTopologyCommonAncestor(*gpus, ctypes.byref(answer))
    return Path.HOST_BRIDGE if not failed and answer.value >= _COMMON_HOST_BRIDGE else Path.PCIE


@functools.cache
def _nvml() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return None if library.nvmlInit_v2() else library
