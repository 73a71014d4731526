"""What a member does on hearing that one member, the witness, has lost another, the accused.

The accused has usually died. But the two may only be cut off from each other, or the witness may be the one
that hears nobody. So no member is given up on another's word. The news is passed on, and the accused is
pinged. If it has gone, its link or dial fails here too. If it answers, so must the witness.

When both answer, that is a *dispute*. Neither will ever listen to the other again, so no context that holds
both can go on as it is. Its collectives fail, and its next agreement first excludes one of them. Every
member picks the same one, given the same disputes, which get some time to come in.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from aiocoll_transports.protocol.faults.departures import Departure
from aiocoll_transports.protocol.observe.wording import printable
from aiocoll_transports.protocol.wire import notes
from aiocoll_transports.protocol.wire.channel import Channel
from aiocoll_transports.protocol.wire.notes import Death, Failure
from aiocoll_transports.waiting import Tasks

if TYPE_CHECKING:
    from aiocoll_transports.protocol.communicator import Communicator
    from aiocoll_transports.protocol.endpoint import Endpoint

# A host that is said to be silent gets this long to take a dial, before it is probed.
DIAL_TIME = 0.25


class Hearing:
    def __init__(self, witness: Channel, accused: Channel, story: str) -> None:
        self.witness, self.accused, self.story = witness, accused, story
        self.answered: set[Channel] = set()
        self.is_due = False
        """Whether other members have had time to notice the same fault."""

    @property
    def parties(self) -> tuple[Channel, Channel]:
        return self.accused, self.witness

    @property
    def is_dispute(self) -> bool:
        return self.is_due and len(self.answered) == 2

    def concerns(self, comm: "Communicator") -> bool:
        return all(party in comm.ranks and party not in comm.departed for party in self.parties)

    def failure(self, comm: "Communicator", blamed: list[int]) -> Failure:
        text = f"rank {comm.ranks[self.accused]} {self.story} (as rank {comm.ranks[self.witness]} reports)"
        return Failure("lost", text, comm.rank, tuple(blamed))


class Hearsay:
    def __init__(self, endpoint: "Endpoint", liveness_timeout: float) -> None:
        self._endpoint = endpoint
        # Links notice one silence up to a tenth of that timeout apart.
        self._hearing_time = max(liveness_timeout / 8, 1.0)
        self._hearings: dict[frozenset[int], Hearing] = {}
        self.tasks = Tasks()

    def on_death(self, note: Death, told_by: Channel) -> None:
        endpoint, pair = self._endpoint, frozenset([note.witness, note.member])
        if len(pair) < 2 or pair in self._hearings or len(self._hearings) >= endpoint.max_unmatched:
            return
        if note.witness == endpoint.member or not all(map(endpoint.connector.knows, pair)):
            return
        if note.member == endpoint.member:
            endpoint.lose(note.witness, Departure("died", "has given this rank up for lost"))
            return
        hearing = Hearing(
            endpoint.channel(note.witness), endpoint.channel(note.member), printable(note.reason)
        )
        if hearing.accused.closed:  # it may have been only `gone`
            endpoint.lose(note.member, Departure("died", hearing.story))
            return
        is_news = self.story_of(note.member) is None
        self._hearings[pair] = hearing
        if is_news:  # if it has died, everyone will be a witness
            self._pass_on(hearing, told_by)
        self.tasks.spawn(self._question(hearing, told_by))
        self.tasks.spawn(self._wait_out(hearing))

    def story_of(self, member: int) -> str | None:
        """How a witness has lost this member, if one has, and the member has not answered since."""
        hearings = (each for each in self._hearings.values() if each.accused.member == member)
        return next((each.story for each in hearings if each.accused not in each.answered), None)

    def tidy(self) -> None:
        """Forget the hearings that a member's going has settled."""
        self._hearings = {pair: each for pair, each in self._hearings.items() if not self._is_settled(each)}

    def news(self) -> list[Death]:
        return [
            Death(each.accused.member, each.story, each.witness.member) for each in self._hearings.values()
        ]

    def is_undecided(self, comm: "Communicator") -> bool:
        return any(not hearing.is_dispute for hearing in self._about(comm))

    def outcasts(self, comm: "Communicator") -> list[int]:
        """Ranks without which no dispute is left: first those in the most, and of those the highest."""
        disputes = [
            [comm.ranks[party] for party in each.parties] for each in self._about(comm) if each.is_dispute
        ]
        outcasts: list[int] = []
        while disputes:
            counts = Counter(rank for pair in disputes for rank in pair)
            outcasts.append(max((count, rank) for rank, count in counts.items())[1])
            disputes = [pair for pair in disputes if outcasts[-1] not in pair]
        return outcasts

    def loss_seen_by(self, witness: Channel, comm: "Communicator") -> Failure | None:
        """What has failed this member's collectives, if it has reported a loss that is in doubt here."""
        hearing = next((each for each in self._about(comm) if each.witness is witness), None)
        return hearing.failure(comm, [comm.ranks[hearing.accused]]) if hearing else None

    def apply_to(self, comm: "Communicator") -> None:
        """Fail the collectives of a context in which one member has lost another, even if it has left."""
        for hearing in list(self._hearings.values()):
            if hearing.is_due and all(party in comm.ranks for party in hearing.parties):
                ranks = [comm.ranks[party] for party in hearing.parties]
                gone = [comm.ranks[party] for party in hearing.parties if party in comm.departed]
                silent = [comm.ranks[party] for party in hearing.parties if party not in hearing.answered]
                blamed = gone or silent or [rank for rank in self.outcasts(comm) if rank in ranks]
                comm.break_up(hearing.failure(comm, blamed[:1]))
        comm.agreements.wake()

    def _is_settled(self, hearing: Hearing) -> bool:
        if departure := self._endpoint.departures.get(hearing.accused.member):
            return hearing.is_due or departure.kind == "died"
        return hearing.is_due and hearing.witness.closed and hearing.accused in hearing.answered

    def _about(self, comm: "Communicator") -> Iterator[Hearing]:
        return (hearing for hearing in list(self._hearings.values()) if hearing.concerns(comm))

    def _pass_on(self, hearing: Hearing, told_by: Channel) -> None:
        note = notes.encode(Death(hearing.accused.member, hearing.story, hearing.witness.member))
        for channel in list(self._endpoint.wanted_channels):
            if channel is not told_by:
                channel.send_note(note)

    async def _question(self, hearing: Hearing, told_by: Channel) -> None:
        for party in hearing.parties:
            self._endpoint.require(party)
            probe = self.tasks.spawn(self._probe(party, hearing))
            await self._endpoint.ping_until_answered(party)
            probe.cancel()
            if party.closed:
                return
            hearing.answered.add(party)
        self._pass_on(hearing, told_by)
        self._apply()

    async def _probe(self, party: Channel, hearing: Hearing) -> None:
        """A dial would wait out the whole `liveness_timeout` a second time."""
        await asyncio.sleep(DIAL_TIME)
        connector = self._endpoint.connector
        if party.link is None and not await connector.can_reach(party.member) and party.link is None:
            story = hearing.story if party is hearing.accused else "cannot be reached"
            self._endpoint.lose(party.member, Departure("died", story))

    async def _wait_out(self, hearing: Hearing) -> None:
        await asyncio.sleep(self._hearing_time)
        hearing.is_due = True
        self._apply()
        self.tidy()

    def _apply(self) -> None:
        for comm in self._endpoint.open_comms():
            self.apply_to(comm)
