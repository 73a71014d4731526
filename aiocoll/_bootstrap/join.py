"""How a running group and the processes that want to join it find each other.

A joiner puts its id on a list in the store and waits for the group's door key. A group that grows reads
the list, so that it need not wait when nobody is there, and opens a lobby like the one in which it formed.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from itertools import accumulate

from aiocoll._bootstrap.follower import Follower
from aiocoll._bootstrap.lobby import Applicant, Event, Lobby
from aiocoll._bootstrap.messages import Application, Roster
from aiocoll._settings import Settings
from aiocoll._stores.store import Store, StoreLostError
from aiocoll_transports.errors import RendezvousError
from aiocoll_transports.net.bind_address import BindAddresses
from aiocoll_transports.net.card import Card
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.waiting import Backoff, DeadlineError, deadline, race

# Those on the list get this long to come to the door. Whoever does not is taken for dead and struck off.
CALL_TIME = 1.0
STORE_TIMEOUT = 5.0
_RELIST_INTERVAL = 2.0
_ID_BYTES = 8


async def wait_for_admission(
    store: Store, key: str, card: Card, credentials: Credentials, settings: Settings
) -> Roster:
    """Raises LeaderLostError if the admitting rank died, after which `card` must not be used again."""
    follower = Follower(store, _door(key), Application(card, 0, 1), credentials, settings.liveness_timeout)
    backoff = Backoff()
    with contextlib.closing(follower):
        while True:
            with contextlib.suppress(StoreLostError):
                await _edit_list(store, key, lambda ids: ids | {card.id})
                await race(follower.knock(), asyncio.sleep(_RELIST_INTERVAL))
            if follower.has_applied and (roster := await follower.hear()):
                return roster
            await backoff.pause()


class Door:
    """The group's side, for one call of `grow`. Joiners that get no roster go back to waiting."""

    def __init__(
        self, store: Store, key: str, bind: BindAddresses, credentials: Credentials, settings: Settings
    ) -> None:
        self._store = store
        self._key = key
        self._open_lobby = partial(Lobby, bind, credentials, settings.liveness_timeout)
        self._lobby: Lobby | None = None
        self._applicants: list[Applicant] = []

    @property
    def waiting(self) -> int:
        return len(self._applicants)

    async def gather(self, least: int, most: int, room: int) -> list[Card]:
        """The cards of those who are waiting, up to `most` and to `room` bytes, once there are `least`."""
        async with _store_deadline():
            expected = await _edit_list(self._store, self._key, lambda ids: ids)
            if not most or not (least or expected):
                return []
            lobby = self._lobby = self._open_lobby()
            await self._store.set(_door(self._key), lobby.invitation.encode())
        absent = set(expected)
        with contextlib.suppress(DeadlineError):
            async with deadline(CALL_TIME):
                while absent and len(self._applicants) < most:
                    absent.discard(await self._next_event(lobby))
        while len(self._applicants) < least or not lobby.events.empty():
            absent.discard(await self._next_event(lobby))
        if len(self._applicants) >= most:
            absent.clear()  # they may have had no time to come
        lengths = accumulate(
            len(applicant.application.card.encode()) for applicant in self._applicants[:most]
        )
        del self._applicants[sum(length <= room for length in lengths) :]
        if len(self._applicants) < least:
            raise RendezvousError(
                f"the addresses of only {len(self._applicants)} of the min={least} joiners fit one call; "
                "grow twice, or have them listen on fewer interfaces"
            )
        cards = [applicant.application.card for applicant in self._applicants]
        async with _store_deadline():
            await self._store.delete(_door(self._key))
            await _edit_list(self._store, self._key, lambda ids: ids - absent - {card.id for card in cards})
        return cards

    def admit(self, roster: Roster) -> None:
        if self._lobby is not None:
            self._lobby.answer(
                [each for each in self._applicants if each.application.card in roster.cards], roster
            )

    async def close(self) -> None:
        if self._lobby is None:
            return
        try:
            self._lobby.turn_away()
            with contextlib.suppress(DeadlineError):
                async with deadline(STORE_TIMEOUT):
                    await self._lobby.flush()
        finally:
            await self._lobby.close()

    async def _next_event(self, lobby: Lobby) -> int:
        event, applicant = await lobby.events.get()
        if event is Event.ARRIVED:
            self._applicants.append(applicant)
        elif applicant in self._applicants:
            self._applicants.remove(applicant)
        return applicant.application.card.id


def _door(key: str) -> str:
    return f"{key}/door"


@contextlib.asynccontextmanager
async def _store_deadline() -> AsyncIterator[None]:
    try:
        async with deadline(STORE_TIMEOUT):
            yield
    except DeadlineError:
        raise RendezvousError(
            f"the store did not answer within {STORE_TIMEOUT:g} s. To grow, a group needs a store that "
            "outlives its ranks, such as `aiocoll store`; name one with store="
        ) from None


async def _edit_list(store: Store, key: str, edit: Callable[[set[int]], set[int]]) -> set[int]:
    """Change the list of waiting joiners, whoever else is doing so, and return it."""
    key = f"{key}/joiners"
    held = await store.compare_set(key, b"", b"")
    while True:
        ids = (
            {int.from_bytes(held[at : at + _ID_BYTES]) for at in range(0, len(held), _ID_BYTES)}
            if held
            else set()
        )
        if (edited := edit(ids)) == ids:
            return ids
        held = await store.compare_set(key, held, b"".join(id_.to_bytes(_ID_BYTES) for id_ in sorted(edited)))
