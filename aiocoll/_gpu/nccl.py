"""Reducing and filling one rank's replicas by NCCL, if `cuda_nccl` asks for that."""

from collections.abc import Callable, Sequence
from functools import partial

from aiocoll._gpu.work import DeviceWork
from aiocoll_transports.devices.cuda import kernels
from aiocoll_transports.devices.cuda.driver import threads
from aiocoll_transports.devices.cuda.modules import Once
from aiocoll_transports.devices.cuda.nccl import OPS, TYPES, Clique
from aiocoll_transports.devices.cuda.streams import StreamEvent
from aiocoll_transports.devices.dtypes import type_name
from aiocoll_transports.devices.memory import Array, DeviceArray

_cliques: dict[tuple[int, ...], Once[Clique]] = {}


async def reduce(work: DeviceWork, total: Array, sources: Sequence[Array]) -> bool:
    """Returns false, having done nothing, if NCCL is not to be used or cannot take these."""
    kernel = work.bridge.kernel
    if kernel is None or type_name(total.dtype) not in TYPES or not _suits(work, total, sources):
        return False
    if (op := kernels.operations(total.dtype)[kernel]) not in OPS:
        return False
    await _run(work, partial(Clique.reduce, op=op), total, sources)
    return True


async def broadcast(work: DeviceWork, source: Array, targets: Sequence[Array]) -> bool:
    """As `reduce`."""
    if not _suits(work, source, targets):
        return False
    await _run(work, Clique.broadcast, source, targets)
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


async def _run(
    work: DeviceWork, launch: Callable[..., list[StreamEvent]], root: Array, replicas: Sequence[Array]
) -> None:
    for array in root, *replicas:
        await work.prepare_to_write(array)
    gpus = [work.gpu_of(replica) for replica in replicas]
    devices, streams = tuple(gpu.index for gpu in gpus), [gpu.next_stream() for gpu in gpus]
    clique = await work.result(_cliques.setdefault(devices, Once()).submit(partial(Clique, devices)))

    def launch_and_wait() -> None:
        events = launch(clique, streams, root, replicas)
        for event in events:
            event.block()
        for event in events:
            event.check()

    await work.result(threads().submit(launch_and_wait), holds=True)
