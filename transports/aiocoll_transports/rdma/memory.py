"""Registered memory, of the host or of a GPU.

The link registers a caller's host buffer anew for each transfer. Nothing is looked up by address, so
a registration cannot be used for memory that was freed and reused.

Memory that the host cannot touch never travels in frames. Its owner shares it with the peer once,
and writes to it with `RdmaLink.put`:

    window = link.share(Memory(pointer, nbytes, dmabuf=fd))   # both sides; OSError if the adapter refuses
    ...                                                       # swap `window.handle` in a message
    rail = link.nearest_rail("0000:3b:00.0")                  # the GPU's PCI address
    await link.put(window, offset, theirs, their_offset, nbytes, rail)
    ...                                                       # whatever is sent now arrives after those bytes
    window.close()

`link` is `channel.link` where its `transport` is "rdma". A GPU's pointer with no `dmabuf` is registered
as a host pointer is, which works where nvidia-peermem is loaded. The peer may write to a window until
that or the link is closed, and a write to a closed window ends the link. `ports.pci_distance` ranks
all the machine's ports for a GPU.
"""

import errno
import math
import re
import resource
import struct
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from aiocoll_transports.rdma import verbs

PLACE = struct.Struct("<QQI")
"""Registered memory as the peer is told of it: address, length and key."""

PROC = Path("/proc/self")

_CAP_IPC_LOCK = 14
_ALL_USERS = ["0", "0", "4294967295"]

# The bytes of locked memory of each open region, by its id. Threads can share a dict, but no WeakSet.
_locked: dict[int, int] = {}


class Memory(NamedTuple):
    address: int
    nbytes: int
    dmabuf: int | None = None
    """A dma-buf's descriptor, which stays the caller's. The memory lies at `dmabuf_offset` in it."""
    dmabuf_offset: int = 0


class MemoryRegion:
    """One registration. It does not keep the memory alive. Raises OSError if the adapter refuses.

    It stays in `owner` until it is closed. Were it collected in a forked child, the parent would lose it.
    """

    def __init__(self, domain: Any, memory: Memory, access: int, owner: set["MemoryRegion"]) -> None:
        self.nbytes = memory.nbytes
        with verbs.attempting(f"register {memory.nbytes} bytes"):
            if memory.dmabuf is None:
                self._handle = verbs.library().MR(domain, memory.nbytes, access, address=memory.address)
            else:
                self._handle = verbs.library().DmaBufMR(
                    domain, memory.nbytes, access, memory.dmabuf, offset=memory.dmabuf_offset
                )
        self.address = memory.address if memory.dmabuf is None else memory.dmabuf_offset
        """Its start, as work requests name it."""
        self.local_key: int = self._handle.lkey
        self.place = PLACE.pack(self.address, self.nbytes, self._handle.rkey)
        self._owner = owner
        owner.add(self)
        _locked[id(self)] = memory.nbytes if memory.dmabuf is None else 0
        self._uncount = weakref.finalize(self, _locked.pop, id(self))

    @property
    def closed(self) -> bool:
        return self._handle is None

    def close(self) -> None:
        """Once this returns, the adapter touches the memory no more."""
        handle, self._handle = self._handle, None
        if handle is not None:
            self._owner.remove(self)
            self._uncount()
            verbs.release(handle)


class Window:
    """Memory that is registered on every rail of a link, for the peer to write to."""

    def __init__(self, regions: list[MemoryRegion]) -> None:
        self.regions = regions
        self.handle = b"".join(region.place for region in regions)

    def close(self) -> None:
        for region in self.regions:
            region.close()


def registrations() -> int:
    """How many this process holds."""
    return len(_locked)


def lock_limit() -> float:
    """How many bytes this process may register."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return math.inf if limit == resource.RLIM_INFINITY or _may_lock_any_amount() else limit


def check_spare(nbytes: int, limit: float) -> None:
    """Transfers leave half of the limit alone, for the slots of links that are yet to be made."""
    if limit < math.inf and nbytes + sum(_locked.values()) > limit / 2:
        raise OSError(errno.ENOMEM, "too near the limit of locked memory")


def lock_advice(nbytes: int) -> str:
    return (
        f"each RDMA peer takes {nbytes >> 10} KiB of locked memory, and `ulimit -l` allows "
        f"{lock_limit() / 1024:.0f} KiB in all; raise that, best to unlimited"
    )


def _may_lock_any_amount() -> bool:
    """The capability does not count in a user namespace, such as a rootless container's."""
    users = PROC / "uid_map"
    if users.exists() and users.read_text().split() != _ALL_USERS:
        return False
    found = re.search(r"^CapEff:\s*(\w+)", (PROC / "status").read_text(), re.MULTILINE)
    return bool(found and int(found[1], 16) >> _CAP_IPC_LOCK & 1)
