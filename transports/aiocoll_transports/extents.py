"""Stretches of memory that are known to keep their pages, and for how long.

An address says nothing of that: it may be freed and mapped anew at any time. So whatever is kept about
memory, such as its registration with an RDMA adapter, is kept by `Extent`, and dropped when that ends.
"""

import bisect
import weakref
from collections.abc import Callable

LEAST_BYTES = 128 << 10
"""Anything shorter is copied sooner than it is registered."""

# In order of address. Each change is one call of C, so threads and finalizers need no lock.
_lasting: list[tuple[int, int, "Extent"]] = []


class Extent:
    """It ends with `end`, or when `owner` is collected."""

    def __init__(self, address: int, nbytes: int, owner: object = None, *, shared: bool = False) -> None:
        self.address, self.nbytes, self.shared = address, nbytes, shared
        self.lasting = False
        """Whether it outlives calls."""
        self.watchers: set[Callable[[Extent, bool], None]] = set()
        """They hear of the end, and whether a finalizer tells them, which may run anywhere."""
        self._owner = None if owner is None else weakref.ref(owner, lambda _: self.end(collected=True))

    def covers(self, address: int, nbytes: int) -> bool:
        inside = self.address <= address and address + nbytes <= self.address + self.nbytes
        return inside and (self._owner is None or self._owner() is not None)

    def end(self, collected: bool = False) -> None:
        self.nbytes, self._owner = 0, None
        if self.lasting:
            _lasting.remove((self.address, id(self), self))
        while self.watchers:
            self.watchers.pop()(self, collected)


def declare_lasting(owner: object, address: int, nbytes: int, *, shared: bool) -> None:
    """Promise that this memory keeps its pages while `owner` lives. `shared` means MAP_SHARED."""
    if nbytes >= LEAST_BYTES:
        extent = Extent(address, nbytes, owner, shared=shared)
        extent.lasting = True
        bisect.insort(_lasting, (address, id(extent), extent))


def find_lasting(address: int, nbytes: int) -> Extent | None:
    after = bisect.bisect(_lasting, (address + 1,))
    return next((found for *_, found in _lasting[after - 1 : after] if found.covers(address, nbytes)), None)
