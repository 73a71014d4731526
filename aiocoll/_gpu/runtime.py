"""What the contexts of one member share: its GPUs, and the waiting for them."""

import contextlib
import heapq
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from aiocoll._gpu.bridge import Latch, Poller
from aiocoll._settings import Settings
from aiocoll_transports.devices.cuda.arena import Region
from aiocoll_transports.devices.cuda.driver import threads
from aiocoll_transports.devices.cuda.gpu import Gpu
from aiocoll_transports.devices.cuda.sharing import open_workspace
from aiocoll_transports.devices.cuda.streams import StreamEvent
from aiocoll_transports.devices.memory import Array
from aiocoll_transports.engine.reactor import Reactor
from aiocoll_transports.protocol.wire.channel import Channel


class Registration(NamedTuple):
    """A GPU's workspace, registered with the adapters of one link."""

    link: Any
    window: Any
    rail: int
    gpu: Gpu

    def close(self) -> None:
        self.window.close()


class GpuRuntime(Poller):
    """The reactor polls events while awake. While it sleeps, a thread waits for each stream's first."""

    def __init__(self, reactor: Reactor, settings: Settings) -> None:
        super().__init__(reactor)
        self.settings = settings
        self.gpus: dict[int, Gpu] = {}
        self.warnings: set[str] = set()
        """Those that have been logged."""
        self.registrations: dict[tuple[Channel, Gpu], Registration | None] = {}
        self._regions: dict[tuple[Channel, Gpu, bytes], Future[Region | None]] = {}
        self._queues: dict[tuple[int, int], list[tuple[int, int, StreamEvent, Latch, object]]] = {}
        self._optional: set[Latch] = set()

    def gpu(self, index: int) -> Gpu:
        if index not in self.gpus:
            self.gpus[index] = Gpu(index, self.settings.cuda_streams, self.settings.cuda_workspace_size)
        return self.gpus[index]

    def region(self, channel: Channel, gpu: Gpu, card: Array) -> Future[Region | None]:
        """A peer's workspace as `gpu` sees it, or None if that is out of reach."""
        if (key := (channel, gpu, card["name"].tobytes())) not in self._regions:
            self.forget_closed_channels()
            self._regions[key] = threads().submit(
                open_workspace, gpu.index, card.copy(), across_bridges=self.settings.cuda_across_bridges
            )
        return self._regions[key]

    def forget_closed_channels(self) -> None:
        """A peer's workspace stays allocated while it is mapped, so replacing peers must not pile them up."""
        self._regions = {key: region for key, region in self._regions.items() if not key[0].closed}
        for key in [key for key in self.registrations if key[0].closed]:
            if registration := self.registrations.pop(key):
                registration.close()

    def close(self) -> None:
        """Memory goes back to CUDA as soon as no work uses it."""
        for registration in filter(None, self.registrations.values()):
            registration.close()
        self.gpus, self.registrations, self._regions = {}, {}, {}

    def open_at(self, event: StreamEvent, latch: Latch, used: object = None) -> None:
        """Open `latch` once `event` is settled, and keep `used` alive until then.

        A latch with nothing to keep is opened early if its call fails.
        """
        queue = self._queues.setdefault((event.device, event.stream), [])
        heapq.heappush(queue, (event.serial, id(latch), event, latch, used))
        if used is None:
            self._optional.add(latch)
        self.attend()

    def from_thread(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.reactor.loop.call_soon_threadsafe(callback)

    def check(self) -> bool:
        due = {latch for latch in self._optional if latch.is_needless}
        for stream, queue in list(self._queues.items()):
            if due:
                queue[:] = sorted(entry for entry in queue if entry[3] not in due)
            while queue and queue[0][2].settled():
                due.add(heapq.heappop(queue)[3])
            if not queue:
                del self._queues[stream]
        self._optional -= due
        self.busy = bool(self._queues)
        for latch in due:
            latch.open()
        return bool(due)

    def sleep(self) -> None:
        for queue in self._queues.values():
            event = queue[0][2]
            if not event.watched:
                event.watched = True
                threads().submit(self._watch, event)

    def _watch(self, event: StreamEvent) -> None:
        event.block()
        self.from_thread(self.signal)
