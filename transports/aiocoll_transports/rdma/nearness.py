"""Which of a host's equal adapters a rank takes: one of the nearest, and among those the next in turn.

All of this is read from files and the environment, since asking CUDA would start it.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from aiocoll_transports.rdma import ports
from aiocoll_transports.rdma.ports import Port, pci_distance, read_text

NVIDIA_PROC = Path("/proc/driver/nvidia/gpus")
DEV = Path("/dev")

# The innermost launcher first.
_LOCAL_RANKS = (
    "AIOCOLL_LOCAL_RANK",
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)


def nearest_port(equals: Sequence[Port], processors: int, earlier: Sequence[int]) -> Port:
    """`processors` is this rank's mask of them, and `earlier` has those of its host's ranks before it."""
    # A group may have only some of a host's ranks, and a launcher may have started only their parent.
    local_rank = max(_launchers_local_rank(), len(earlier))
    gpus = sorted(path.name for path in ports.SYSFS.glob("bus/pci/drivers/nvidia/*:*"))
    if visible := _visible(gpus):
        gpu = visible[local_rank % len(visible)]
        near = _near_gpu(equals, gpu)
        rivals = [other for other in gpus if _near_gpu(equals, other) == near]
        turn = rivals.index(gpu) + local_rank // len(gpus) * len(rivals)
    else:
        near = _near_processors(equals, processors)
        turn = local_rank - sum(_near_processors(equals, mask) != near for mask in earlier)
    return near[turn % len(near)]


def _launchers_local_rank() -> int:
    values = (os.environ.get(name, "").strip() for name in _LOCAL_RANKS)
    return next((int(value) for value in values if value.isdecimal()), 0)


def _near_gpu(equals: Sequence[Port], gpu: str) -> list[Port]:
    distances = [pci_distance(port, gpu) for port in equals]
    return [port for port, distance in zip(equals, distances, strict=True) if distance == min(distances)]


def _near_processors(equals: Sequence[Port], mask: int) -> list[Port]:
    def local(port: Port) -> int:
        text = read_text(ports.SYSFS / "class/infiniband" / port.device / "device/local_cpus")
        return int(text.replace(",", "") or "0", 16)

    return [port for port in equals if local(port) & mask] or list(equals)


def _visible(gpus: list[str]) -> list[str]:
    """As CUDA numbers them where they are of one model: by PCI address, then by CUDA_VISIBLE_DEVICES."""
    # A container sees all the host's GPUs in sysfs, but has the nodes of only those that it was given.
    given = [
        gpu for gpu in gpus if (minor := _fact(gpu, "Device Minor")) and (DEV / f"nvidia{minor}").exists()
    ]
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return given
    visible = []
    for name in map(str.strip, names.split(",")):
        if name.isdecimal():
            found = given[int(name) : int(name) + 1]
        else:
            found = [gpu for gpu in given if name and _fact(gpu, "GPU UUID").startswith(name)]
        if len(found) != 1:  # CUDA also stops at the first that it does not know
            break
        visible += found
    return visible


def _fact(gpu: str, name: str) -> str:
    found = re.search(rf"^{name}:\s*(\S+)", read_text(NVIDIA_PROC / gpu / "information"), re.MULTILINE)
    return found[1] if found else ""
