"""One member of a job: its channels to the others, shared by all its contexts, and who has gone."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from aiocoll_transports.engine.reactor import reactor_for
from aiocoll_transports.errors import TransportError
from aiocoll_transports.protocol.communicator import Communicator
from aiocoll_transports.protocol.connector import Connector, ShortageError
from aiocoll_transports.protocol.faults.departures import Departure
from aiocoll_transports.protocol.faults.hearsay import Hearsay
from aiocoll_transports.protocol.long_links import LongLinks
from aiocoll_transports.protocol.matching.router import Router
from aiocoll_transports.protocol.observe.wording import name_error, printable
from aiocoll_transports.protocol.pulls import Pulls
from aiocoll_transports.protocol.wire import notes
from aiocoll_transports.protocol.wire.channel import Channel
from aiocoll_transports.protocol.wire.link import Link
from aiocoll_transports.protocol.wire.notes import (
    Bye,
    CallNote,
    Death,
    Expulsion,
    Failure,
    Hello,
    InFlight,
    Leave,
    Ping,
    Pong,
    Pull,
    Pulled,
    Refusal,
    Reply,
)
from aiocoll_transports.protocol.wire.questions import QUESTIONS, Questions
from aiocoll_transports.protocol.wire.resumable import ResumableLink

log = logging.getLogger("aiocoll")

# A member that refuses a dial may have left because another died. That news gets this long to come.
BLAME_DELAY = 0.1
# A dial that fails for want of descriptors or memory is repeated. Calls wait this long for it.
SHORTAGE_PATIENCE = 5.0
REDIAL_DELAY = 0.1
FAREWELLS_KEPT = 1024


class Endpoint(Router):
    comms: dict[int, Communicator]

    def __init__(
        self,
        member: int,
        connector: Connector,
        *,
        loopback: Callable[[], Link],
        max_unmatched: int,
        liveness_timeout: float,
        after_close: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        super().__init__(reactor_for(asyncio.get_running_loop()), member, max_unmatched)
        self.pulls = Pulls(self)
        self.connector = connector
        self.closing = False
        self.forked = False
        self.departures: dict[int, Departure] = {}
        self.hearsay = Hearsay(self, liveness_timeout)
        self._long_links = LongLinks(self)
        self.wanted_channels: dict[Channel, None] = {}
        """The channels to others that have a link, or are getting one."""
        self._channels: dict[int, Channel] = {}
        self._required: set[Channel] = set()
        self._short_since: dict[Channel, float] = {}
        self._broken: dict[Channel, str] = {}
        """The links that are being dialled again, and what broke them."""
        self._greeted: set[Channel] = set()
        self._pings: dict[Channel, deque[asyncio.Future[Exception | None]]] = {}
        self._questions: dict[Channel, Questions] = {}
        self._farewells: dict[int, tuple[Leave, list[Channel]]] = {}
        self._early_leaves: dict[tuple[int, Channel], Departure] = {}
        self._loopback = loopback
        self._after_close = after_close
        self._cleanup: asyncio.Task[None] | None = None

    def channel(self, member: int) -> Channel:
        channel = self._channels.get(member)
        if channel is None:
            channel = self._channels[member] = Channel(self, member)
        return channel

    def transport_to(self, member: int) -> str:
        link = self.channel(member).link
        return link.transport if link else "inproc" if member == self.member else self.connector.route(member)

    def flush(self) -> None:
        for channel in list(self.wanted_channels):
            channel.flush()

    async def ping(self, channels: Sequence[Channel]) -> None:
        """Wait until each of these peers has read all that was sent to it so far, or is gone."""
        pongs = []
        for channel in channels:
            if not channel.closed:
                pongs.append(self.reactor.loop.create_future())
                self._pings.setdefault(channel, deque()).append(pongs[-1])
                channel.send_note(notes.encode(Ping()))
        for pong in pongs:
            if error := await pong:
                raise error
        self.flush()  # our own answers, in case the caller blocks the loop next

    async def ping_until_answered(self, channel: Channel) -> None:
        """As `ping`, however long this process is short of descriptors."""
        while True:
            with contextlib.suppress(TransportError):
                return await self.ping([channel])

    # Contexts

    def open_comm(self, context: int, members: Sequence[int], timeout: float) -> Communicator:
        if context not in self.comms:
            self.add_comm(Communicator(self, context))
        comm = self.comms[context]
        comm.bind(members, timeout)
        for key in [key for key in self._early_leaves if key[0] == context]:
            comm.depart(key[1], self._early_leaves.pop(key))
        for member, departure in self.departures.items():
            comm.depart(self.channel(member), departure)
        if comm.agreements.expelled:
            comm.agreements.on_expulsion()
        self.hearsay.apply_to(comm)
        return comm

    def comm_for(self, context: int) -> Communicator | None:
        """Where frames for `context` go; None if it has been closed."""
        if context not in self.comms and context not in self._farewells and not self.closing:
            for idle in [comm for comm in self.comms.values() if comm.holds_nothing()]:
                self.remove_comm(idle)
            self.add_comm(Communicator(self, context))
        return self.comms.get(context)

    def open_comms(self) -> list[Communicator]:
        hidden = self.pulls.comms.values()
        return [comm for comm in self.comms.values() if comm.size and comm not in hidden]

    def close_comm(self, comm: Communicator, reason: str) -> None:
        """Fail what is left of a context and tell its members. After the last, say goodbye."""
        if self.comms.get(comm.context) is not comm:
            return
        comm.stop_receiving()
        leave = Leave(comm.context, reason, comm.broken)
        for channel in comm.linked_channels():
            channel.send_note(notes.encode(leave))
        for call in comm.live_calls():
            comm.fail_closed(call)
        self.remove_comm(comm)
        self._farewells[comm.context] = leave, comm.channels
        if len(self._farewells) > FAREWELLS_KEPT:
            del self._farewells[next(iter(self._farewells))]
        if not self.open_comms():
            self.closing = True
            for channel in self.wanted_channels:
                channel.send_note(notes.encode(Bye()))
        self.flush()

    async def wind_down(self, patience: float) -> None:
        """After the last context: give the links up to `patience` seconds to deliver, then cut them."""
        try:
            if not await self.wait_until(self._flushed, patience):
                log.warning("closing before a peer has taken all that was sent to it")
        finally:
            cleanup = self.cut()
        await asyncio.shield(cleanup)

    async def wait_until(self, condition: Callable[[], bool], patience: float) -> bool:
        """By polling: the kernel does not signal that a peer has acknowledged all our bytes."""
        deadline, pause = self.reactor.loop.time() + patience, 0.001
        while not condition():
            if self.reactor.loop.time() >= deadline:
                return False
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.02)
        return True

    def _flushed(self) -> bool:
        return all(channel.flushed() for channel in self.wanted_channels if channel.link)

    def cut(self) -> asyncio.Task[None]:
        """Close every link now, with no farewell. The task ends when nothing is left."""
        if self._cleanup is None or self._cleanup.cancelled():
            self.closing = True
            self.connector.close()
            self.hearsay.tasks.cancel()
            for channel in [*self.wanted_channels, self.channel(self.member)]:
                self._close_channel(channel)
            self.leave_engine()
            self.reactor.wish_for_thread(self, False)
            self._cleanup = self.reactor.loop.create_task(self._clean_up(), name="aiocoll close")
        return self._cleanup

    async def _clean_up(self) -> None:
        await self.connector.wait_closed()
        await self.hearsay.tasks.wait()
        if self._after_close is not None:
            await self._after_close()

    def disown(self) -> None:
        """In a forked child: make the contexts unusable, and leave the parent's links alone."""
        self.forked = True
        for comm in self.comms.values():
            comm.disown()
            comm.why_closed = "the context belongs to the process that this one was forked from; connect anew"
        for channel in self.wanted_channels:
            if channel.link is not None:
                channel.link.disown()
        self.wanted_channels.clear()

    # Links

    def dial(self, channel: Channel) -> None:
        if channel.member == self.member:
            channel.attach(self._loopback())
        else:
            self.wanted_channels[channel] = None
            self.connector.dial(channel.member)

    def require(self, channel: Channel) -> None:
        """Have a link made for notes that must arrive. Other notes are dropped if their dial fails."""
        if channel.link is None and not channel.closed:
            self._required.add(channel)
            channel.want()

    def admits(self, member: int) -> bool:
        channel = self.channel(member)
        return channel in self._broken or not (self.closing or channel.link or channel.closed)

    def may_admit_later(self, member: int) -> bool:
        channel = self.channel(member)
        return isinstance(channel.link, ResumableLink) and not (channel.closed or channel in self._broken)

    def attach(self, member: int, link: Link) -> None:
        channel = self.channel(member)
        if not self.admits(member):
            link.close()
        elif isinstance(channel.link, ResumableLink):
            self._forget_dial(channel)
            log.info("member %x is linked to member %x again", self.member, member)
            channel.link.resume(link)
        else:
            self.wanted_channels[channel] = None
            self._forget_dial(channel)
            channel.attach(ResumableLink(link) if self.connector.can_redial(member) else link)
            log.debug("member %x is linked to member %x by %s", self.member, member, link.transport)
            self._greet(channel)
        channel.flush()

    def _greet(self, channel: Channel) -> None:
        died = {member: gone for member, gone in self.departures.items() if gone.kind == "died"}
        news: list[notes.Note] = [Hello(), *self.hearsay.news(), *self._long_links.news()]
        news += [Death(member, departure.story, self.member) for member, departure in died.items()]
        news += [leave for leave, members in self._farewells.values() if channel in members]
        for note in news:
            channel.send_note(notes.encode(note))

    def on_measured(self, member: int, nbytes: float, is_in_use: bool) -> None:
        self._long_links.on_measured(self.channel(member), nbytes, is_in_use)

    def on_link_broken(self, channel: Channel) -> None:
        assert isinstance(channel.link, ResumableLink)
        if (reason := channel.link.explain_break()) is not None:
            log.info("member %x dials member %x again: %s", self.member, channel.member, reason)
            self._broken[channel] = reason
            self.connector.redial(channel.member)

    def _redial_failed(self, channel: Channel, error: Exception) -> None:
        if isinstance(error, ShortageError):
            self._bear_shortage(channel, error)
        elif isinstance(error, ConnectionRefusedError):
            self.on_link_ended(channel, self._broken[channel])
        else:
            self.lose(
                channel.member, Departure("died", f"is lost: {self._broken[channel]}, and then {error}")
            )

    def dial_failed(self, member: int, error: Exception) -> None:
        channel = self.channel(member)
        if channel in self._broken:
            self._redial_failed(channel, error)
            return
        if channel.link is not None or channel.closed:
            return
        if isinstance(error, OSError) and (story := self.hearsay.story_of(member)):
            self.lose(member, Departure("died", story))
            return
        is_needed = channel.expected > 0 or channel in self._required
        if isinstance(error, ConnectionRefusedError):
            departure = Departure("gone", f"is no longer there: {error}")
            self.reactor.loop.call_later(BLAME_DELAY, self._lose_if_unlinked, member, departure)
        elif is_needed and isinstance(error, ShortageError):
            self._bear_shortage(channel, error)
        elif is_needed and isinstance(error, TransportError):
            self.lose(member, Departure("unusable", f"cannot be linked to: {error}"))
        elif is_needed or (isinstance(error, OSError) and self._awaits_anyone(channel)):
            self.lose(member, Departure("died", f"cannot be reached: {error}"))
        else:  # it was dialled only for news or a diagnosis
            log.debug("member %x does without a link to member %x: %s", self.member, member, error)
            self._forget_dial(channel)
            self.wanted_channels.pop(channel, None)
            channel.unwant()
            self._end_pings(channel)

    def _awaits_anyone(self, channel: Channel) -> bool:
        """Whether a `recv` from anyone needs to know if this member is still there."""
        comms = (comm for comm in self.open_comms() if channel in comm.ranks)
        return any(None in call.awaited() for comm in comms for call in comm.live_calls())

    def _bear_shortage(self, channel: Channel, error: ShortageError) -> None:
        loop = self.reactor.loop
        if loop.time() - self._short_since.setdefault(channel, loop.time()) >= SHORTAGE_PATIENCE:
            del self._short_since[channel]
            self._end_pings(channel, TransportError(str(error)))
            for comm in self.open_comms():
                if channel in comm.ranks:
                    comm.fail_unlinked(channel, f"has no link to rank {comm.ranks[channel]}: {error}")
        loop.call_later(REDIAL_DELAY, self._dial_again, channel)

    def _dial_again(self, channel: Channel) -> None:
        if channel in self.wanted_channels and (channel.link is None or channel in self._broken):
            self.connector.dial(channel.member)

    def _forget_dial(self, channel: Channel) -> None:
        self._required.discard(channel)
        self._broken.pop(channel, None)
        self._short_since.pop(channel, None)

    def _lose_if_unlinked(self, member: int, departure: Departure) -> None:
        # Its own dial may have got through since, with its last messages behind it.
        if self.channel(member).link is None:
            self.lose(member, departure)

    def on_link_ended(self, channel: Channel, reason: str) -> None:
        if channel in self._greeted:
            self.lose(channel.member, Departure("died", f"is lost: {reason}"))
        else:
            self.lose(channel.member, Departure("gone", f"is no longer there: {reason}"))

    def on_link_failed(self, channel: Channel, error: BaseException) -> None:
        """This process broke the link. Were the peer blamed, each would have the other expelled."""
        self.lose(channel.member, Departure("unusable", f"is cut off by this rank's own {name_error(error)}"))
        self.reactor.loop.call_soon(self.withdraw, error)

    def withdraw(self, error: BaseException) -> None:
        """Leave the job, having lost data that peers count as delivered."""
        story = f"could not keep its links in order after {name_error(error)}"
        for comm in self.open_comms():
            comm.why_closed = f"this rank has left the job, since it {story}"
            self.close_comm(comm, f"has left, since it {story}")
        self.cut()

    def lose(self, member: int, departure: Departure) -> None:
        """Give up a member for good, and fail what needs it."""
        if self._cleanup or self.forked or not departure.supersedes(self.departures.get(member)):
            return
        if departure.kind == "gone" and (story := self.hearsay.story_of(member)):
            departure = Departure("died", story)
        self.departures[member] = departure
        level = logging.DEBUG if departure.kind == "left" else logging.INFO
        log.log(level, "member %x %s", member, departure.story)
        channel, comms = self.channel(member), [*self.open_comms(), *self.pulls.comms.values()]
        for comm in comms:
            comm.depart(channel, departure)
        self.wanted_channels.pop(channel, None)
        if departure.kind == "died":
            for other in self.wanted_channels:
                other.send_note(notes.encode(Death(member, departure.story, self.member)))
        self._close_channel(channel)
        self.connector.forget(member)
        self.hearsay.tidy()
        for comm in comms:
            comm.fail_stranded(channel)

    def _close_channel(self, channel: Channel) -> None:
        self.wanted_channels.pop(channel, None)
        self._greeted.discard(channel)
        self._questions.pop(channel, None)
        self._forget_dial(channel)
        channel.close()
        self._end_pings(channel)

    def _end_pings(self, channel: Channel, error: Exception | None = None) -> None:
        for pong in self._pings.pop(channel, ()):
            if not pong.done():
                pong.set_result(error)

    # Notes

    def count_question(self, channel: Channel) -> None:
        if channel not in self._questions:
            self._questions[channel] = Questions(channel, self.max_unmatched)
        self._questions[channel].count()

    def on_note(self, channel: Channel, data: bytes) -> None:
        note = notes.decode(data)
        if isinstance(note, QUESTIONS):
            self.count_question(channel)
        match note:
            case CallNote() | Expulsion() | Reply() | notes.Abandon():
                comm = self.comm_for(note.context)
                if comm is not None and not comm.closed:
                    comm.on_note(channel, note)
            case Refusal():
                self._on_refusal(channel, note)
            case Pull():
                self.pulls.on_pull(channel, note.number)
            case Pulled():
                self.settle_offer(channel, note.number)
            case Hello():
                self._greeted.add(channel)
            case Bye():
                self.lose(channel.member, Departure("left", "has closed its context"))
            case Death():
                self.hearsay.on_death(note, channel)
            case InFlight():
                self._long_links.on_note(channel, note)
            case Leave():
                self._on_leave(channel, note)
            case Ping():
                channel.send_note(notes.encode(Pong(note.nonce)))
            case Pong() if note.nonce:
                if questions := self._questions.get(channel):
                    questions.on_proof(note.nonce)
            case Pong() if self._pings.get(channel):
                pong = self._pings[channel].popleft()
                if not pong.done():
                    pong.set_result(None)

    def _on_leave(self, channel: Channel, note: Leave) -> None:
        departure = Departure("left", printable(note.reason), note.cause)
        comm = self.comms.get(note.context)
        if comm is not None and comm.size:
            comm.depart(channel, departure)
            comm.agreements.on_leave(channel, note)
            comm.fail_stranded(channel)
        elif note.context not in self._farewells:
            self._early_leaves[note.context, channel] = departure
            if len(self._early_leaves) > self.max_unmatched:
                del self._early_leaves[next(iter(self._early_leaves))]

    def _on_refusal(self, channel: Channel, note: Refusal) -> None:
        call = self.sender_of(channel, note.number)
        if call is None or (comm := self.comms.get(call.context)) is None:
            return
        failure = note.failure
        if failure.origin < 0:
            rank = comm.ranks[channel]
            failure = Failure(failure.kind, f"rank {rank} {failure.text}", rank, (rank,))
        comm.fail(call, failure, told_by=channel)

    def refuse_offer(self, channel: Channel, number: int, is_excess: bool) -> None:
        """We may not know our own rank in the offer's context. The sender does, and puts it in."""
        text = (
            f"already holds {self.max_unmatched} messages of ours that it has not received; "
            "await some sends before starting more, or raise max_unmatched"
        )
        failure = (
            Failure("transport", text, -1) if is_excess else Failure("lost", "has closed its context", -1)
        )
        channel.send_note(notes.encode(Refusal(number, failure)))
