"""This process's place in one job: what a context shares with all that are derived from it."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

from aiocoll._diagnostics import inspection
from aiocoll._engine.finalizers import defer_if_unsafe
from aiocoll._gpu.runtime import GpuRuntime
from aiocoll._settings import CHUNK_SIZE, RDMA_CHUNK_SIZE, Settings
from aiocoll.algorithms._selection import Situation
from aiocoll_transports.devices.span import Pool
from aiocoll_transports.fork import call_in_children
from aiocoll_transports.inproc.link import InprocLink
from aiocoll_transports.protocol.communicator import Communicator
from aiocoll_transports.protocol.connector import Connector
from aiocoll_transports.protocol.endpoint import Endpoint
from aiocoll_transports.protocol.observe.tracing import Tracer

if TYPE_CHECKING:
    from aiocoll._bootstrap.meet import Meeting

log = logging.getLogger("aiocoll")

# How long a rank that is failing tries to get its farewell out.
HURRIED_CLOSE = 0.25


class LocalMember:
    def __init__(
        self,
        member_id: int,
        connector: Connector,
        hosts: dict[int, Hashable],
        settings: Settings,
        meeting: "Meeting | None" = None,
    ) -> None:
        """`hosts` gives each member's host by its id. A group on one loop has had no `meeting`."""
        self.id = member_id
        self.hosts = hosts
        self.settings = settings
        self.pool = Pool(settings.pool_size)
        self.endpoint = Endpoint(
            member_id,
            connector,
            loopback=InprocLink.loopback,
            max_unmatched=settings.max_unmatched,
            liveness_timeout=settings.liveness_timeout,
            after_close=self._after_close,
        )
        self.gpu_runtime = GpuRuntime(self.endpoint.reactor, settings)
        self.meeting = meeting
        self._loop_watch: AsyncGenerator[None, None] | None = None
        self._deferred_closes: set[asyncio.Task[None]] = set()
        call_in_children(self.endpoint.disown)
        self._tracer: Tracer | None = None
        self.endpoint.reactor.wish_for_thread(self.endpoint, settings.progress == "auto")
        connector.start(self.endpoint)

    def observe(self, comm: Communicator) -> None:
        """Show a new context in traces, to the launcher and to the reactor."""
        self._pace()
        run = self.meeting.connector.run if self.meeting else id(self.hosts) ^ os.getpid() << 48
        if self.settings.trace is not None:
            self._tracer = self._tracer or Tracer(self.settings.trace, run, self.settings.name, comm)
            self._tracer.follow(comm)
        inspection.show(run, comm)
        log.debug("rank %d of %d has opened context %x", comm.rank, comm.size, comm.context)

    def situation(self, members: Sequence[int]) -> Situation:
        """What the choice of an algorithm goes by, but for the size. The same on all of these members."""
        hosts, meeting = len({self.hosts[member] for member in members}), self.meeting
        crowded = meeting is not None and meeting.are_crowded(members)
        shared = hosts == 1 and (meeting is None or meeting.share_memory(members))
        return Situation(0, len(members), hosts, crowded, shared)

    def chunk_size(self, members: Iterable[int]) -> int:
        """For calls among these members. The default is the same on all of them."""
        rdma = self.meeting is not None and self.meeting.use_rdma(members)
        return self.settings.chunk_size or (RDMA_CHUNK_SIZE if rdma else CHUNK_SIZE)

    async def close_with_loop(self) -> None:
        """Have contexts that are still open closed when the loop shuts down, lest peers see a death."""

        # Runners close unfinished async generators last of all, and unlike a task this one is not
        # in the way of a program that waits for all its tasks.
        async def watch() -> AsyncGenerator[None, None]:
            try:
                yield
            finally:
                if self._loop_watch is not None:
                    self._loop_watch = None
                    for comm in self.endpoint.open_comms():
                        comm.why_closed = "the context was closed when its event loop ended; connect anew"
                        await self.close(
                            comm, "has ended its program or event loop", self.settings.close_timeout
                        )
                    if not self.endpoint.forked:
                        await self.endpoint.cut()  # the runner may have cancelled what `abort` began

        if self._loop_watch is None:
            self._loop_watch = watch()
            await anext(self._loop_watch)

    async def close(self, comm: Communicator, story: str, patience: float) -> None:
        """Close one context, after giving its sends `patience` seconds. Cancelling it cuts that short."""
        if not self.endpoint.forked and not defer_if_unsafe(
            self.endpoint.reactor, self._start_closing, comm, story, patience
        ):
            await self._close(comm, story, patience)

    def _start_closing(self, comm: Communicator, story: str, patience: float) -> None:
        task = asyncio.create_task(self._close(comm, story, patience), name="aiocoll close")
        self._deferred_closes.add(task)
        task.add_done_callback(self._deferred_closes.discard)

    async def _close(self, comm: Communicator, story: str, patience: float) -> None:
        endpoint, loop = self.endpoint, self.endpoint.reactor.loop
        deadline = loop.time() + patience
        try:
            if not comm.closed:
                comm.stop_receiving()
            await endpoint.wait_until(lambda: not any(comm.live_calls()), patience)
        except asyncio.CancelledError:
            self._abort(comm, story)
            raise
        endpoint.close_comm(comm, story)
        self._pace()
        if endpoint.closing:
            await endpoint.wind_down(max(deadline - loop.time(), HURRIED_CLOSE))

    def abort(self, comm: Communicator, story: str) -> None:
        if not self.endpoint.forked and not defer_if_unsafe(self.endpoint.reactor, self._abort, comm, story):
            self._abort(comm, story)

    def _abort(self, comm: Communicator, story: str) -> None:
        self.endpoint.close_comm(comm, story)
        self._pace()
        if self.endpoint.closing:
            self.endpoint.cut()

    def _pace(self) -> None:
        """All members that have not left compete for the host, whichever contexts they are in."""
        if self.endpoint.closing:
            self.endpoint.reactor.forget_pace(self.id)
        elif self.meeting is not None:
            self.meeting.pace(self.endpoint.reactor, self.hosts.keys() - self.endpoint.departures.keys())

    async def _after_close(self) -> None:
        if self._tracer is not None:
            self._tracer.close()
        self.gpu_runtime.close()
        if self.meeting is not None:
            await self.meeting.close()
        watch, self._loop_watch = self._loop_watch, None
        if watch is not None:
            await watch.aclose()
