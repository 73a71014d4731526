"""This process's way onto an RDMA fabric, and the talk over a socket that sets up a link on it.

    dialler                          acceptor
                                  <- its rails' addresses
    its rails' addresses ->
                                  <- nothing, once it has reached the dialler's adapters

In place of any of these comes the reason why there can be no link. Nothing is sent over the fabric
before both ends are ready, since a lost packet is slow to be repeated.

Ranks take the port nearest to them, but a host's ports may be on networks that do not meet. Then null
comes in place of a reason, and both begin again with the first port of their host.
"""

import contextlib
import errno
import ipaddress
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from aiocoll_transports.errors import TransportError
from aiocoll_transports.net.card import Card
from aiocoll_transports.net.connection import Connection, ProtocolError
from aiocoll_transports.net.sockets import reason_of
from aiocoll_transports.protocol.observe.wording import printable
from aiocoll_transports.rdma import native, ports, verbs
from aiocoll_transports.rdma.domain import Domain
from aiocoll_transports.rdma.nearness import nearest_port
from aiocoll_transports.rdma.rail import Address, Rail, explain
from aiocoll_transports.waiting import Backoff

if TYPE_CHECKING:
    from aiocoll_transports.protocol.wire.link import Link

log = logging.getLogger("aiocoll")

KNOCK_TIMEOUT = 3.0

_LONGEST_WORD = 1 << 14


class NoRdmaError(OSError):
    """The peer is there, but cannot be linked to over RDMA."""


class _AgainError(NoRdmaError):
    """The two ends' first ports may yet do."""


class RdmaOptions(NamedTuple):
    devices: Sequence[str] = ()
    gid_index: int | None = None
    traffic_class: int = 0


