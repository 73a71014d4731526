"""One context's calls among its members, and what becomes of them when something goes wrong.

A call that fails here is announced on every open link, and each rank that it fails in turn passes
that on. A rank with no link to any of them finds out by `probes`.
"""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from aiocoll_transports.errors import AiocollError, ClosedError, TransportError
from aiocoll_transports.protocol.faults import probes, rollcall
from aiocoll_transports.protocol.faults.agreement import Agreements
from aiocoll_transports.protocol.faults.departures import Departure
from aiocoll_transports.protocol.faults.watch import Watch
from aiocoll_transports.protocol.matching.abandoned import AbandonedTags
from aiocoll_transports.protocol.matching.call import Call, Claim
from aiocoll_transports.protocol.matching.ledger import (
    AGREEMENT,
    COLLECTIVE,
    DEFAULT_TAG,
    MESSAGE,
    UPKEEP,
    Ledger,
)
from aiocoll_transports.protocol.matching.unplaced import Unplaced
from aiocoll_transports.protocol.numbering import Numbering
from aiocoll_transports.protocol.observe import recorder
from aiocoll_transports.protocol.observe.wording import name_call, name_error, name_ranks, show
from aiocoll_transports.protocol.wire import notes
from aiocoll_transports.protocol.wire.channel import Channel
from aiocoll_transports.protocol.wire.notes import (
    Abandon,
    Abort,
    Ballot,
    CallNote,
    Expulsion,
    Failure,
    Question,
    Refusal,
    Reply,
)

if TYPE_CHECKING:
    from aiocoll_transports.protocol.endpoint import Endpoint


class Fetcher(Protocol):
    """Moves the bytes that lie on a GPU, or are wanted there."""

    def fetch(self, claim: Claim) -> None:
        """Fill a receive in host memory whose message only says where its bytes lie."""

    def serve(self, principal: Call, side: Call, channel: Channel, address: int, nbytes: int) -> None:
        """Send the bytes of an offer in a side call: see `pulls`."""


