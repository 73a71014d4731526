"""Registered memory, of the host or of a GPU.

The link registers host buffers itself: see `domain`.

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

import ctypes
import math
import mmap
import re
import resource
import struct
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from aiocoll_transports.rdma import native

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
    """One registration, which any thread may make or close. It does not keep the memory alive.

    It stays in `owner` until it is closed.
    """

    attempt: Future[None]
    """The work of `register`, if a thread was given that."""

    def __init__(
        self, domain: int, memory: Memory, accesses: Sequence[int], owner: set["MemoryRegion"]
    ) -> None:
        self.nbytes = memory.nbytes
        self.address = memory.address if memory.dmabuf is None else memory.dmabuf_offset
        """Its start, as work requests name it."""
        self.access = accesses[0]
        """The first of `accesses` that has not been refused."""
        self.handle = self.local_key = self.remote_key = 0
        self.error: OSError | None = None
        self.closed = False
        self.users = 0
        self.is_kept = False
        """Whether it stays when it has no users."""
        self.stage: object = None
        """The memory, if that is the region's own."""
        self.stays_in_children = False
        """For a shared mapping, which `ibv_fork_init` would hide from forked children for no reason."""
        self._domain, self._dmabuf, self._accesses, self._owner = domain, memory.dmabuf, accesses, owner
        self._registration: native.Registration | None = None
        self._lock = threading.Lock()
        owner.add(self)
        _locked[id(self)] = memory.nbytes if memory.dmabuf is None else 0
        self.uncount = weakref.finalize(self, _locked.pop, id(self))
        self.uncount.atexit = False

    def register(self) -> None:
        """If the adapter refuses, this sets `error` and closes the region."""
        with self._lock:
            if not self.closed and self._registration is None:
                self._register()
        if self.error is not None:
            self.close()

    def close(self) -> None:
        """Once this returns, the adapter touches the memory no more."""
        with self._lock:
            registration, self._registration, self.closed = self._registration, None, True
            self.uncount()
            if registration is not None:
                native.deregister(registration)
            self._owner.discard(self)

    def _register(self) -> None:
        for access in self._accesses:
            try:
                made = native.register(self._domain, self.address, self.nbytes, access, self._dmabuf)
                break
            except OSError as error:
                refusal = OSError(*error.args)  # with no traceback to lead back here
        else:
            self.error = refusal
            return
        self._registration, self.access = made, access
        self.handle, self.local_key, self.remote_key = ctypes.addressof(made), made.lkey, made.rkey
        if self.stays_in_children:
            native.library().madvise(self.address, self.nbytes, mmap.MADV_DOFORK)


class Window:
    """Memory that is registered on every rail of a link, for the peer to write to."""

    def __init__(self, regions: list[MemoryRegion]) -> None:
        self.regions = regions
        self.handle = b"".join(PLACE.pack(each.address, each.nbytes, each.remote_key) for each in regions)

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


def shortfall(nbytes: int, limit: float) -> float:
    """How much must be deregistered before a transfer may register `nbytes`, if anything.

    Transfers leave half of the limit alone, for the slots of links that are yet to be made.
    """
    return 0 if limit == math.inf else nbytes + sum(_locked.values()) - limit / 2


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
