"""The memory to which the peer may write at this moment: one target for each stretch that was granted.

A target is the receive's own buffer, or, for bytes that are to be reduced, a stage of the link's.
"""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from aiocoll_transports.rdma import verbs
from aiocoll_transports.rdma.memory import Memory, MemoryRegion, check_spare, lock_limit
from aiocoll_transports.rdma.rail import Rail

STRETCH = 4 << 20
MOST_TARGETS = 16
"""A place's number, modulo this, differs from that of every other target's."""

# A shorter message is copied through the slots sooner than it is registered.
_LEAST_BYTES = 128 << 10
_STAGES_KEPT = 2


@dataclass(eq=False, slots=True)
class Target:
    place: int
    message: int
    rail: int
    region: MemoryRegion
    stage: NDArray[np.uint8] | None
    loan: object
    address: int
    """Where the next bytes land."""
    missing: int
    patience: asyncio.TimerHandle | None = None
    """Set once the peer has been asked to stop writing."""
    lost: bool = False
    """Whether the memory has gone back to its owner without the peer's consent."""


class Targets:
    def __init__(self, rails: Sequence[Rail]) -> None:
        self.by_index: list[Target | None] = [None] * MOST_TARGETS
        self._rails = rails
        self._limit = lock_limit()
        self._serials = itertools.count()
        self._stages: list[list[tuple[MemoryRegion, NDArray[np.uint8]]]] = [[] for _ in rails]

    def all(self) -> list[Target]:
        return [target for target in self.by_index if target is not None]

    def find(self, place: int) -> Target | None:
        target = self.by_index[place % MOST_TARGETS]
        return target if target is not None and target.place == place else None

    def register(self, rail: int, address: int, nbytes: int, access: int) -> MemoryRegion:
        """Register memory for one transfer. Raises OSError if it should go through the slots instead."""
        check_spare(nbytes, self._limit)
        return self._rails[rail].register(Memory(address, nbytes), access)

    def open(self, message: int, address: int, nbytes: int, loan: object) -> Target | None:
        """A target at `address`, or with none a stage. Rails take turns. None if there can be no target."""
        if None not in self.by_index:
            return None
        if nbytes < _LEAST_BYTES and all(target.message != message for target in self.all()):
            return None
        serial, index = next(self._serials), self.by_index.index(None)
        rail, stage = serial % len(self._rails), None
        try:
            if address:
                region = self.register(rail, address, nbytes, verbs.LOCAL_WRITE | verbs.REMOTE_WRITE)
            else:
                region, stage = self._take_stage(rail)
        except OSError:
            return None
        place = (serial % 2**24 + 1) * MOST_TARGETS + index
        target = Target(place, message, rail, region, stage, loan, region.address, nbytes)
        self.by_index[index] = target
        return target

    def close(self, target: Target) -> None:
        """The peer will write to it no more. Its bytes stay readable until the next `open`."""
        self.by_index[target.place % MOST_TARGETS] = None
        if target.patience is not None:
            target.patience.cancel()
        spare = self._stages[target.rail]
        if target.stage is not None and len(spare) < _STAGES_KEPT:
            spare.append((target.region, target.stage))
        else:
            target.region.close()

    def _take_stage(self, rail: int) -> tuple[MemoryRegion, NDArray[np.uint8]]:
        if self._stages[rail]:
            return self._stages[rail].pop()
        stage = np.empty(STRETCH, np.uint8)
        return self.register(rail, stage.ctypes.data, STRETCH, verbs.LOCAL_WRITE | verbs.REMOTE_WRITE), stage
