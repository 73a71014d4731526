"""Rank 0's part in forming a group: publish an invitation, accept every rank, and answer them all."""

import contextlib
from typing import NoReturn

from aiocoll._bootstrap.follower import Follower, LeaderLostError, apology_key, complaint_key
from aiocoll._bootstrap.lobby import Applicant, Event, Lobby
from aiocoll._bootstrap.messages import Application, Invitation, Rejection, Roster
from aiocoll._bootstrap.validation import absentees, clash, misfit, stranded
from aiocoll._stores.store import Store, StoreLostError
from aiocoll_transports.errors import RendezvousError
from aiocoll_transports.net.handshake import random_id
from aiocoll_transports.net.listener import refusal_since
from aiocoll_transports.waiting import Backoff, DeadlineError, deadline, race

RIVAL_TIMEOUT = 2.0
"""Seconds after which an earlier leader that says nothing counts as a leftover."""
LINGER = 0.5
"""Seconds for which a leader that has failed still tells the ranks that are on their way."""
_CLEANUP_TIMEOUT = 0.25


class Leader:
    def __init__(
        self, store: Store, key: str, own: Application, lobby: Lobby, follower: Follower, began: float
    ) -> None:
        """`follower` calls on whoever already leads under `key`, to learn whether it is alive.

        `began` is the loop's time when this rank began to connect.
        """
        self._store = store
        self._key = key
        self._own = own
        self._lobby = lobby
        self._follower = follower
        self._entry = lobby.invitation.encode()
        self._began = began
        self._published = False
        self._store_lost = False
        self._failure: RendezvousError | None = None
        self._accepted: dict[int, Applicant] = {}
        self._departed: set[int] = set()
        self._clashing: list[Applicant] = []

    async def lead(self) -> Roster:
        """If cancelled, follow with `give_up`; and always with `close`."""
        try:
            await race(self._gather(), self._stay_published())
            cards = (
                self._own.card,
                *(self._accepted[rank].application.card for rank in sorted(self._accepted)),
            )
            if reason := misfit(cards):
                raise RendezvousError(reason)
            # Before anybody is answered, since any of them may lead the name's next use.
            if not self._store_lost:
                await self._withdraw()
            while not self._lobby.events.empty():
                event, applicant = self._lobby.events.get_nowait()
                if event == Event.ARRIVED:
                    self._accept(applicant)
        except RendezvousError as error:
            self._failure = error
            await self._spread(Rejection(str(error)))
            raise
        roster = Roster(random_id(), cards)
        self._lobby.answer(self._accepted.values(), roster)
        self._lobby.turn_away()
        await self._lobby.flush()
        return roster

    async def give_up(self, preamble: str) -> NoReturn:
        """Time is up: tell everybody who is missing."""
        if self._failure:
            raise self._failure
        reason = self._absentees()
        self._lobby.answer(self._accepted.values(), Rejection(f"{reason} (rank 0 has given up)"))
        await self._flush_briefly()
        raise RendezvousError(f"{preamble}: {reason}")

    async def close(self) -> None:
        await self._lobby.close()
        # A key that stays behind does no harm, so this is not worth a wait or an error of its own.
        with contextlib.suppress(Exception):
            async with deadline(_CLEANUP_TIMEOUT):
                await self._withdraw()

    async def _gather(self) -> None:
        while len(self._accepted) < self._own.size - 1:
            event, applicant = await self._lobby.events.get()
            rank = applicant.application.rank
            if event == Event.ARRIVED:
                self._accept(applicant)
            elif self._accepted.get(rank) is applicant:
                if event == Event.GIVING_UP:
                    self._lobby.answer([applicant], Rejection(self._absentees()))
                del self._accepted[rank]
                self._departed.add(rank)

    def _accept(self, applicant: Applicant) -> None:
        rank = applicant.application.rank
        earlier = self._accepted.get(rank)
        holder = self._own if rank == 0 else earlier.application if earlier else None
        if reason := clash(applicant.application, self._own, holder):
            self._clashing.append(applicant)
            raise RendezvousError(reason)
        self._accepted[rank] = applicant

    def _absentees(self) -> str:
        missing = absentees(self._own.size, [0, *self._accepted], self._departed)
        refusal = refusal_since(self._began)
        return (
            missing
            if refusal is None
            else f"{missing}; meanwhile rank 0's process refused a connection: {refusal}"
        )

    async def _spread(self, rejection: Rejection) -> None:
        applicants = [*self._accepted.values(), *self._clashing]
        self._lobby.answer(applicants, rejection)
        told = {0, *(applicant.application.rank for applicant in applicants)}
        size = max([self._own.size, *(applicant.application.size for applicant in applicants)])
        with contextlib.suppress(DeadlineError):
            async with deadline(LINGER):
                while self._published and len(told) < size:
                    event, applicant = await self._lobby.events.get()
                    # A rank that was told and is back has made a new call, which is for the next leader.
                    if event == Event.ARRIVED and applicant.application.rank not in told:
                        told.add(applicant.application.rank)
                        self._lobby.answer([applicant], rejection)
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
        with contextlib.closing(self._follower), contextlib.suppress(DeadlineError, LeaderLostError):
            async with deadline(RIVAL_TIMEOUT):
                if await self._follower.apply(entry):
                    await self._follower.hear()

    async def _withdraw(self) -> None:
        """Remove the key, unless another leader has replaced it."""
        with contextlib.suppress(StoreLostError):
            if (
                self._published
                and await self._store.compare_set(self._key, self._entry, self._entry) == self._entry
            ):
                await self._store.delete(self._key)
        self._published = False
