"""The links, dials and partitions of one simulated run."""

import asyncio
import errno
from collections.abc import Callable, Mapping, Sequence

from aiocoll.testing._clock import VirtualLoop
from aiocoll.testing._wire import TRANSPORT, Egress, Route, Shuffle, SimulatedLink
from aiocoll_transports.inproc.connector import Hub, InprocConnector


class Fabric(Hub):
    """`measure(src, dst, on_one_host)` returns a route's latency and bandwidth."""

    def __init__(
        self,
        loop: VirtualLoop,
        hosts: Sequence[str],
        measure: Callable[[int, int, bool], tuple[float, float]],
        *,
        shuffle: Shuffle | None,
        buffering: bool,
        liveness_timeout: float,
    ) -> None:
        super().__init__(TRANSPORT, self._pair)
        self.loop = loop
        self.hosts = hosts
        self.liveness_timeout = liveness_timeout
        self.routes: dict[tuple[int, int], Route] = {}
        self.blocked_dials: dict[tuple[int, int], tuple[asyncio.TimerHandle, _FabricConnector]] = {}
        self._measure = measure
        self._shuffle = shuffle
        self._buffering = buffering
        self._uplinks = {host: Egress() for host in hosts}
        self._wires: list[tuple[int, int, SimulatedLink]] = []
        self._sides: Mapping[int, int] = {}

    def connector(self, member: int) -> InprocConnector:
        return _FabricConnector(self, member)

    def round_trip(self, a: int, b: int) -> float:
        jitter = self._shuffle.delay() if self._shuffle else 0
        return self._route(a, b).latency + self._route(b, a).latency + jitter

    def separates(self, a: int, b: int) -> bool:
        return self._sides.get(a) != self._sides.get(b)

    def divide(self, sides: Mapping[int, int]) -> None:
        """From now on only ranks on one side reach each other. Those left out are a side too."""
        self._sides = sides
        for src, dst, wire in self._wires:
            if self.separates(src, dst):
                wire.sever(self.liveness_timeout)
            else:
                wire.restore()
        for pair in [pair for pair in self.blocked_dials if not self.separates(*pair)]:
            timer, connector = self.blocked_dials.pop(pair)
            timer.cancel()
            connector.dial(pair[1])

    def _route(self, src: int, dst: int) -> Route:
        if (src, dst) not in self.routes:
            on_one_host = self.hosts[src] == self.hosts[dst]
            port = Egress() if on_one_host else self._uplinks[self.hosts[src]]
            self.routes[src, dst] = Route(*self._measure(src, dst, on_one_host), port)
        return self.routes[src, dst]

    def _pair(self, a: int, b: int) -> tuple[SimulatedLink, SimulatedLink]:
        near, far = (SimulatedLink(self.loop, self._route(*way), self._shuffle) for way in ((a, b), (b, a)))
        near.peer, far.peer = far, near
        if not self._buffering:
            near.window = far.window = 0
        self._wires += (a, b, near), (b, a, far)
        return near, far


class _FabricConnector(InprocConnector):
    hub: Fabric

    def dial(self, member: int) -> None:
        fabric = self.hub
        try:
            delay = fabric.round_trip(self.member, member)
        except Exception as error:  # from the user's function of the pair, and no fault of this call
            fabric.loop.crash(error)
        else:
            fabric.loop.post(fabric.loop.now + delay, lambda: self._knock(member))

    async def has_exited(self, member: int) -> bool:
        await asyncio.sleep(self.hub.round_trip(self.member, member))
        return not self.hub.separates(self.member, member) and await super().has_exited(member)

    def close(self) -> None:
        super().close()
        for pair in [pair for pair in self.hub.blocked_dials if pair[0] == self.member]:
            self.hub.blocked_dials.pop(pair)[0].cancel()

    def _knock(self, member: int) -> None:
        fabric = self.hub
        if not fabric.separates(self.member, member):
            self._link_to(member)
        elif self.member in fabric.owners:
            timer = fabric.loop.call_later(fabric.liveness_timeout, self._give_up, member)
            fabric.blocked_dials[self.member, member] = timer, self

    def _give_up(self, member: int) -> None:
        del self.hub.blocked_dials[self.member, member]
        self.hub.owners[self.member].dial_failed(member, OSError(errno.ETIMEDOUT, "its host does not answer"))
