"""Makes the one link between two members, on demand, over shared memory, RDMA or TCP.

The dialler brings all that a link needs (shared memory, or two connections a lane) and the acceptor gives a
verdict of one byte. The acceptor attaches in the very step in which it says yes, and the dialler when it
hears so, which leaves no half-made link to undo.

When both dial at once, the dial of the lower id wins. That member withholds its verdict until its own
dial has ended; the other accepts at once and cancels its own.

A TCP link that breaks is dialled again in the same way. An acceptor that has yet to notice the break
withholds its verdict until it does, so a stale dial never replaces a working link.
"""

import asyncio
import contextlib
import errno
import logging
import socket
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from aiocoll_transports.errors import TransportError
from aiocoll_transports.net import descriptors, handshake, widening
from aiocoll_transports.net.addresses import Path, advice
from aiocoll_transports.net.bind_address import BindAddresses
from aiocoll_transports.net.card import Card, meet_over_rdma, this_machine, this_process
from aiocoll_transports.net.connection import Connection
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.net.fabric import NoRdmaError, RdmaFabric, RdmaOptions, make_link
from aiocoll_transports.net.flows import Flows
from aiocoll_transports.net.handshake import DiallerHello, Purpose
from aiocoll_transports.net.listener import Listener
from aiocoll_transports.net.processors import these_processors
from aiocoll_transports.net.sharing import Sharing
from aiocoll_transports.net.sockets import EXHAUSTED, listen_on, reason_of
from aiocoll_transports.net.supervisor import Supervisor
from aiocoll_transports.protocol.connector import LinkOwner, ShortageError
from aiocoll_transports.waiting import Backoff, Tasks, deadline, race

if TYPE_CHECKING:
    from aiocoll_transports.protocol.wire.link import Link

log = logging.getLogger("aiocoll")

PROBE_TIMEOUT = 1.0
# Long enough for the kernel to repeat a lost SYN.
REACH_TIMEOUT = 2.5

_ACCEPTED, _REFUSED = b"A", b"R"


class _NoVerdictError(ConnectionError):
    """The acceptor has gone, or else the connection was reset."""


