"""The machine's RDMA ports as the kernel lists them, what is wrong with each, and which to use."""

import contextlib
import fnmatch
import ipaddress
import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from aiocoll_transports.errors import TransportError

SYSFS = Path("/sys")
NODES = Path("/dev/infiniband")

NO_DEVICE = (
    "there is no RDMA device; load the adapter's driver and ib_uverbs, and in a container pass "
    "/dev/infiniband in"
)

_GID_INDEXES = 256  # a packet's route has one byte for the index


class Gid(NamedTuple):
    number: int
    address: ipaddress.IPv6Address

    def __str__(self) -> str:
        """As pyverbs takes it. In newer Pythons, `exploded` writes an IPv4 address with dots."""
        return self.address.packed.hex(":", 2)


@dataclass(frozen=True)
class Port:
    device: str
    number: int
    link_layer: str
    """"InfiniBand", or "Ethernet" for RoCE."""
    state: str
    gigabits: float
    lid: int
    gid: Gid | None
    """The one to use."""
    problem: str | None
    """Why it cannot be used, with the fix."""

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"


def list_ports(gid_index: int | None = None) -> list[Port]:
    """Every port, usable or not. This needs no pyverbs."""
    return [_read_port(folder, gid_index) for folder in sorted(SYSFS.glob("class/infiniband/*/ports/[0-9]*"))]


def choose_ports(names: Sequence[str] = (), gid_index: int | None = None) -> list[Port]:
    """A port of each device that is named, or else the fastest. Raises TransportError.

    As with NCCL, a name may be "mlx5_0:1", "mlx5_0" or a prefix, and those after a ^ are excluded.
    """
    return choose_with_equals(names, gid_index)[0]


def choose_with_equals(names: Sequence[str], gid_index: int | None) -> tuple[list[Port], list[Port]]:
    """`choose_ports`, and unless they were named, all the ports that would do as well as its one."""
    ports = list_ports(gid_index)
    if not ports:
        raise TransportError(NO_DEVICE)
    text, choice = ",".join(names), f"choose from {', '.join(map(str, ports))}"
    wanted, _, excluded = (list(filter(None, part.split(","))) for part in text.partition("^"))
    barred = [port for name in excluded for port in _named(name, ports)]
    if not (allowed := [port for port in ports if port not in barred]):
        raise TransportError(f"rdma_device={text!r:.80} excludes every port; {choice}")
    chosen = []
    for name in wanted:
        if not (matches := [port for port in _named(name, ports) if port in allowed]):
            raise TransportError(f"rdma_device={name!r:.80} names no port here; {choice}")
        for _, siblings in itertools.groupby(_usable(matches), lambda port: port.device):
            chosen.append(_fastest(siblings))
    if chosen:
        return list(dict.fromkeys(chosen)), []
    first = _fastest(usable := _usable(allowed))
    return [first], [port for port in usable if _merit(port) == _merit(first)]


def pci_distance(port: Port, pci_address: str) -> int:
    """How many bridges a device at an address such as "0000:3b:00.0" must climb to reach a port's adapter.

    So all adapters that it reaches by way of its own processor are equally far, and another's much farther.
    """
    domain, _, rest = pci_address.lower().partition(":")  # CUDA's tools print a longer domain
    adapter = (SYSFS / "class/infiniband" / port.device / "device").resolve()
    other = (SYSFS / "bus/pci/devices" / f"{domain[-4:]}:{rest}").resolve()
    climbed = other.relative_to(os.path.commonpath([adapter, other])).parts
    across_sockets = read_text(adapter / "numa_node") != read_text(other / "numa_node")
    return sum(not part.startswith("pci") for part in climbed) + 100 * across_sockets


def _named(name: str, ports: list[Port]) -> list[Port]:
    """A name is a prefix only if no device has it, so that mlx5_1 is not also mlx5_10."""
    device, _, number = name.removeprefix("=").lower().partition(":")
    found = [port for port in ports if fnmatch.fnmatchcase(port.device.lower(), device)]
    if not found and device and not name.startswith("="):
        found = [port for port in ports if port.device.lower().startswith(device)]
    return [port for port in found if number in ("", str(port.number))]


def _usable(ports: list[Port]) -> list[Port]:
    if usable := [port for port in ports if port.problem is None]:
        return usable
    raise TransportError(". ".join(f"{port} {port.problem}" for port in ports[:4]))


def _fastest(ports: Iterable[Port]) -> Port:
    return max(ports, key=_merit)


def _merit(port: Port) -> tuple[float, bool]:
    return port.gigabits, port.link_layer == "InfiniBand"


def _read_port(folder: Path, gid_index: int | None) -> Port:
    layer, state = read_text(folder / "link_layer"), read_text(folder / "state").rpartition(" ")[2]
    lid = int(read_text(folder / "lid") or "0", 16)
    gid = (
        _best_gid(folder) if gid_index is None and layer == "Ethernet" else _read_gid(folder, gid_index or 0)
    )

    device, problem = folder.parents[1], None
    if layer not in ("InfiniBand", "Ethernet") or read_text(device / "node_type").endswith("RNIC"):
        problem = "is neither InfiniBand nor RoCE; use transport='tcp' over iWARP and EFA"
    elif (node := _node_of(device.name)) and not os.access(node, os.R_OK | os.W_OK):
        problem = f"is not open to this process; give it access to {node}, in a container by --device"
    elif state == "INIT" and layer == "InfiniBand":
        problem = "has not been set up by a subnet manager; start one, such as opensm"
    elif state != "ACTIVE":
        problem = f"is {state.lower()}; check its cable, and bring its interface up"
    elif gid is None and gid_index is not None:
        problem = f"has no GID at rdma_gid_index={gid_index}; leave that out, or see `ibv_devinfo -v`"
    elif gid is None:
        problem = "has no RoCE v2 GID; give its interface an IP address"
    rate = float(read_text(folder / "rate").partition(" ")[0] or 0)
    return Port(device.name, int(folder.name), layer, state, rate, lid, gid, problem)


def _node_of(device: str) -> Path | None:
    """A container sees all the host's devices in sysfs, but has the nodes of only those that it was given."""
    entries = SYSFS.glob("class/infiniband_verbs/uverbs*")
    return next((NODES / entry.name for entry in entries if read_text(entry / "ibdev") == device), None)


def _best_gid(folder: Path) -> Gid | None:
    """Of RoCE v2: for an IPv4 address, else a global IPv6 one, else a link-local one."""
    others = []
    for number in range(_GID_INDEXES):  # the table has gaps, and is slow to read to its end
        gid = _read_gid(folder, number)
        if gid is not None and read_text(folder / f"gid_attrs/types/{number}") == "RoCE v2":
            if gid.address.ipv4_mapped:
                return gid
            others.append(gid)
    return min(others, key=lambda gid: gid.address.is_link_local, default=None)


def _read_gid(folder: Path, number: int) -> Gid | None:
    text = read_text(folder / f"gids/{number}")
    return Gid(number, ipaddress.IPv6Address(text)) if text and not text.endswith(":0000" * 4) else None


def read_text(path: Path) -> str:
    with contextlib.suppress(OSError):  # the kernel refuses to read entries that are not in use
        return path.read_text().strip()
    return ""