class RdmaFabric:
    def __init__(self, options: RdmaOptions, transport: str, tls: bool, liveness_timeout: float) -> None:
        """Raises TransportError if `transport` is "rdma" and that cannot be used."""
        self.ports: list[ports.Port] = []
        self.problem = ""
        self._first_ports: list[ports.Port] = []
        self._equals: list[ports.Port] = []
        self._domains: dict[str, Domain] = {}
        self._wanted = transport in ("auto", "rdma")
        self._options = options
        self._liveness_timeout = liveness_timeout
        self._told = self._told_of_detour = False
        if not self._wanted:
            return
        try:
            if tls:
                raise TransportError("tls= does not encrypt RDMA; leave it out, or use transport='tcp'")
            chosen, equals = ports.choose_with_equals(options.devices, options.gid_index)
            native.kernel_protects_forks()
            for port in chosen:
                verbs.check_device(port.device)
            self.ports, self._first_ports, self._equals = chosen, chosen, equals
        except TransportError as error:
            if transport == "rdma":
                raise TransportError(f"transport='rdma' cannot be used: {error}") from None
            self.problem = str(error)

    def take_place(self, own: Card, members: Iterable[Card]) -> None:
        """Choose among equal ports, on first hearing of the members. They are in the order of their ranks."""
        equals, self._equals = self._equals, []
        if len(equals) > 1:
            before = itertools.takewhile(lambda card: card.id != own.id, members)
            earlier = [card.processors.mask for card in before if card.shares_kernel(own)]
            self.ports = [nearest_port(equals, own.processors.mask, earlier)]

    def note_fallback(self, reason: str) -> None:
        """Say why TCP is used: as a warning where RDMA was to be expected, and after that only at DEBUG."""
        if self._wanted:
            level = logging.WARNING if self.ports or self._options.devices else logging.INFO
            log.log(logging.DEBUG if self._told else level, "using TCP between hosts, not RDMA: %s", reason)
            self._told = True

    async def dial(self, connection: Connection, undo: contextlib.ExitStack) -> list[Rail]:
        """The dialler's part. `undo` closes the rails. Raises NoRdmaError, or the connection's errors."""
        return await self._take_part(self._dial, connection, undo)

    async def answer(self, connection: Connection, undo: contextlib.ExitStack) -> list[Rail]:
        """The acceptor's part."""
        return await self._take_part(self._answer, connection, undo)

    async def _take_part(
        self,
        part: Callable[[Connection, list[ports.Port], contextlib.ExitStack], Awaitable[list[Rail]]],
        connection: Connection,
        undo: contextlib.ExitStack,
    ) -> list[Rail]:
        first_try = undo.enter_context(contextlib.ExitStack())
        try:
            return await part(connection, self.ports, first_try)
        except _AgainError:
            first_try.close()
        rails = await part(connection, self._first_ports, undo)
        log.log(
            logging.DEBUG if self._told_of_detour else logging.WARNING,
            "%s does not work with the port nearest to a peer, so the link takes %s and that peer's first; "
            "name the ports with rdma_device= to save the attempt",
            self.ports[0],
            rails[0].port,
        )
        self._told_of_detour = True
        return rails

    async def _dial(
        self, connection: Connection, own: list[ports.Port], undo: contextlib.ExitStack
    ) -> list[Rail]:
        theirs = await _hear(connection)
        try:
            rails = self._open_rails(own[: len(theirs)], undo)
            self._connect(rails, theirs)
        except OSError as error:
            raise await self._give_up(connection, error, own, theirs) from None
        await self._tell(connection, rails, own)
        await _hear(connection)
        return rails

    async def _answer(
        self, connection: Connection, own: list[ports.Port], undo: contextlib.ExitStack
    ) -> list[Rail]:
        try:
            rails = self._open_rails(own, undo)
        except OSError as error:
            raise await self._give_up(connection, error, own, []) from None
        await self._tell(connection, rails, own)
        theirs = await _hear(connection)
        while len(rails) > max(len(theirs), 1):
            rails.pop().close()
        try:
            self._connect(rails, theirs)
            for rail, address in zip(rails, theirs, strict=False):
                await _knock(rail, address)
        except OSError as error:
            raise await self._give_up(connection, error, own, theirs) from None
        await connection.write(msgspec.json.encode([]))
        return rails

    async def _tell(self, connection: Connection, rails: list[Rail], own: list[ports.Port]) -> None:
        has_fallback = own != self._first_ports
        addresses = [msgspec.structs.replace(rail.address, has_fallback=has_fallback) for rail in rails]
        await connection.write(msgspec.json.encode(addresses))

    async def _give_up(
        self, connection: Connection, error: OSError, own: list[ports.Port], theirs: list[Address]
    ) -> NoRdmaError:
        again = own != self._first_ports or any(address.has_fallback for address in theirs)
        await connection.write(msgspec.json.encode(None if again else reason_of(error)))
        return (_AgainError if again else NoRdmaError)(reason_of(error))

    def _open_rails(self, own: list[ports.Port], undo: contextlib.ExitStack) -> list[Rail]:
        if not self.ports:
            raise OSError(self.problem or "another transport was asked for")
        rails: list[Rail] = []
        for port in own:
            domain = self._domains.get(port.device)
            if domain is None or not domain.rails:
                domain = self._domains[port.device] = Domain(port.device)
            rails.append(Rail(port, domain, first=not rails))
            undo.callback(rails[-1].close)
        return rails

    def _connect(self, rails: list[Rail], theirs: list[Address]) -> None:
        if not theirs:
            raise OSError("no adapter was named")
        for rail, address in zip(rails, theirs, strict=False):
            try:
                rail.connect(address, self._options.traffic_class, self._liveness_timeout)
            except OSError as error:  # on RoCE, the kernel looks for the peer's MAC address here
                raise _out_of_reach(rail, address, reason_of(error)) from None


def make_link(connection: Connection, rails: list[Rail]) -> "Link":
    from aiocoll_transports.rdma.link import RdmaLink

    return RdmaLink(rails, connection.detach())


async def _knock(rail: Rail, peer: Address) -> None:
    """Connecting a queue pair sends nothing, so it succeeds between fabrics that do not meet."""
    rail.knock()
    backoff = Backoff()
    while not (completions := rail.poll()) and backoff.elapsed < KNOCK_TIMEOUT:
        await backoff.pause()
    if not completions or completions[0].status:
        outcome = explain(completions[0].status) if completions else "there was no answer"
        raise _out_of_reach(rail, peer, outcome)


def _out_of_reach(rail: Rail, peer: Address, why: str) -> OSError:
    gid = ipaddress.IPv6Address(peer.gid)
    return OSError(
        errno.EHOSTUNREACH,
        f"{rail.port} does not reach {gid.ipv4_mapped or gid}: {why}; "
        "choose ports of one fabric with rdma_device= and rdma_gid_index=",
    )


async def _hear(connection: Connection) -> list[Address]:
    try:
        word: list[Address] | str | None = msgspec.json.decode(
            await connection.read(_LONGEST_WORD), type=list[Address] | str | None
        )
    except ValueError as error:
        raise ProtocolError(f"it sent no RDMA addresses: {error}") from None
    if word is None:
        raise _AgainError("the other end wants to try other ports")
    if isinstance(word, str):
        raise NoRdmaError(f"at the other end, {printable(word)}")
    return word
