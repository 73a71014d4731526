"""Makes links between the members of a group that lives on one event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeAlias

from aiocoll_transports.inproc.link import InprocLink
from aiocoll_transports.protocol.connector import LinkOwner
from aiocoll_transports.protocol.wire.link import Link

LinkPair: TypeAlias = Callable[[int, int], tuple[Link, Link]]


class Hub:
    """Where the members find each other. `pair(a, b)` makes the two ends of a link between them."""

    def __init__(self, transport: str = "inproc", pair: LinkPair = lambda a, b: InprocLink.pair()) -> None:
        self.transport = transport
        self.pair = pair
        self.owners: dict[int, LinkOwner] = {}

    def connector(self, member: int) -> "InprocConnector":
        return InprocConnector(self, member)


class InprocConnector:
    def __init__(self, hub: Hub, member: int) -> None:
        self.hub = hub
        self.member = member

    def start(self, owner: LinkOwner) -> None:
        self.hub.owners[self.member] = owner

    def dial(self, member: int) -> None:
        asyncio.get_running_loop().call_soon(self._link_to, member)

    def can_redial(self, member: int) -> bool:
        return False

    def redial(self, member: int) -> None:
        self.dial(member)

    def forget(self, member: int) -> None:
        pass

    def knows(self, member: int) -> bool:
        return True

    def route(self, member: int) -> str:
        return self.hub.transport

    async def has_exited(self, member: int) -> bool:
        return member not in self.hub.owners

    async def can_reach(self, member: int) -> bool:
        return True

    def close(self) -> None:
        self.hub.owners.pop(self.member, None)

    async def wait_closed(self) -> None:
        pass

    def _link_to(self, member: int) -> None:
        owner, peer = self.hub.owners.get(self.member), self.hub.owners.get(member)
        if owner is None or not owner.admits(member):
            return
        if peer is None or not peer.admits(self.member):
            owner.dial_failed(member, ConnectionRefusedError("it refused the link"))
            return
        near, far = self.hub.pair(self.member, member)
        owner.attach(member, near)
        peer.attach(self.member, far)
