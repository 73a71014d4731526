"""The memory that the ranks of a host share. It has no name, so nothing is left when they are gone.

Each rank writes only its own segment, and its peers map that read-only. Both ends of a link write its rings.
"""

import errno
import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple, Self

from aiocoll_transports.fork import call_in_children
from aiocoll_transports.shm import memfd
from aiocoll_transports.shm.heap import process_heap
from aiocoll_transports.shm.link import CELLS_SIZE, RINGS_SIZE, Cells
from aiocoll_transports.shm.mapping import Mapping

_WRITABLE = mmap.PROT_READ | mmap.PROT_WRITE


class Segment:
    """A member's cells, and the heap of its process. Links keep both for as long as they need them."""

    def __init__(self, member: int, single_copy: bool) -> None:
        self._heap = process_heap()
        self._fd = memfd.create_fixed("aiocoll-cells", CELLS_SIZE)
        try:
            self.cells = Cells(Mapping(self._fd, CELLS_SIZE, _WRITABLE), self._heap, member, single_copy)
        except BaseException:
            os.close(self._fd)
            raise
        call_in_children(self.close)

    @property
    def descriptors(self) -> list[int]:
        """For `PeerSegment.open`."""
        return [self._fd, self._heap.fileno()]

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
            del self.cells, self._heap


class PeerSegment(NamedTuple):
    member: int
    pid: int
    """As this process knows it, or 0 if it lies in another namespace."""
    cells: Mapping
    heap: Mapping

    @classmethod
    def open(cls, member: int, pid: int, descriptors: Sequence[int]) -> Self:
        cells, heap = descriptors
        return cls(
            member,
            pid,
            _map(cells, CELLS_SIZE, mmap.PROT_READ),
            _map(heap, mmap.PAGESIZE, mmap.PROT_READ),  # The link extends this as far as loans reach.
        )

    def close(self) -> None:
        self.cells.close()
        self.heap.close()


class Rings(NamedTuple):
    """One for each direction of a link."""

    memory: Mapping
    created_here: bool

    @staticmethod
    def create_file() -> int:
        return memfd.create_fixed("aiocoll-rings", RINGS_SIZE)

    @classmethod
    def open(cls, fd: int, *, created_here: bool) -> Self:
        return cls(_map(fd, RINGS_SIZE, _WRITABLE), created_here)

    def close(self) -> None:
        self.memory.close()


def _map(fd: int, size: int, protection: int) -> Mapping:
    if not memfd.has_fixed_size(fd) or os.fstat(fd).st_size < size:
        raise OSError(errno.EINVAL, "the peer's shared memory is unsealed or too small")
    return Mapping(fd, size, protection)
