"""A rank's protection domain on one adapter, and the registrations that its links share.

Memory is registered by block of an `Extent`, and never looked up by its address alone. A block stays until
its extent ends, or until it is idle and the limit of locked memory needs its room. No block is open to peers:
they write through memory windows.

A thread of the domain's own registers and deregisters, in the order of asking.
"""

import asyncio
import contextlib
import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from aiocoll_transports.extents import Extent
from aiocoll_transports.rdma import native, verbs
from aiocoll_transports.rdma.memory import Memory, MemoryRegion, lock_limit, shortfall
from aiocoll_transports.rdma.windows import can_use_windows

BLOCK = 16 << 20
STRETCH = 4 << 20
"""The most that is granted at once. A block reaches this far into the next, so each stretch lies in one."""

_LEAST_STAGES_KEPT, _STAGES_PER_RAIL = 8, 2


class Domain:
    """Raises OSError where the adapter refuses. It closes when the last of its rails has left."""

    loop: asyncio.AbstractEventLoop
    """Its links set this."""

    def __init__(self, device: str) -> None:
        self.keeps_private_memory = native.kernel_protects_forks()
        """If not, a forked child lacks the pages that are registered, so they must go with their transfer."""
        self.context = verbs.open_device(device)
        with verbs.attempting(f"make a protection domain on {device}"):
            self.pd = verbs.library().PD(self.context)
        self._address = native.domain_address(self.pd)
        self.has_windows = can_use_windows(self.pd)
        self.rails = 0
        self.registered = 0
        """How many registrations it has asked for."""
        self._writable = verbs.LOCAL_WRITE | (verbs.WINDOW_BIND if self.has_windows else 0)
        self._limit, self._process = lock_limit(), os.getpid()
        self._regions: set[MemoryRegion] = set()
        self._blocks: dict[Extent, dict[int, MemoryRegion]] = {}  # the last to be used comes last
        self._stages: list[MemoryRegion] = []
        self._thread = ThreadPoolExecutor(1, "aiocoll rdma")

    def leave(self) -> None:
        self.rails -= 1
        if self.rails:
            return
        self._thread.shutdown(wait=False, cancel_futures=True)
        for extent in self._blocks:
            extent.watchers.discard(self._on_end)
        self._blocks, self._stages = {}, []
        for region in list(self._regions):
            region.close()
        verbs.release(self.pd)
        self.pd = self.context = None

    def register_now(self, memory: Memory, access: int) -> MemoryRegion:
        """Raises OSError. The caller closes the region."""
        region = self._new_region(memory, [access])
        region.register()
        if region.error is not None:
            raise region.error
        return region

    # These return a region that may not be registered yet, or None near the limit. `release` must follow.

    def take_block(
        self, extent: Extent, address: int, *, writable: bool, prefer_writable: bool = False
    ) -> MemoryRegion | None:
        """The block that holds a stretch at `address`. In a call's buffer, the next one is begun too."""
        last = max(0, (extent.nbytes - STRETCH - 1) // BLOCK)
        index = min((address - extent.address) // BLOCK, last)
        accesses = [self._writable] if writable or prefer_writable else []
        accesses += [] if writable else [verbs.READ_ONLY]
        if (region := self._block(extent, index, accesses, evict=True)) is not None:
            region.users += 1
            if index < last and not extent.lasting:
                self._block(extent, index + 1, accesses, evict=False)
        return region

    def take_source(self, address: int, nbytes: int) -> MemoryRegion | None:
        """For a single transfer from memory of which nothing else is known."""
        if not self._make_room(nbytes, evict=True):
            return None
        region = self._begin(Memory(address, nbytes), [verbs.READ_ONLY])
        region.users = 1
        return region

    def take_stage(self) -> MemoryRegion | None:
        """Memory of the domain's own, for one stretch. Without windows it is open to peers."""
        if self._stages:
            region = self._stages.pop()
        elif self._make_room(STRETCH, evict=True):
            access = self._writable if self.has_windows else verbs.LOCAL_WRITE | verbs.REMOTE_WRITE
            stage = private_pages(STRETCH)
            region = self._begin(Memory(stage.ctypes.data, STRETCH), [access], stage=stage)
        else:
            return None
        region.users = 1
        return region

    def release(self, region: MemoryRegion) -> None:
        region.users -= 1
        if region.users or region.is_kept or not self.rails:
            return
        most_stages = max(_LEAST_STAGES_KEPT, _STAGES_PER_RAIL * self.rails)
        if region.stage is not None and region.error is None and len(self._stages) < most_stages:
            self._stages.append(region)
        else:
            self._discard(region)

    def _block(self, extent: Extent, index: int, accesses: list[int], *, evict: bool) -> MemoryRegion | None:
        blocks = self._blocks[extent] = self._blocks.pop(extent, {})
        extent.watchers.add(self._on_end)
        if (region := blocks.get(index)) is not None:
            if region.error is None and (region.access or verbs.READ_ONLY in accesses):
                return region
            self._drop(blocks.pop(index))
        memory = Memory(extent.address + index * BLOCK, min(BLOCK + STRETCH, extent.nbytes - index * BLOCK))
        if not self._make_room(memory.nbytes, evict=evict):
            return None
        region = blocks[index] = self._begin(memory, accesses, shared=extent.shared)
        region.is_kept = True
        return region

    def _make_room(self, nbytes: int, *, evict: bool) -> bool:
        if (missing := shortfall(nbytes, self._limit)) <= 0 or not evict:
            return missing <= 0
        homes = self._blocks.values()
        idle = [(blocks, index) for blocks in homes for index, region in blocks.items() if not region.users]
        if sum(blocks[index].nbytes for blocks, index in idle) + len(self._stages) * STRETCH < missing:
            return False
        for blocks, index in idle:
            if shortfall(nbytes, self._limit) > 0:
                self._drop(blocks.pop(index))
        while self._stages and shortfall(nbytes, self._limit) > 0:
            self._discard(self._stages.pop())
        return shortfall(nbytes, self._limit) <= 0

    def _on_end(self, extent: Extent, collected: bool) -> None:
        if os.getpid() != self._process:  # a forked child would deregister its parent's memory
            return
        if not collected:
            for region in self._blocks.pop(extent, {}).values():
                self._drop(region)
        else:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self.loop.call_soon_threadsafe(self._on_end, extent, False)

    def _drop(self, region: MemoryRegion) -> None:
        region.is_kept = False
        if not region.users:
            self._discard(region)

    def _discard(self, region: MemoryRegion) -> None:
        if self.keeps_private_memory:
            region.uncount()  # whatever takes its room is registered after it has gone
            self._run(region.close)
        else:
            region.close()

    def _new_region(self, memory: Memory, accesses: Sequence[int]) -> MemoryRegion:
        self.registered += 1
        return MemoryRegion(self._address, memory, accesses, self._regions)

    def _begin(
        self, memory: Memory, accesses: Sequence[int], *, stage: object = None, shared: bool = False
    ) -> MemoryRegion:
        region = self._new_region(memory, accesses)
        region.stage, region.stays_in_children = stage, shared and not self.keeps_private_memory
        region.attempt = self._run(region.register)
        return region

    def _run(self, work: Callable[[], None]) -> Future[None]:
        try:
            return self._thread.submit(work)
        except RuntimeError:  # Python is exiting, or may start no more threads
            work()
            done: Future[None] = Future()
            done.set_result(None)
            return done


def private_pages(nbytes: int) -> np.typing.NDArray[np.uint8]:
    """Whole pages, so that a forked child that goes without them misses nothing else."""
    return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), np.uint8)
