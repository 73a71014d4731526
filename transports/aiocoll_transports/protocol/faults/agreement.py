"""Consensus among a context's survivors, on which `agree`, `shrink` and `grow` rest.

The coordinator is the lowest rank that is not gone. It collects a vote from every survivor, proposes
an outcome, and commits it once every survivor has accepted. So an outcome that anyone has acted on is
known to all who are left, and a coordinator that takes over, finding it in their votes, proposes it
again. A rank that has finished answers any latecomer with the outcome.

This is safe because a rank that is held to be gone is never listened to again, alive or not. Ranks
that a partition has cut apart come to outcomes of their own; `shrink` lets only a majority go on.
No ballot is heeded while two members may have lost each other, until one of them is out: see `hearsay.py`.

Two ranks may exclude each other at the same moment. Each then gets an `Expulsion` from a rank that it has
shut out. The weaker side gives way, and says so. Until then it is a *rival*, and the other does not go on.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias

from aiocoll_transports.errors import TransportError
from aiocoll_transports.protocol.faults.departures import Departure
from aiocoll_transports.protocol.wire import notes
from aiocoll_transports.protocol.wire.channel import Channel
from aiocoll_transports.protocol.wire.notes import Ballot, BallotStep, Expulsion, Leave

if TYPE_CHECKING:
    from aiocoll_transports.protocol.communicator import Communicator

Decide: TypeAlias = Callable[[Mapping[int, bytes]], Awaitable[bytes]]
"""Run by the coordinator: from the votes, by rank, to the outcome."""

OUTCOMES_KEPT = 4096
_NOT_ACCEPTED = -1
_WAS_EXCLUDED = "was excluded"


class _Over(Exception):
    """There is nothing left to wait for: the outcome has come, or this rank is out."""


class Agreements:
    """The agreements of one context, by tag and sequence number."""

    def __init__(self, comm: "Communicator") -> None:
        self._comm = comm
        self._all: dict[tuple[bytes, int], Agreement] = {}
        self.excluded: list[int] = []
        self.expelled = False
        """Whether the others have shut this rank out."""
        self.rivals: set[Channel] = set()
        self.conceded: set[Channel] = set()
        """The members that have said that they are out."""
        self._strengths: dict[Channel, tuple[int, int]] = {}
        """What each excluded member was told, until this rank has had a part in going on without it."""

    def __bool__(self) -> bool:
        return bool(self._all) or self.expelled

    def open(self, tag: bytes, sequence: int) -> "Agreement":
        """The agreement that this rank is about to `run`."""
        agreement = self._find(tag, sequence)
        if len(self._all) > OUTCOMES_KEPT:
            settled = (key for key, old in self._all.items() if old.outcome is not None)
            if oldest := next(settled, None):
                del self._all[oldest]
        return agreement

    def exclude(self, ranks: Iterable[int]) -> None:
        """Shut these ranks out of the context for good, and tell them if they still listen."""
        comm, shut_out = self._comm, []
        for rank in ranks:
            if not 0 <= rank < comm.size:
                raise TransportError(f"the exclusion of a rank {rank}, which there is not")
            if rank == comm.rank:
                self.on_expulsion()
            elif rank not in self.excluded:
                self.excluded.append(rank)
                shut_out.append(comm.channels[rank])
                comm.depart(shut_out[-1], Departure("died", _WAS_EXCLUDED))
        for channel in shut_out:
            if not self.expelled:
                survivors = self.survivors()
                strength = self._strengths[channel] = len(survivors), -survivors[0]
                comm.endpoint.require(channel)
                channel.send_note(notes.encode(Expulsion(comm.context, strength)))
            comm.fail_stranded(channel)

    def survivors(self) -> list[int]:
        return [
            rank for rank, channel in enumerate(self._comm.channels) if channel not in self._comm.departed
        ]

    def settle_disputes(self) -> bool:
        """Exclude one of any two members that have lost each other. False while that cannot be told yet."""
        comm, hearsay = self._comm, self._comm.endpoint.hearsay
        if hearsay.is_undecided(comm):
            return False
        self.exclude(hearsay.outcasts(comm))
        return True

    def on_counter_expulsion(self, channel: Channel, note: Expulsion) -> None:
        if channel in self._strengths and note.strength > self._strengths[channel]:
            self.on_expulsion()
        elif channel not in self.conceded:
            self.rivals.add(channel)

    def on_leave(self, channel: Channel, note: Leave) -> None:
        if note.reason == _WAS_EXCLUDED:
            self.rivals.discard(channel)
            self.conceded.add(channel)

    def stand_firm(self) -> None:
        """Others may go on with this rank from now on, so it gives way to nobody that it has excluded."""
        self._strengths.clear()

    def on_expulsion(self) -> None:
        comm = self._comm
        self.expelled = True
        if not comm.size:  # the context is not made here yet; `open_comm` comes back to this
            return
        for channel in list(comm.endpoint.wanted_channels):
            if channel in comm.ranks:
                self.say_expelled(channel)
        others = [channel for rank, channel in enumerate(comm.channels) if rank != comm.rank]
        for channel in others:
            comm.depart(channel, Departure("died", "went on without this rank, which was excluded"))
        for channel in others:
            comm.fail_stranded(channel)
        self.wake()

    def say_expelled(self, channel: Channel) -> None:
        """Nobody else may tell this peer: the rank that excluded us may have died, or be ourselves."""
        channel.send_note(notes.encode(Leave(self._comm.context, _WAS_EXCLUDED)))

    def on_ballot(self, channel: Channel, ballot: Ballot) -> None:
        sequence = self._comm.renumber(ballot.tag, ballot.epoch, ballot.sequence)
        if sequence is None:
            return
        if (ballot.tag, sequence) not in self._all:
            if sequence < self._comm.next_sequence(ballot.tag):
                return  # so long ago that its outcome is forgotten
            if len(self._all) > OUTCOMES_KEPT + self._comm.endpoint.max_unmatched:
                raise TransportError("more agreements than this rank has room to wait for")
        self._find(ballot.tag, sequence).receive(channel, ballot)

    def wake(self) -> None:
        """A member has gone, a dispute has come to light, or the context has closed."""
        for agreement in self._all.values():
            agreement.changed.set()

    def unsettled(self) -> list[tuple[bytes, int]]:
        return [key for key, agreement in self._all.items() if agreement.outcome is None]

    def renumber(self, renumbered: Callable[[bytes, int], int | None]) -> None:
        agreements, self._all = self._all.values(), {}
        for agreement in agreements:
            sequence = renumbered(agreement.tag, agreement.sequence)
            if sequence is not None:
                agreement.sequence = sequence
                self._all[agreement.tag, sequence] = agreement

    def _find(self, tag: bytes, sequence: int) -> "Agreement":
        if (tag, sequence) not in self._all:
            self._all[tag, sequence] = Agreement(self._comm, tag, sequence)
        return self._all[tag, sequence]


class Agreement:
    def __init__(self, comm: "Communicator", tag: bytes, sequence: int) -> None:
        self._comm = comm
        self.tag, self.sequence = tag, sequence
        self.outcome: bytes | None = None
        self.changed = asyncio.Event()
        self._is_running = False
        self._held: dict[tuple[Channel, BallotStep], Ballot] = {}
        self._votes: dict[int, Ballot] = {}
        self._acceptors: set[int] = set()
        self._accepted, self._accepted_from = b"", _NOT_ACCEPTED

    async def run(self, vote: bytes, decide: Decide) -> bytes | None:
        """Cast a vote, and give the outcome: None if this rank was excluded or closed its context first."""
        self._is_running = True
        try:
            await self._until(lambda: True)
            while (coordinator := self._survivors()[0]) != self._comm.rank:
                await self._follow(coordinator, vote)
            await self._coordinate(vote, decide)
        except _Over:
            pass
        if self.outcome is not None:
            self._send((rank for rank in self._survivors() if rank in self._votes), "commit", self.outcome)
        self._votes.clear()
        self._comm.endpoint.flush()
        return None if self._comm.agreements.expelled else self.outcome

    async def wait_until_moot(self) -> None:
        """For a slow `decide`: returns when the others have gone on without this coordinator."""
        with contextlib.suppress(_Over):
            await self._until(lambda: False)

    def receive(self, channel: Channel, ballot: Ballot) -> None:
        self._held[channel, ballot.step] = ballot
        if self._is_running:
            self._heed_ballots()

    def _heed_ballots(self) -> bool:
        """False if they must wait."""
        while self.outcome is not None or self._comm.agreements.settle_disputes():
            if not self._held:
                return True
            channel, _ = key = next(iter(self._held))
            self._heed(channel, self._held.pop(key))
        return False

    def _heed(self, channel: Channel, ballot: Ballot) -> None:
        comm = self._comm
        if channel not in comm.ranks or channel in comm.departed:
            return
        sender = comm.ranks[channel]
        comm.agreements.exclude(ballot.excluded)
        if self.outcome is not None:
            if ballot.step != "commit":
                self._send([sender], "commit", self.outcome)
        elif ballot.step == "vote":
            self._votes[sender] = ballot
        elif ballot.step == "propose":
            self._accepted, self._accepted_from = ballot.value, sender
            comm.agreements.stand_firm()
            self._send([sender], "accept")
        elif ballot.step == "accept":
            self._acceptors.add(sender)
        elif ballot.step == "commit":
            self.outcome = ballot.value
        self.changed.set()

    async def _follow(self, coordinator: int, vote: bytes) -> None:
        self._check_undecided()
        self._send([coordinator], "vote", vote)
        await self._until(lambda: self._comm.channels[coordinator] in self._comm.departed)

    async def _coordinate(self, vote: bytes, decide: Decide) -> None:
        rank = self._comm.rank
        self._check_undecided()
        self._votes[rank] = self._ballot("vote", vote)
        self._send((peer for peer in self._survivors() if peer not in self._votes), "ask")
        await self._until(lambda: all(peer in self._votes for peer in self._survivors()))
        latest = max(self._votes.values(), key=lambda ballot: ballot.accepted_from)
        if latest.accepted_from == _NOT_ACCEPTED:
            proposal = await decide({peer: ballot.value for peer, ballot in self._votes.items()})
        else:
            proposal = latest.accepted
        self._check_undecided()
        self._comm.agreements.stand_firm()
        self._acceptors.add(rank)
        self._send(self._survivors(), "propose", proposal)
        await self._until(lambda: self._acceptors.issuperset(self._survivors()))
        self.outcome = proposal

    async def _until(self, condition: Callable[[], bool]) -> None:
        while True:
            is_clear = self._heed_ballots()
            self._check_undecided()
            if is_clear and condition():
                return
            self.changed.clear()
            await self.changed.wait()

    def _check_undecided(self) -> None:
        if self.outcome is not None or self._comm.closed or self._comm.agreements.expelled:
            raise _Over

    def _survivors(self) -> list[int]:
        return self._comm.agreements.survivors()

    def _ballot(self, step: BallotStep, value: bytes) -> Ballot:
        comm = self._comm
        accepted = self._accepted if step == "vote" else b""
        address = comm.context, self.tag, comm.epoch, self.sequence
        return Ballot(*address, step, value, accepted, self._accepted_from, tuple(comm.agreements.excluded))

    def _send(self, ranks: Iterable[int], step: BallotStep, value: bytes = b"") -> None:
        note = notes.encode(self._ballot(step, value))
        for rank in ranks:
            if rank != self._comm.rank:
                channel = self._comm.channels[rank]
                self._comm.endpoint.require(channel)
                channel.send_note(note)
