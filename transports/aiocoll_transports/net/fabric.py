"""This process's way onto an RDMA fabric, and the talk over a socket that sets up a link on it.

    dialler                          acceptor
                                  <- its rails' addresses
    its rails' addresses ->
                                  <- nothing, once it has reached the dialler's adapters

In place of any of these comes the reason why there can be no link. Nothing is sent over the fabric
before both ends are ready, since a lost packet is slow to be repeated.
"""

import contextlib
import errno
import ipaddress
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from aiocoll_transports.errors import TransportError
from aiocoll_transports.net.connection import Connection, ProtocolError
from aiocoll_transports.net.sockets import reason_of
from aiocoll_transports.protocol.observe.wording import printable
from aiocoll_transports.rdma import ports, verbs
from aiocoll_transports.rdma.rail import Address, Rail, explain
from aiocoll_transports.waiting import Backoff

if TYPE_CHECKING:
    from aiocoll_transports.protocol.wire.link import Link

log = logging.getLogger("aiocoll")

KNOCK_TIMEOUT = 3.0

_LONGEST_WORD = 1 << 14


class NoRdmaError(OSError):
    """The peer is there, but cannot be linked to over RDMA."""


class RdmaOptions(NamedTuple):
    devices: Sequence[str] = ()
    gid_index: int | None = None
    traffic_class: int = 0


class RdmaFabric:
    def __init__(self, options: RdmaOptions, transport: str, tls: bool, liveness_timeout: float) -> None:
        """Raises TransportError if `transport` is "rdma" and that cannot be used."""
        self.ports: list[ports.Port] = []
        self.problem = ""
        self._wanted = transport in ("auto", "rdma")
        self._options = options
        self._liveness_timeout = liveness_timeout
        self._told = False
        if not self._wanted:
            return
        try:
            if tls:
                raise TransportError("tls= does not encrypt RDMA; leave it out, or use transport='tcp'")
            chosen = ports.choose_ports(options.devices, options.gid_index)
            for port in chosen:
                verbs.check_device(port.device)
            self.ports = chosen
        except TransportError as error:
            if transport == "rdma":
                raise TransportError(f"transport='rdma' cannot be used: {error}") from None
            self.problem = str(error)

    def note_fallback(self, reason: str) -> None:
        """Say why TCP is used: as a warning where RDMA was to be expected, and after that only at DEBUG."""
        if self._wanted:
            level = logging.WARNING if self.ports or self._options.devices else logging.INFO
            log.log(logging.DEBUG if self._told else level, "using TCP between hosts, not RDMA: %s", reason)
            self._told = True

    async def dial(self, connection: Connection, undo: contextlib.ExitStack) -> list[Rail]:
        """The dialler's part. `undo` closes the rails. Raises NoRdmaError, or the connection's errors."""
        theirs = await _hear(connection)
        try:
            rails = self._open_rails(len(theirs), undo)
            self._connect(rails, theirs)
        except OSError as error:
            raise await _give_up(connection, error) from None
        await connection.write(msgspec.json.encode([rail.address for rail in rails]))
        await _hear(connection)
        return rails

    async def answer(self, connection: Connection, undo: contextlib.ExitStack) -> list[Rail]:
        """The acceptor's part."""
        try:
            rails = self._open_rails(len(self.ports), undo)
        except OSError as error:
            raise await _give_up(connection, error) from None
        await connection.write(msgspec.json.encode([rail.address for rail in rails]))
        theirs = await _hear(connection)
        while len(rails) > max(len(theirs), 1):
            rails.pop().close()
        try:
            self._connect(rails, theirs)
            for rail, address in zip(rails, theirs, strict=False):
                await _knock(rail, address)
        except OSError as error:
            raise await _give_up(connection, error) from None
        await connection.write(msgspec.json.encode([]))
        return rails

    def _open_rails(self, most: int, undo: contextlib.ExitStack) -> list[Rail]:
        if not self.ports:
            raise OSError(self.problem or "another transport was asked for")
        rails: list[Rail] = []
        for port in self.ports[:most]:
            rails.append(Rail(port, first=not rails))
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
        word: list[Address] | str = msgspec.json.decode(
            await connection.read(_LONGEST_WORD), type=list[Address] | str
        )
    except ValueError as error:
        raise ProtocolError(f"it sent no RDMA addresses: {error}") from None
    if isinstance(word, str):
        raise NoRdmaError(f"at the other end, {printable(word)}")
    return word


async def _give_up(connection: Connection, error: OSError) -> NoRdmaError:
    await connection.write(msgspec.json.encode(reason_of(error)))
    return NoRdmaError(reason_of(error))
