"""The links, dials and partitions of one simulated run."""

import asyncio
import errno
from collections.abc import Callable, Sequence, Set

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
        self.buffering = buffering
        self._uplinks = {host: Egress() for host in hosts}
        self._wires: list[tuple[int, int, SimulatedLink]] = []
        self._blocked: Set[tuple[int, int]] = set()
        self.latest: dict[tuple[int, int], SimulatedLink] = {}
        """Each member's end of its last connection to another."""

    def connector(self, member: int) -> InprocConnector:
        return _FabricConnector(self, member)

    def round_trip(self, a: int, b: int) -> float:
        jitter = self._shuffle.delay() if self._shuffle else 0
        return self._route(a, b).latency + self._route(b, a).latency + jitter

    def separates(self, a: int, b: int) -> bool:
        return (a, b) in self._blocked or (b, a) in self._blocked

    def in_flight(self, src: int, dst: int) -> float:
        route = self._route(src, dst)
        return (
            route.bandwidth * round_trip
            if (round_trip := route.latency + self._route(dst, src).latency)
            else 0
        )

    def reset(self, a: int, b: int) -> None:
        for way in (a, b), (b, a):
            if way in self.latest:
                self.latest[way].reset()

    def block(self, ways: Set[tuple[int, int]]) -> None:
        """From now on nothing passes from the first rank of each pair to the second, and all else does."""
        self._blocked = ways
        for src, dst, wire in self._wires:
            if self.separates(src, dst):
                wire.sever(self.liveness_timeout, (src, dst) in ways)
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
        if not self.buffering:
            near.window = far.window = 0
        self._wires += (a, b, near), (b, a, far)
        self.latest[a, b], self.latest[b, a] = near, far
        return near, far


class _FabricConnector(InprocConnector):
    hub: Fabric

    def __init__(self, hub: Fabric, member: int) -> None:
        super().__init__(hub, member)
        self._redial_deadlines: dict[int, float] = {}

    def dial(self, member: int) -> None:
        fabric = self.hub
        try:
            delay = fabric.round_trip(self.member, member)
        except Exception as error:  # from the user's function of the pair, and no fault of this call
            fabric.loop.crash(error)
        else:
            fabric.loop.post(fabric.loop.now + delay, lambda: self._knock(member))

    def can_redial(self, member: int) -> bool:
        return True

    def redial(self, member: int) -> None:
        fabric, wire = self.hub, self.hub.latest[self.member, member]
        last_heard = fabric.loop.now if wire.silent_since is None else wire.silent_since
        self._redial_deadlines[member] = last_heard + fabric.liveness_timeout
        wire.close()
        self.dial(member)

    def forget(self, member: int) -> None:
        if blocked := self.hub.blocked_dials.pop((self.member, member), None):
            blocked[0].cancel()

    async def has_exited(self, member: int) -> bool:
        return await self.can_reach(member) and await super().has_exited(member)

    async def can_reach(self, member: int) -> bool:
        await asyncio.sleep(self.hub.round_trip(self.member, member))
        return not self.hub.separates(self.member, member)

    def close(self) -> None:
        super().close()
        for pair in [pair for pair in self.hub.blocked_dials if pair[0] == self.member]:
            self.forget(pair[1])

    def _knock(self, member: int) -> None:
        fabric = self.hub
        owner, peer = fabric.owners.get(self.member), fabric.owners.get(member)
        if owner is None or not owner.admits(member):
            return
        if fabric.separates(self.member, member):
            deadline = self._redial_deadlines.get(member, fabric.loop.now + fabric.liveness_timeout)
            self.forget(member)
            fabric.blocked_dials[self.member, member] = (
                fabric.loop.call_at(deadline, self._give_up, member),
                self,
            )
        elif peer is not None and peer.may_admit_later(self.member):  # it has yet to hear of the break
            fabric.latest[member, self.member].reset()
            self.dial(member)
        else:
            self._link_to(member)
            for near, far in (self.member, member), (member, self.member):
                if near in fabric.owners and fabric.buffering:
                    fabric.owners[near].on_measured(far, 2 * fabric.in_flight(near, far), True)

    def _give_up(self, member: int) -> None:
        del self.hub.blocked_dials[self.member, member]
        self.hub.owners[self.member].dial_failed(member, OSError(errno.ETIMEDOUT, "its host does not answer"))
