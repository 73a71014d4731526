"""Reducing and filling one rank's replicas by NCCL, if `cuda_nccl` asks for that."""

from collections.abc import Callable, Sequence
from typing import Any

from aiocoll._gpu.work import DeviceWork
from aiocoll_transports.devices.cuda import kernels
from aiocoll_transports.devices.cuda.driver import StreamEvent, preload, threads
from aiocoll_transports.devices.dtypes import type_name
from aiocoll_transports.devices.memory import Array, DeviceArray
from aiocoll_transports.devices.span import address_of
from aiocoll_transports.errors import DeviceError

# NCCL's min and max need not let a NaN win, so those stay with our kernels.
_OPS = {"sum": "NCCL_SUM", "prod": "NCCL_PROD"}
_TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64")
# CuPy takes the count of a broadcast as a C int.
_LARGEST_BROADCAST = 2**31 - 1


async def reduce(work: DeviceWork, total: Array, sources: Sequence[Array]) -> bool:
    """Returns false, having done nothing, if NCCL is not to be used or cannot take these."""
    kernel = work.bridge.kernel
    if kernel is None or type_name(total.dtype) not in _TYPES or not _suits(work, total, sources):
        return False
    op = _OPS.get(kernels.operations(total.dtype)[kernel])
    if op is None:
        return False

    def call(nccl: Any, communicator: Any, source: Array, stream: int) -> None:
        kind = getattr(nccl, f"NCCL_{type_name(total.dtype).upper()}")
        communicator.reduce(
            address_of(source), address_of(total), total.size, kind, getattr(nccl, op), 0, stream
        )

    await _on_each(work, total, sources, call)
    return True


async def broadcast(work: DeviceWork, source: Array, targets: Sequence[Array]) -> bool:
    """As `reduce`."""
    if source.nbytes > _LARGEST_BROADCAST or not _suits(work, source, targets):
        return False

    def call(nccl: Any, communicator: Any, target: Array, stream: int) -> None:
        communicator.broadcast(
            address_of(source), address_of(target), source.nbytes, nccl.NCCL_UINT8, 0, stream
        )

    await _on_each(work, source, targets, call)
    return True


def _suits(work: DeviceWork, root: Array, replicas: Sequence[Array]) -> bool:
    """NCCL takes contiguous arrays of one type, each on a GPU of its own, with `root` beside the first."""
    arrays = [root, *replicas]
    if not (work.runtime.settings.cuda_nccl and len(replicas) > 1 and root.size):
        return False
    if not all(array.flags.c_contiguous and array.dtype == root.dtype for array in arrays):
        return False
    devices = [array.origin.device for array in arrays if type(array) is DeviceArray]
    return len(devices) == len(arrays) and devices[0] == devices[1] and len(set(devices)) == len(replicas)


async def _on_each(
    work: DeviceWork, root: Array, replicas: Sequence[Array], call: Callable[[Any, Any, Array, int], None]
) -> None:
    for array in root, *replicas:
        await work.prepare_to_write(array)
    gpus = [work.gpu_of(replica) for replica in replicas]
    devices, kept = tuple(gpu.index for gpu in gpus), work.runtime.nccl_comms
    if devices not in kept:
        kept[devices] = threads().submit(_connect, devices)
    nccl, communicators = await work.result(kept[devices])
    streams = [gpu.streams[0].ptr for gpu in gpus]  # a communicator's calls must run in one order
    try:
        nccl.groupStart()
        try:
            for arguments in zip(communicators, replicas, streams, strict=True):
                call(nccl, *arguments)
        finally:
            nccl.groupEnd()
    except nccl.NcclError as error:
        raise DeviceError(f"NCCL failed on GPUs {devices}: {error}") from error
    events = list(map(StreamEvent, devices, streams))
    await work.all(work.reach(event, (root, replicas)) for event in events)


def _connect(devices: tuple[int, ...]) -> tuple[Any, list[Any]]:
    preload("nvidia-nccl-cu12", "libnccl.so.2")
    try:
        from cupy.cuda import nccl

        return nccl, nccl.NcclCommunicator.initAll(list(devices))
    except (ImportError, AttributeError, RuntimeError) as error:
        raise DeviceError(
            f"cuda_nccl is set, but NCCL cannot be started ({error}); "
            "pip install nvidia-nccl-cu13 (or -cu12), or leave cuda_nccl out"
        ) from error