class Communicator(Ledger):
    """Until `bind`, a communicator only holds what peers have sent to a context that is not yet made here."""

    def __init__(self, endpoint: "Endpoint", context: int) -> None:
        super().__init__(endpoint, context)
        self.endpoint = endpoint
        self.agreements = Agreements(self)
        self.numbering = Numbering(self, self.agreements)
        self.abandoned_tags = AbandonedTags(self)
        self.rank = self.size = 0
        self.timeout = math.inf
        self.why_closed = "the context is closed"
        self.on_sweep_due: Callable[[], None] = lambda: None
        self.on_sweep_awaited: Callable[[], None] = lambda: None
        self.devices: Fetcher | None = None
        self.departed: dict[Channel, Departure] = {}
        self.roll_calls: dict[int, rollcall.RollCall] = {}
        self.waiting_for_program: set[Call] = set()
        """The calls that this rank's own code holds up, which a roll call reports as "behind"."""
        self._unreported_deaths: dict[Channel, None] = {}

    def bind(self, members: Sequence[int], timeout: float) -> None:
        self.channels = [self.endpoint.channel(member) for member in members]
        self.rank, self.size = members.index(self.endpoint.member), len(members)
        self.timeout = timeout

    def live_calls(self) -> Iterator[Call]:
        """The calls made here that are not over. Failing one on the way is safe."""
        return (call for call in self.open_calls() if not call.over)

    def unretired_calls(self) -> list[Call]:
        """The user's calls that have not ended. Safe from another thread."""
        return [call for call in self.open_calls() if not call.tag.startswith(UPKEEP)]

    def begin(self, tag: bytes, signature: bytes) -> Call:
        """Open a call that has no `Operation`. It may have failed already."""
        call, is_disputed = self.open(tag, signature)
        if is_disputed:
            self.greet(call)
        return call

    def linked_channels(self) -> list[Channel]:
        """The channels to other members whose link is open, or on its way."""
        return [
            channel
            for channel in self.endpoint.wanted_channels
            if channel in self.ranks and channel not in self.departed
        ]

    def link_to_neighbours(self) -> None:
        """Link to the ranks a power of two away, so that news finds a way round ranks that are busy."""
        for rank in rollcall.neighbours(self.rank, self.size):
            self.channels[rank].want()

    def link_to_all(self) -> None:
        for channel in self.channels:
            channel.want()

    def timeout_of(self, call: Call) -> float:
        if call.timeout is not None:
            return call.timeout
        return math.inf if call.tag.startswith((MESSAGE, UPKEEP)) else self.timeout

    name_of = staticmethod(name_call)

    # Failing

    def fail(
        self,
        call: Call,
        failure: Failure,
        error: BaseException | None = None,
        *,
        told_by: Channel | None = None,
        announce: bool = True,
    ) -> None:
        if call.over:
            return
        if call.tag.startswith(AGREEMENT):  # only the waiting ends: the vote stands, so peers are not told
            call.abandon(error or failure.error(name_call(call)))
            return
        error = error or failure.error(name_call(call))
        if isinstance(error, AiocollError) and not hasattr(error, "__notes__"):
            error.add_note(recorder.excerpt(self, call))
        call.failure = failure
        if call.tag.startswith(COLLECTIVE) and not call.sequence and call.tag != DEFAULT_TAG:
            self.numbering.first_call_failed(call.tag)
        if failure.kind == "lost" and not call.tag.startswith(UPKEEP):
            self._unreported_deaths = {
                channel: None
                for channel in self._unreported_deaths
                if self.ranks[channel] not in failure.ranks
            }
            if call.tag.startswith(COLLECTIVE) and self.broken is None:
                self.broken = failure
        if announce and not call.tag.startswith(MESSAGE):
            abort = notes.encode(Abort(*probes.address(self, call), failure))
            for channel in self.linked_channels():
                if channel is not told_by and self.ranks[channel] != failure.origin:
                    channel.send_note(abort)
        call.abandon(error)

    def failed_here(self, call: Call, error: BaseException) -> None:
        """The call was cancelled, or its own code raised."""
        self.fail(call, self._own_failure(error), error)

    def _own_failure(self, error: BaseException) -> Failure:
        cancelled = isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
        what = "cancelled it" if cancelled else f"failed in it with {name_error(error)}"
        return Failure("aborted", f"rank {self.rank} {what}", self.rank)

    def refuse(self, tag: bytes, name: str, error: BaseException) -> None:
        """Give a call with bad arguments its place in the order, so that peers do not wait for it."""
        self._dismiss(self.open(tag, name.encode())[0], self._own_failure(error), error)
        self.endpoint.flush()

    def refuse_unplaced(self, space: bytes, position: int) -> None:
        """Record a refused call of which it is not known with which of the peers' calls it belongs."""
        self.unplaced = self.unplaced or Unplaced()
        self.unplaced.add(space, position)

    def mark(self, tag: bytes) -> bytes:
        return self.unplaced.mark(tag) if self.unplaced else b""

    def fence(self, tag: bytes) -> None:
        """Fail every call of a tag that is not over, made here or not, and start its next generation."""
        if self.unplaced:
            self.unplaced.realign(tag)
        first, passed = self.start_generation(tag)
        noted = [sequence for its_tag, sequence in self.early_notes if its_tag == tag and sequence < first]
        failure = Failure("aborted", f"rank {self.rank} has gone on to agree", self.rank)
        for call in self.live_calls():
            if call.tag == tag:
                self.fail(call, failure)
        for sequence in sorted({*passed, *noted}):
            self._dismiss(self.skipped(tag, sequence), failure)

    def pass_by(self, tag: bytes) -> None:
        """Count the next call of a tag as made. It has failed on another rank, long ago."""
        call = self.open(tag, b"call")[0]
        self.fail(call, Failure("aborted", "another rank gave it up long ago", self.rank), announce=False)
        self.greet(call)
        self.retire(call)

    def _dismiss(self, call: Call, failure: Failure, error: BaseException | None = None) -> None:
        """End a call that will never run, and answer whoever has asked about it."""
        self.fail(call, failure, error)
        self.greet(call)
        self.retire(call)

    def mismatched(self, call: Call, channel: Channel, theirs: bytes) -> None:
        sides = sorted([(self.rank, call.signature), (self._rank_of(channel), theirs)])
        text = " but ".join(f"rank {rank} called {show(signature)}" for rank, signature in sides)
        self.fail(call, Failure("mismatch", text, self.rank))

    def misfit(
        self, call: Call, channel: Channel, number: int, ours: bytes | int, theirs: bytes | int
    ) -> None:
        """A message is not of the type and shape, or else the size, of the buffer that it met."""
        expected, sent = (
            show(side) if isinstance(side, bytes) else f"{side} bytes" for side in (ours, theirs)
        )
        text = f"rank {self._rank_of(channel)} sent {sent} but rank {self.rank} expected {expected}"
        failure = Failure("mismatch", text, self.rank)
        self.fail(call, failure)
        if number:
            channel.send_note(notes.encode(Refusal(number, failure)))

    def cannot_take(self, call: Call, channel: Channel, number: int, error: Exception) -> None:
        self.failed_here(call, error)
        if number and call.failure:
            channel.send_note(notes.encode(Refusal(number, call.failure)))

    def withdrawn(self, call: Call, channel: Channel) -> None:
        """The sender gave up a message that had met its receive."""
        if channel in self.departed:
            self.stranded(call, channel)
        elif not call.tag.startswith(MESSAGE) and (loss := self.endpoint.hearsay.loss_seen_by(channel, self)):
            self.fail(call, loss)
        else:
            rank = self._rank_of(channel)
            self.fail(call, Failure("aborted", f"rank {rank} gave up sending", rank))

    def data_lost(self, call: Call, channel: Channel) -> None:
        rank = self._rank_of(channel)
        text = (
            f"data from rank {rank} to rank {self.rank} was lost when their connection broke and was replaced"
        )
        fix = "have it sent again" if call.tag.startswith(MESSAGE) else "call agree, and try again"
        self.fail(call, Failure("data lost", f"{text}; {fix}", self.rank, (rank,)))

    def abandoned(self, call: Call, channel: Channel) -> None:
        self.fail(call, self.abandoned_tags.failure(channel, call.tag))

    # Members that go

    def depart(self, channel: Channel, departure: Departure) -> None:
        """Record that a member is gone. `fail_stranded` must follow."""
        if channel not in self.ranks or not departure.supersedes(self.departed.get(channel)):
            return
        self.departed[channel] = departure
        self.mark_departed(channel)
        self.abandoned_tags.on_departure(channel)
        if departure.kind == "died":
            self._unreported_deaths[channel] = None
            if self.broken is None:
                self.broken = self._loss([channel])

    def fail_stranded(self, channel: Channel) -> None:
        """Fail the calls that cannot end without this member: after a death, all collectives."""
        if channel not in self.departed:
            return
        self.agreements.wake()
        died = self.departed[channel].kind == "died"
        for call in self.live_calls():
            if call.survey is not None and not died:
                call.survey.go_on()
            awaited = call.awaited()
            if died and call.tag.startswith((COLLECTIVE, UPKEEP)):
                self.fail(call, self._loss([channel]), announce=False)
            elif channel in awaited or (died and None in awaited):
                self.stranded(call, channel)
            elif None in awaited:
                self.stranded(call, None)

    def break_up(self, failure: Failure) -> None:
        """Fail all collectives, now and from now on, though no member is gone."""
        self.broken = self.broken or failure
        for call in self.live_calls():
            if call.tag.startswith((COLLECTIVE, UPKEEP)):
                self.fail(call, self.broken, announce=False)

    def stranded(self, call: Call, channel: Channel | None) -> None:
        """`call` needs a member that is gone. A `recv` from anyone hears of each death once."""
        if channel is None:
            lost = list(
                self._unreported_deaths or (self.departed if len(self.departed) == self.size - 1 else ())
            )
            if lost:
                self.fail(call, self._loss(lost))
        elif channel not in self.departed:  # its link has let a frame fall, and the news of why is to come
            self.fail(call, Failure("lost", f"rank {self._rank_of(channel)} is cut off", self.rank))
        elif call.tag.startswith(MESSAGE):
            self.fail(call, self._loss([channel]))
        else:
            self.fail(call, self.broken or self.departed[channel].cause or self._loss([channel]))

    def fail_unlinked(self, channel: Channel, story: str) -> None:
        """Fail the calls that wait for a link which cannot be made for now. Later calls try again."""
        rank = self.ranks[channel]
        failure = Failure("transport", f"rank {self.rank} {story}", self.rank, (rank,))
        for call in self.live_calls():
            is_awaited = call.tag.startswith(AGREEMENT) or channel in call.awaited()
            if is_awaited and not call.tag.startswith(UPKEEP):
                self.fail(call, failure)

    def _loss(self, channels: list[Channel]) -> Failure:
        ranks = tuple(self.ranks[channel] for channel in channels)
        departure = self.departed[channels[0]]
        text = f"rank {ranks[0]} {departure.story}"
        if len(ranks) > 1:
            text += f" (also gone: {name_ranks(ranks[1:])})"
        return Failure("transport" if departure.kind == "unusable" else "lost", text, self.rank, ranks)

    def stop_receiving(self) -> None:
        """The first step of closing: fail every call but the sends, and refuse what peers offer."""
        self.close()
        self.agreements.wake()
        for call in self.live_calls():
            if call.kind != "send":
                self.fail_closed(call)
        for tag, sequence in list(self.early_notes):
            probes.take_early_notes(self, tag, sequence)
        self.reactor.catch_up()

    def fail_closed(self, call: Call) -> None:
        failure = Failure("lost", f"rank {self.rank} closed its context", self.rank, (self.rank,))
        broken = self.broken
        self.fail(call, failure, ClosedError(f"{name_call(call)} failed: {self.why_closed}"))
        self.broken = broken

    # Waiting

    def watch(self, call: Call) -> None:
        call.watch = Watch(self, call)

    def on_note(self, channel: Channel, note: CallNote | Expulsion | Reply | Abandon) -> None:
        if channel in self.departed:  # one of us was excluded, and the peer does not know yet
            if self.agreements.expelled:
                self.agreements.say_expelled(channel)
            elif isinstance(note, Expulsion):
                self.agreements.on_counter_expulsion(channel, note)
        elif isinstance(note, Expulsion):
            self.agreements.on_expulsion()
        elif isinstance(note, Abandon):
            self.abandoned_tags.on_note(channel, note)
        elif isinstance(note, Ballot):
            self.agreements.on_ballot(channel, note)
        elif isinstance(note, Question | Reply):
            rollcall.on_note(self, note)
        else:
            probes.on_note(self, channel, note)

    def waits_on(self, call: Call, channel: Channel) -> None:
        if call.probed is not None and channel not in call.probed and channel in call.awaited():
            self.probe(call, channel)

    def fetch(self, claim: Claim) -> None:
        assert self.devices is not None
        self.devices.fetch(claim)

    probe = probes.probe
    greet = probes.greet
    late_offer = probes.late_offer

    # Bookkeeping

    def renumber(self, tag: bytes, epoch: int, sequence: int) -> int | None:
        return self.numbering.translate(tag, epoch, sequence)

    def sweep_due(self) -> None:
        self.on_sweep_due()

    def has_lost(self, channel: Channel) -> bool:
        return channel in self.departed

    def cannot_put_back(self) -> None:
        """The next `recv` must not get a later message in its place."""
        self.reactor.loop.call_soon(self.endpoint.withdraw, MemoryError())

    def holds_nothing(self) -> bool:
        """For a context that has not been made here: whether all that peers sent for it has gone again."""
        return not (self.size or self.agreements or self.abandoned_tags or self.early_notes or self.lanes())

    def _rank_of(self, channel: Channel) -> int:
        if channel not in self.ranks and channel.link is not None:
            channel.link.end(TransportError("a message to a context that it is no member of"))
        return self.ranks.get(channel, -1)
