"""Rank 0's part in forming a group: publish an invitation, seat every rank, and answer them all."""

import contextlib
from typing import NoReturn

from aiocoll._bootstrap.follower import LeaderLostError, Visitor, apology_key, complaint_key
from aiocoll._bootstrap.lobby import Event, Guest, Lobby
from aiocoll._bootstrap.messages import Application, Invitation, Refusal, Roster
from aiocoll._bootstrap.validation import absentees, clash, misfit, stranded
from aiocoll._stores.store import Store, StoreLostError
from aiocoll_transports.errors import RendezvousError
from aiocoll_transports.net.handshake import random_id
from aiocoll_transports.waiting import Backoff, DeadlineError, deadline, race

RIVAL_TIMEOUT = 2.0
"""Seconds after which an earlier leader that says nothing counts as a leftover."""
LINGER = 0.5
"""Seconds for which a leader that has failed still tells the ranks that are on their way."""
_CLEANUP_TIMEOUT = 0.25


class Leader:
    def __init__(self, store: Store, key: str, own: Application, lobby: Lobby, visitor: Visitor) -> None:
        """`visitor` calls on whoever already leads under `key`, to learn whether it is alive."""
        self._store = store
        self._key = key
        self._own = own
        self._lobby = lobby
        self._visitor = visitor
        self._entry = lobby.invitation.encode()
        self._published = False
        self._store_lost = False
        self._failure: RendezvousError | None = None
        self._seats: dict[int, Guest] = {}
        self._departed: set[int] = set()
        self._clashing: list[Guest] = []

    async def lead(self) -> Roster:
        """If cancelled, follow with `give_up`; and always with `close`."""
        try:
            await race(self._gather(), self._stay_published())
            cards = (self._own.card, *(self._seats[rank].application.card for rank in sorted(self._seats)))
            if reason := misfit(cards):
                raise RendezvousError(reason)
            # Before anybody is answered, since any of them may lead the name's next use.
            if not self._store_lost:
                await self._withdraw()
            while not self._lobby.events.empty():
                event, guest = self._lobby.events.get_nowait()
                if event == Event.ARRIVED:
                    self._seat(guest)
        except RendezvousError as error:
            self._failure = error
            await self._spread(Refusal(str(error)))
            raise
        roster = Roster(random_id(), cards)
        self._lobby.answer(self._seats.values(), roster)
        self._lobby.turn_away()
        await self._lobby.flush()
        return roster

    async def give_up(self, preamble: str) -> NoReturn:
        """Time is up: tell everybody who is missing."""
        if self._failure:
            raise self._failure
        reason = self._absentees()
        self._lobby.answer(self._seats.values(), Refusal(f"{reason} (rank 0 has given up)"))
        await self._flush_briefly()
        raise RendezvousError(f"{preamble}: {reason}")

    async def close(self) -> None:
        await self._lobby.close()
        # A key that stays behind does no harm, so this is not worth a wait or an error of its own.
        with contextlib.suppress(Exception):
            async with deadline(_CLEANUP_TIMEOUT):
                await self._withdraw()

    async def _gather(self) -> None:
        while len(self._seats) < self._own.size - 1:
            event, guest = await self._lobby.events.get()
            rank = guest.application.rank
            if event == Event.ARRIVED:
                self._seat(guest)
            elif self._seats.get(rank) is guest:
                if event == Event.GIVING_UP:
                    self._lobby.answer([guest], Refusal(self._absentees()))
                del self._seats[rank]
                self._departed.add(rank)

    def _seat(self, guest: Guest) -> None:
        rank = guest.application.rank
        seated = self._seats.get(rank)
        holder = self._own if rank == 0 else seated.application if seated else None
        if reason := clash(guest.application, self._own, holder):
            self._clashing.append(guest)
            raise RendezvousError(reason)
        self._seats[rank] = guest

    def _absentees(self) -> str:
        return absentees(self._own.size, [0, *self._seats], self._departed)

    async def _spread(self, refusal: Refusal) -> None:
        guests = [*self._seats.values(), *self._clashing]
        self._lobby.answer(guests, refusal)
        told = {0, *(guest.application.rank for guest in guests)}
        size = max([self._own.size, *(guest.application.size for guest in guests)])
        with contextlib.suppress(DeadlineError):
            async with deadline(LINGER):
                while self._published and len(told) < size:
                    event, guest = await self._lobby.events.get()
                    # A rank that was told and is back has made a new call, which is for the next leader.
                    if event == Event.ARRIVED and guest.application.rank not in told:
                        told.add(guest.application.rank)
                        self._lobby.answer([guest], refusal)
        self._lobby.turn_away()
        await self._flush_briefly()

    async def _flush_briefly(self) -> None:
        with contextlib.suppress(DeadlineError):
            async with deadline(_CLEANUP_TIMEOUT):
                await self._lobby.flush()

    async def _stay_published(self) -> NoReturn:
        """Publish again whenever the store is lost, as when the process that served it has finished."""
        invitation = self._lobby.invitation
        backoff = Backoff()
        while True:
            try:
                await self._publish()
                self._store_lost = False
                await self._store.get(complaint_key(self._key, invitation))
                await self._store.delete(complaint_key(self._key, invitation))
                await self._store.set(apology_key(self._key, invitation), b"")
                raise RendezvousError(stranded(0, invitation.address.host))
            except StoreLostError:
                self._store_lost = True
                await backoff.pause()

    async def _publish(self) -> None:
        held = None
        while True:
            self._published = True  # Even if the call is cancelled, the store may have taken it.
            held = await self._store.compare_set(self._key, held, self._entry)
            if held == self._entry:
                return
            self._published = False
            if held is not None:
                await self._call_on_rival(held)

    async def _call_on_rival(self, entry: bytes) -> None:
        """Return if `entry` is a leftover. A leader that is alive tells both of us that we clash."""
        try:
            if Invitation.parse(entry).is_out_of_reach(self._own.card.machine):
                return
        except ValueError:
            return
        with contextlib.closing(self._visitor), contextlib.suppress(DeadlineError, LeaderLostError):
            async with deadline(RIVAL_TIMEOUT):
                if await self._visitor.apply(entry):
                    await self._visitor.hear()

    async def _withdraw(self) -> None:
        """Remove the key, unless another leader has replaced it."""
        with contextlib.suppress(StoreLostError):
            if (
                self._published
                and await self._store.compare_set(self._key, self._entry, self._entry) == self._entry
            ):
                await self._store.delete(self._key)
        self._published = False