class SocketConnector:
    """A `Connector` that listens on TCP and on an abstract Unix socket from the moment it is made."""

    def __init__(
        self,
        bind: BindAddresses,
        credentials: Credentials,
        *,
        transport: str = "auto",
        liveness_timeout: float = 30.0,
        host: str | None = None,
        rdma: RdmaOptions | None = None,
        single_copy: bool = True,
        tcp_streams: int | None = None,
    ) -> None:
        self._fabric = RdmaFabric(
            rdma or RdmaOptions(), transport, bool(credentials.tls_client), liveness_timeout
        )
        self._credentials = credentials
        self._liveness_timeout = liveness_timeout
        self._owner: LinkOwner | None = None
        self._cards: dict[int, Card] = {}
        self._routes: dict[int, str] = {}
        self._dials: dict[int, asyncio.Task[None]] = {}
        self._flows: dict[int, Flows] = {}
        self._supervisor = Supervisor(tcp_streams, self._on_measured, self._widen)
        self._widenings: dict[int, asyncio.Task[None]] = {}
        self._redial_deadlines: dict[int, float] = {}
        self._sides: dict[tuple[int, int], Connection] = {}  # By member and ticket, until the last one comes.
        self._changed = asyncio.Event()
        self._tasks = Tasks()
        self._closed = False
        self.run = 0
        """The id of the run. Members of another are refused, so set it before `start`."""

        machine = this_machine()
        with contextlib.ExitStack() as undo:
            sockets, addresses = bind.listen()
            for sock in sockets:
                undo.enter_context(sock)
            self.card = Card(
                handshake.random_id(),
                host or machine,
                machine,
                this_process(),
                addresses,
                transport,
                these_processors(),
                reason=bind.reason,
                rdma=bool(self._fabric.ports),
            )
            if transport != "tcp":
                try:
                    sockets.append(listen_on(self.card.unix.info))
                except OSError:
                    if transport == "shm":  # Under `auto`, peers that are refused here try TCP.
                        raise
            undo.pop_all()
        self._sharing = Sharing(self.card.id, single_copy)
        self._listener = Listener(sockets, self.card.id, credentials, liveness_timeout, self._answer)

    def introduce(self, cards: Iterable[Card]) -> None:
        """Learn of members. One that dials before it has been introduced is kept waiting."""
        self._cards.update((card.id, card) for card in cards)
        self._fabric.take_place(self.card, self._cards.values())
        self._notify()

    def card_of(self, member: int) -> Card:
        return self._cards[member]

    def start(self, owner: LinkOwner) -> None:
        self._owner = owner
        self._notify()

    def dial(self, member: int) -> None:
        if member not in self._dials and not self._closed:
            self._dials[member] = self._tasks.spawn(self._dial(self._cards[member]))

    def can_redial(self, member: int) -> bool:
        return self._routes[member] == "tcp"

    def redial(self, member: int) -> None:
        patience = self._liveness_timeout - self._flows.pop(member).abort()
        self._redial_deadlines[member] = asyncio.get_running_loop().time() + patience
        self.forget(member)
        self.dial(member)

    def forget(self, member: int) -> None:
        for tasks in self._dials, self._widenings:
            if task := tasks.pop(member, None):
                task.cancel()
        self._flows.pop(member, None)
        self._notify()

    def knows(self, member: int) -> bool:
        return member in self._cards

    def route(self, member: int) -> str:
        if made := self._routes.get(member):
            return made
        peer = self._cards[member]
        if self._needs_rdma(peer) or meet_over_rdma([self.card, peer]):
            return "rdma"
        near = self.card.shares_host(peer) and "tcp" not in (self.card.transport, peer.transport)
        return "shm" if near or self._needs_shm(peer) else "tcp"

    async def has_exited(self, member: int) -> bool:
        try:
            async with deadline(min(PROBE_TIMEOUT, self._liveness_timeout)):
                address = self.card.paths_to(self._cards[member])[0].target
                await handshake.probe(address, member, self._credentials, self._liveness_timeout)
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    async def can_reach(self, member: int) -> bool:
        try:
            await self._touch(self._cards[member], REACH_TIMEOUT)
        except (OSError, ShortageError) as error:
            return isinstance(error, ConnectionError | ShortageError)  # a dial will tell
        return True

    def close(self) -> None:
        self._closed = True
        self._listener.close()
        self._tasks.cancel()
        self._dials.clear()
        self._supervisor.close()
        self._sharing.close()

    async def wait_closed(self) -> None:
        await self._listener.wait_closed()
        await self._tasks.wait()

    def _needs_shm(self, peer: Card) -> bool:
        return "shm" in (self.card.transport, peer.transport)

    def _needs_rdma(self, peer: Card) -> bool:
        return "rdma" in (self.card.transport, peer.transport)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _attach(self, member: int, route: str, link: "Link") -> None:
        assert self._owner is not None
        if route == "tcp" and self.route(member) == "tcp" and not self.card.shares_host(self._cards[member]):
            self._fabric.note_fallback(self._fabric.problem or "a peer cannot use it, and logs why")
        self._routes[member] = route
        if (dial := self._dials.pop(member, None)) and dial is not asyncio.current_task():
            dial.cancel()
        self._notify()
        self._owner.attach(member, link)

    def _attach_tcp(self, peer: Card, flows: Flows) -> None:
        self._flows[peer.id] = flows
        self._redial_deadlines.pop(peer.id, None)
        self._attach(peer.id, "tcp", flows.link)
        if not flows.link.closed:
            self._supervisor.watch(peer.id, flows, peer.machine != self.card.machine)

    def _on_measured(self, member: int, nbytes: float, is_in_use: bool) -> None:
        assert self._owner is not None
        self._owner.on_measured(member, nbytes, is_in_use)

    # The dialler's side.

    async def _dial(self, peer: Card) -> None:
        assert self._owner is not None
        try:
            route = self.route(peer.id)
            link = (
                None
                if route == "tcp"
                else await {"shm": self._dial_shm, "rdma": self._dial_rdma}[route](peer)
            )
            made = link or await self._dial_tcp(peer)
        except Exception as error:
            del self._dials[peer.id]
            self._notify()
            if isinstance(error, MemoryError):
                error = ShortageError("this process is out of memory")
            if not isinstance(error, OSError | TransportError):  # A bug must not leave calls waiting either.
                self._owner.dial_failed(peer.id, TransportError(f"dialling failed here with {error!r}"))
                raise
            self._owner.dial_failed(peer.id, error)
        else:
            if isinstance(made, Flows):
                self._attach_tcp(peer, made)
            else:
                self._attach(peer.id, route, made)

    async def _dial_shm(self, peer: Card) -> "Link | None":
        """None if TCP should be tried instead."""
        with contextlib.ExitStack() as undo:
            try:
                connection = await self._open(peer, Purpose.SHM, 0, undo)
                make_shm_link = await self._sharing.dial(connection, peer.id, undo)
                await self._hear_verdict(connection)
            except OSError as error:
                if not self._needs_shm(peer):
                    return None
                if isinstance(error, ConnectionError):
                    raise _refused(peer.unix, error) from None
                problem = f"{peer.unix}: {reason_of(error)}; use transport='auto' or 'tcp'"
                if error.errno in EXHAUSTED:
                    raise self._shortage(peer, problem) from None
                raise TransportError(f"cannot share memory with the member at {problem}") from error
            link = make_shm_link()
            undo.pop_all()
            return link

    async def _dial_rdma(self, peer: Card) -> "Link | None":
        """None if TCP should be tried instead. A first verdict spares a losing dial its locked memory."""
        path = self.card.paths_to(peer)[0]
        with contextlib.ExitStack() as undo:
            try:
                connection = await self._open(peer, Purpose.RDMA, 0, undo, path)
                await self._hear_verdict(connection)
                rails = await self._fabric.dial(connection, undo)
                await self._hear_verdict(connection)
            except NoRdmaError as error:
                if self._needs_rdma(peer):
                    raise TransportError(f"RDMA to {path.target} cannot be set up: {error}") from None
                self._fabric.note_fallback(str(error))
                return None
            except OSError as error:
                if isinstance(error, ConnectionError):
                    error = ConnectionRefusedError(errno.ECONNREFUSED, reason_of(error))
                raise self._explain(error, peer, path) from None
            link = make_link(connection, rails)
            undo.pop_all()
            return link

    async def _dial_tcp(self, peer: Card) -> Flows:
        """A dial that is reset is repeated. So is any dial for a broken link, unless it is refused."""
        loop, backoff = asyncio.get_running_loop(), Backoff()
        is_redial = peer.id in self._redial_deadlines
        last_try = self._redial_deadlines.get(peer.id, loop.time() + self._liveness_timeout)
        was_touched = False
        while True:
            try:
                if is_redial:  # it may be too late to wait out a whole timeout
                    await self._touch(peer, PROBE_TIMEOUT)
                    if not was_touched:  # only once, for a port forwarder answers for a dead peer too
                        was_touched, last_try = True, max(last_try, loop.time() + PROBE_TIMEOUT)
                return await self._dial_tcp_once(peer)
            except OSError as error:
                is_hopeful = is_redial or isinstance(error, _NoVerdictError)
                if isinstance(error, ConnectionRefusedError) or not is_hopeful or loop.time() >= last_try:
                    raise
            await backoff.pause()

    async def _touch(self, peer: Card, patience: float) -> None:
        """Connect on every path, which needs only the peer's kernel."""
        for path in self.card.paths_to(peer):
            try:
                (await Connection.connect(path.target, patience, path.source)).close()
            except OSError as error:
                raise self._explain(error, peer, path) from None

    async def _dial_tcp_once(self, peer: Card) -> Flows:
        """Each path gets a side and a data connection. The acceptor keeps them all until the last comes."""
        ticket, paths = handshake.random_id(), self.card.paths_to(peer)
        *first, last = [path for path in paths for _ in ("side", "data")]
        with contextlib.ExitStack() as undo:
            try:
                connections = []
                for number, path in enumerate(first):
                    connections.append(await self._open(peer, Purpose.TCP_SIDE, ticket + number, undo, path))
                connections.append(await self._open(peer, Purpose.TCP_DATA, ticket, undo, path := last))
                await self._hear_verdict(connections[-1])
                return Flows(connections, paths, ticket)
            except _NoVerdictError:
                raise
            except OSError as error:
                raise self._explain(error, peer, path) from None

    def _widen(self, member: int, flows: Flows, streams: int) -> None:
        async def widen() -> None:
            try:
                await widening.dial(flows, streams, partial(self._open, self._cards[member]))
            except OSError as error:
                log.debug("the link to member %x keeps its %d streams: %s", member, flows.streams, error)
            if self._widenings.get(member) is asyncio.current_task():  # a failure can overtake `forget`
                del self._widenings[member]

        if member not in self._widenings:
            self._widenings[member] = self._tasks.spawn(widen())

    def _explain(self, error: OSError, peer: Card, path: Path) -> Exception:
        problem = f"{path.target}: {reason_of(error)}"
        if isinstance(error, handshake.CredentialsError):
            return TransportError(f"cannot link to {problem}")
        if error.errno in EXHAUSTED:
            return self._shortage(peer, problem)
        if peer.machine != self.card.machine:
            problem += f"; {advice(peer.reason)}"
        if isinstance(error, ConnectionRefusedError):
            return ConnectionRefusedError(errno.ECONNREFUSED, f"cannot link to {problem}")
        return OSError(error.errno, f"cannot reach {problem}")

    def _shortage(self, peer: Card, problem: str) -> ShortageError:
        unlinked = len(self._cards.keys() - self._routes.keys() - {self.card.id})
        shortage = descriptors.shortage(2 * len(self.card.paths_to(peer)) * unlinked)
        fix = f"; to link this process to every other, {shortage}" if shortage else ""
        return ShortageError(f"cannot link to {problem}{fix}")

    async def _open(
        self, peer: Card, purpose: Purpose, ticket: int, undo: contextlib.ExitStack, path: Path | None = None
    ) -> Connection:
        address, source = (path.target, path.source) if path else (peer.unix, None)
        hello = DiallerHello(purpose, self.card.id, self.run, ticket)
        connection = await handshake.dial(
            address, peer.id, hello, self._credentials, self._liveness_timeout, source
        )
        undo.callback(connection.close)
        return connection

    async def _hear_verdict(self, connection: Connection) -> None:
        try:
            verdict = await connection.read_raw(1)
        except ConnectionError:
            raise _NoVerdictError(errno.ECONNRESET, "it has gone") from None
        if verdict != _ACCEPTED:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "it does not admit this process")

    # The acceptor's side.

    async def _answer(self, connection: Connection, hello: DiallerHello) -> None:
        if hello.purpose == Purpose.TCP_SIDE:
            key = hello.member, hello.ticket
            self._sides[key] = connection
            try:
                await connection.wait_for_news()  # Until the dialler hangs up, or a link takes the socket.
            finally:
                self._sides.pop(key, None)
        elif hello.purpose == Purpose.TCP_DATA:
            await self._answer_tcp(connection, hello)
        elif hello.purpose == Purpose.TCP_STREAMS:
            await self._answer_streams(connection, hello)
        elif hello.purpose == Purpose.SHM and connection.sock.family == socket.AF_UNIX:
            await self._answer_shm(connection, hello)
        elif hello.purpose == Purpose.RDMA and await self._admit(connection, hello):
            await self._answer_rdma(connection, hello)

    async def _answer_tcp(self, data: Connection, hello: DiallerHello) -> None:
        if not await self._admit(data, hello):
            return
        paths = self.card.paths_back_to(self._cards[hello.member])
        keys = [(hello.member, hello.ticket + number) for number in range(2 * len(paths) - 1)]
        if all(key in self._sides for key in keys):
            data.write_now(_ACCEPTED)
            connections = [*(self._sides[key] for key in keys), data]
            self._attach_tcp(self._cards[hello.member], Flows(connections, paths, hello.ticket))

    async def _answer_streams(self, last: Connection, hello: DiallerHello) -> None:
        request, member = await widening.hear(last), hello.member
        flows, ours_wins = self._flows.get(member), member in self._widenings and self.card.id < member
        if flows is None or hello.run != self.run or ours_wins or not request.fits(flows):
            return
        others = (request.wanted - request.streams) * len(flows.paths) - 1
        keys = [(member, ticket) for ticket in range(hello.ticket - others, hello.ticket)]
        if all(key in self._sides for key in keys):
            streams = self._supervisor.allowed_streams(flows, request.wanted)
            widening.grant(flows, streams, [*(self._sides[key] for key in keys), last])

    async def _answer_shm(self, connection: Connection, hello: DiallerHello) -> None:
        with contextlib.ExitStack() as undo:
            make_shm_link = await self._sharing.answer(connection, hello.member, undo)
            if not await self._admit(connection, hello):
                return
            connection.write_now(_ACCEPTED)
            link = make_shm_link()
            undo.pop_all()
        connection.detach()
        self._attach(hello.member, "shm", link)

    async def _answer_rdma(self, connection: Connection, hello: DiallerHello) -> None:
        connection.write_now(_ACCEPTED)
        with contextlib.ExitStack() as undo:
            rails = await self._fabric.answer(connection, undo)
            if not await self._admit(connection, hello):
                return
            connection.write_now(_ACCEPTED)
            link = make_link(connection, rails)
            undo.pop_all()
        self._attach(hello.member, "rdma", link)

    async def _admit(self, connection: Connection, hello: DiallerHello) -> bool:
        """Wait until a verdict can be given. Returns it if it is no; a yes holds until the caller yields."""
        member = hello.member

        def can_decide() -> bool:
            ours_wins = member in self._dials and self.card.id < member
            is_known = self._owner is not None and member in self._cards
            return is_known and not ours_wins and not (self._owner and self._owner.may_admit_later(member))

        while not connection.has_news():
            if can_decide():
                if self._owner is not None and hello.run == self.run and self._owner.admits(member):
                    return True
                connection.write_now(_REFUSED)
                break
            await race(self._wait_until(can_decide), connection.wait_for_news())
        return False

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()


def _refused(address: object, error: OSError) -> ConnectionRefusedError:
    return ConnectionRefusedError(errno.ECONNREFUSED, f"cannot link to {address}: {reason_of(error)}")
