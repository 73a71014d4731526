"""Where the groups of one context hand over the spans that are on a GPU."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator

import numpy as np

from aiocoll._engine.group import Devices, Group
from aiocoll._gpu import negotiation, pull, transfer
from aiocoll._gpu.bridge import Latch, group_around, pieces_of, unpack_claim
from aiocoll._gpu.runtime import GpuRuntime
from aiocoll._gpu.work import DeviceWork
from aiocoll_transports.devices.memory import STEP_BYTES, Array, DeviceArray
from aiocoll_transports.devices.span import Span, array_at
from aiocoll_transports.protocol.communicator import Communicator
from aiocoll_transports.protocol.matching.call import Call, Claim
from aiocoll_transports.protocol.wire.channel import Channel


class DeviceOps(Devices):
    def __init__(self, runtime: GpuRuntime, comm: Communicator) -> None:
        self.runtime, self.comm, self._endpoint = runtime, comm, comm.endpoint
        self.servers: dict[Call, Callable[[Call], None]] = {}
        """For each `send` that offers a GPU's memory, what serves a side call with it."""
        self.routes: dict[Channel, Counter[str]] = {}
        """The bytes that GPUs have sent to each peer, by route."""
        self._last_turns: dict[Hashable, tuple[Latch, int]] = {}
        self._proposals = itertools.count()
        self._keepers: set[asyncio.Task[None]] = set()

    # As `Group` calls them

    def scratch(self, group: Group, like: Span, count: int) -> Span:
        return Span.of(DeviceWork(group).scratch(like._elements, count=count))

    def local(self, group: Group, dst: Span, a: Span, b: Span | None) -> Awaitable[None]:
        work, out = DeviceWork(group), dst._elements
        if b is None:
            return work.bridge.spawn(work.move(out, a._elements.view(out.dtype)))
        return work.bridge.spawn(work.reduce(out, a._elements, b._elements))

    def send(self, group: Group, peer: int, src: Span) -> Awaitable[None]:
        return self.send_array(group, peer, src._elements)

    def send_array(self, group: Group, peer: int, src: Array) -> Awaitable[None]:
        work = DeviceWork(group)
        if work.bridge.order(peer) not in self._last_turns and type(src) is not DeviceArray:
            return work.bridge.send(peer, Span.of(src))
        return work.bridge.spawn(transfer.send(work, peer, src))

    def recv(self, group: Group, peer: int, dst: Span, combine: Span | None) -> Awaitable[None]:
        work = DeviceWork(group)
        work.bridge.channel(peer)
        operand = None if combine is None else combine._elements
        return work.bridge.spawn(transfer.receive(work, peer, dst._elements, operand, None, False))

    def exchange(
        self, group: Group, to: int, src: Span, frm: int, dst: Span, combine: Span | None
    ) -> Awaitable[None]:
        work = DeviceWork(group)
        target, operand = dst._elements, None if combine is None else combine._elements

        async def both() -> None:
            sent = self.send(group, to, src)
            if src._overlaps(dst):
                await transfer.receive(work, frm, target, operand, sent, True)
            elif DeviceArray in (type(target), type(operand)):
                await transfer.receive(work, frm, target, operand, None, True)
            else:
                await group.recv(frm, dst, combine)
            await sent

        return work.bridge.spawn(both())

    # As the protocol calls them

    def fetch(self, claim: Claim) -> None:
        group, dst, combine = unpack_claim(claim, self)
        work, pieces = DeviceWork(group), pieces_of(claim)

        async def fill() -> None:
            await transfer.take_indirect(work, 0, claim, dst, combine, False)
            for start in range(0, len(dst), STEP_BYTES) if pieces else ():
                pieces.fill(start, Span.of(dst[start : start + STEP_BYTES]))
                await group._breathe()

        work.bridge.start(fill())

    def serve(self, principal: Call, side: Call, channel: Channel, address: int, nbytes: int) -> None:
        if address:
            src = array_at(np.ndarray, address, np.dtype(np.uint8), (nbytes,), None, principal)
            pull.serve(DeviceWork(group_around(principal, channel, self)), 0, src, side)
        else:
            self.servers[principal](side)

    # For transfers

    @contextlib.contextmanager
    def turn(self, order: Hashable) -> Iterator[Latch | None]:
        """Keeps a place for a send that cannot be posted yet. Returns what to await before posting it."""
        earlier, waiting = self._last_turns.get(order, (None, 0))
        latch = Latch(earlier)
        self._last_turns[order] = latch, waiting + 1
        self.deferred += 1
        try:
            yield earlier
        finally:
            self.deferred -= 1
            last, waiting = self._last_turns.pop(order)
            if waiting > 1:
                self._last_turns[order] = last, waiting - 1
            latch.open()

    def next_proposal(self, channel: Channel) -> int:
        """Even on one side of a channel and odd on the other, so that the two never choose alike."""
        side: bool = channel.member < self._endpoint.member
        return next(self._proposals) % (negotiation.NUMBERS - 1) * 2 + side

    def is_in_process(self, channel: Channel) -> bool:
        return self._endpoint.transport_to(channel.member) == "inproc"

    def count(self, channel: Channel, route: str, nbytes: int) -> None:
        if channel not in self.routes:
            self.routes[channel] = Counter()
        self.routes[channel][route] += nbytes

    def keep_until_heard(self, channels: list[Channel], slot: Array) -> None:
        """Keep a piece of the workspace from reuse until these peers know that its call has failed."""

        async def keep(slot: Array) -> None:
            for _ in range(2):  # news of a death takes effect a turn of the loop after it is read
                await self._endpoint.ping(channels)

        loop = self.runtime.reactor.loop
        if not loop.is_closed() and not all(channel.closed for channel in channels):
            self._keepers.add(task := loop.create_task(keep(slot), name="aiocoll cuda"))
            task.add_done_callback(self._keepers.discard)
