"""Forms a group: from settings to a connector that knows every member.

Rank 0 publishes only its own address, with a fresh id, under the group's name. The others read that,
dial rank 0, prove the token and hand over their card. Once all are there, rank 0 removes its key and
answers each with the roster. So a rank makes a constant number of store calls, everybody in a roster was
alive when it was made, and all that a killed run leaves behind is one key that leads nowhere.
"""

import asyncio
import contextlib
import errno
import hashlib
import math
import os
import warnings
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from aiocoll._bootstrap.follower import Follower, LeaderLostError
from aiocoll._bootstrap.join import Door, wait_for_admission
from aiocoll._bootstrap.leader import Leader
from aiocoll._bootstrap.lobby import Lobby
from aiocoll._bootstrap.messages import Application, Roster
from aiocoll._settings import Settings
from aiocoll._stores.client import StoreClient
from aiocoll._stores.embedded import EmbeddedStore
from aiocoll._stores.schemes import open_store
from aiocoll._stores.store import Routed, Store
from aiocoll_transports.engine.reactor import Reactor
from aiocoll_transports.errors import RendezvousError
from aiocoll_transports.net.bind_address import LOOPBACK, BindAddresses
from aiocoll_transports.net.card import Card, meet_over_rdma
from aiocoll_transports.net.connector import SocketConnector
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.net.descriptors import shortage
from aiocoll_transports.net.fabric import RdmaOptions
from aiocoll_transports.net.processors import are_crowded, scarce_quotas, take_turns
from aiocoll_transports.net.sockets import reason_of
from aiocoll_transports.waiting import DeadlineError, deadline

_MAX_PLAIN_NAME = 200
# How many processes Open MPI and MPICH have started on this host, and in all.
_MPI_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"), ("MPI_LOCALNRANKS", "PMI_SIZE")
_OWN_DESCRIPTORS = 12  # Listeners, and connections to the store.


@dataclass(frozen=True)
class Meeting:
    connector: SocketConnector
    """Introduced to every member, but not started. The caller closes it."""
    cards: tuple[Card, ...]
    """By rank."""
    store: Store
    _owned: StoreClient | None
    _bind: BindAddresses
    _credentials: Credentials
    _settings: Settings

    def are_crowded(self, members: Iterable[int]) -> bool:
        cards = list(map(self.connector.card_of, members))
        together = all(card.shares_kernel(cards[0]) for card in cards)
        return together and are_crowded([card.processors for card in cards])

    def share_memory(self, members: Iterable[int]) -> bool:
        cards = list(map(self.connector.card_of, members))
        return all(card.shares_host(cards[0]) and card.transport in ("auto", "shm") for card in cards)

    def use_rdma(self, members: Iterable[int]) -> bool:
        return meet_over_rdma(list(map(self.connector.card_of, members)))

    def pace(self, reactor: Reactor, members: Iterable[int]) -> None:
        """Suit the reactor's spin to those of `members` that run beside this process."""
        own = self.connector.card
        near = [card for card in map(self.connector.card_of, members) if card.shares_kernel(own)]
        ranks = [card.processors for card in near]
        reactor.pace(
            own.id,
            shares_loop=sum(card.process == own.process for card in near) > 1,
            crowded=take_turns(ranks),
            rationed=not scarce_quotas(ranks).keys().isdisjoint(own.processors.quotas),
        )

    def introduce(self, joiners: Iterable[bytes]) -> list[Card]:
        """Learn of members from their encoded cards."""
        cards = list(map(Card.parse, joiners))
        self.connector.introduce(cards)
        return cards

    def roster(self, members: Iterable[int]) -> Roster:
        return Roster(self.connector.run, tuple(map(self.connector.card_of, members)))

    @contextlib.asynccontextmanager
    async def door(self, store: str | Store | None) -> AsyncIterator[Door]:
        """A way in for joiners, through `store` or else the one at which the group met."""
        settings = replace(self._settings, join=True)  # so that no rank starts to serve the store
        async with contextlib.AsyncExitStack() as stack:
            if isinstance(store, str):
                store = open_store(store, self._credentials, settings)
                stack.push_async_callback(store.close)
            door = Door(store or self.store, key_of(settings.name), self._bind, self._credentials, settings)
            stack.push_async_callback(door.close)
            yield door

    async def close(self) -> None:
        """Let go of the store. One that the user passed in stays open."""
        if self._owned:
            await self._owned.close()


async def meet(settings: Settings) -> Meeting:
    """Wait until the whole group has come, or admits this process. A failure leaves nothing open."""
    began = asyncio.get_running_loop().time()
    while True:
        try:
            return await _meet(settings, began)
        except LeaderLostError:
            if not settings.join:
                raise
            # The group may have counted us in. It will find this id gone, and can admit the next.


async def _meet(settings: Settings, began: float) -> Meeting:
    credentials = Credentials(settings.token, settings.tls)
    owned = open_store(settings.store, credentials, settings) if isinstance(settings.store, str) else None
    store: Store = owned or settings.store
    async with contextlib.AsyncExitStack() as undo:
        if owned:
            undo.push_async_callback(owned.close)
        _check_descriptors(owned, settings, lanes=1)
        bind = await _choose_bind_addresses(owned, settings)
        if bind.lanes > 1:
            _check_descriptors(owned, settings, bind.lanes)
        try:
            connector = SocketConnector(
                bind,
                credentials,
                transport=settings.transport,
                liveness_timeout=settings.liveness_timeout,
                host=settings.host,
                rdma=RdmaOptions(settings.rdma_device, settings.rdma_gid_index, settings.rdma_traffic_class),
                single_copy=settings.single_copy,
                tcp_streams=settings.tcp_streams,
            )
        except OSError as error:
            raise _cannot_listen(error, settings) from error
        undo.push_async_callback(connector.wait_closed)
        undo.callback(connector.close)

        if settings.join:
            roster = await _join(store, credentials, connector.card, settings, began)
        else:
            roster = await _take_part(store, bind, credentials, connector.card, settings, began)
        connector.run = roster.run
        connector.introduce(roster.cards)
        if owned:
            owned.hang_up()
            owned.patience = settings.connect_timeout
        if roster.cards[0] == connector.card and not (settings.token or settings.tls):
            _warn_if_spread(roster.cards)
        undo.pop_all()
    return Meeting(connector, roster.cards, store, owned, bind, credentials, settings)


def key_of(name: str) -> str:
    """The store's key for a group. A name that could upset a store, or pass for another key, is hashed."""
    if len(name) > _MAX_PLAIN_NAME or "/" in name or not name.isprintable():
        return f"aiocoll/sha256/{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()}"
    return f"aiocoll/{name}"


async def _choose_bind_addresses(owned: StoreClient | None, settings: Settings) -> BindAddresses:
    try:
        async with deadline(settings.connect_timeout):
            store = settings.store if isinstance(settings.store, Routed) else owned
            route = await store.route() if store else None
            host = urlsplit(str(store)).hostname if route else None
            if _is_on_one_host(owned, settings):
                route, host = route or LOOPBACK, None
            return await BindAddresses.choose(
                route, settings.advertise, settings.interface, settings.ports, host
            )
    except OSError as error:
        if isinstance(error, DeadlineError) and owned and owned.trouble:
            raise _no_store(owned, settings) from None
        raise _cannot_listen(error, settings) from error


def _is_on_one_host(owned: StoreClient | None, settings: Settings) -> bool:
    """Whether it is certain, before they have met, that all ranks are."""
    world_is_here = any(os.environ.get(here, "") == os.environ.get(world) for here, world in _MPI_SIZES)
    return settings.transport == "shm" or (str(owned) == "mpi://" and world_is_here)


def _check_descriptors(owned: StoreClient | None, settings: Settings, lanes: int) -> None:
    """Refuse at once what would otherwise stall: rank 0 holds a connection to each rank while they meet."""
    peers = 0 if settings.join else settings.size - 1
    meeting = peers * ((settings.rank == 0) + (isinstance(owned, EmbeddedStore) and owned.may_serve))
    barrier = min(peers, 2 * max(peers.bit_length(), math.isqrt(peers))) * 2 * lanes
    if problem := shortage(_OWN_DESCRIPTORS * lanes + max(meeting, barrier)):
        raise RendezvousError(f"rank {settings.rank} of {settings.size} cannot connect: {problem}")


async def _take_part(
    store: Store, bind: BindAddresses, credentials: Credentials, card: Card, settings: Settings, began: float
) -> Roster:
    key = key_of(settings.name)
    own = Application(card, settings.rank, settings.size)
    async with contextlib.AsyncExitStack() as stack:
        follower = Follower(store, key, own, credentials, settings.liveness_timeout)
        stack.callback(follower.close)
        leader = None
        if settings.rank == 0:
            try:
                lobby = Lobby(bind, credentials, settings.liveness_timeout)
            except OSError as error:
                raise _cannot_listen(error, settings) from error
            leader = Leader(store, key, own, lobby, follower, began)
            stack.push_async_callback(leader.close)
        with contextlib.suppress(DeadlineError):
            async with deadline(_time_left(settings, began)):
                return await (leader.lead() if leader else follower.join())
        return await (leader or follower).give_up(_too_long(settings))


async def _join(
    store: Store, credentials: Credentials, card: Card, settings: Settings, began: float
) -> Roster:
    try:
        async with deadline(_time_left(settings, began)):
            return await wait_for_admission(store, key_of(settings.name), card, credentials, settings)
    except DeadlineError:
        raise RendezvousError(f"{_too_long(settings)}: no group of that name admitted it with grow") from None


def _time_left(settings: Settings, began: float) -> float:
    return began + settings.connect_timeout - asyncio.get_running_loop().time()


def _too_long(settings: Settings) -> str:
    who = "a joiner" if settings.join else f"rank {settings.rank} of {settings.size}"
    return (
        f"{who} gave up on group {settings.name!r:.80} after connect_timeout={settings.connect_timeout:g} s"
    )


def _no_store(store: StoreClient, settings: Settings) -> RendezvousError:
    return RendezvousError(
        f"{_too_long(settings)}: cannot reach the store at {store} ({store.trouble}); {store.advice}"
    )


def _cannot_listen(error: OSError, settings: Settings) -> RendezvousError:
    suspect = settings.advertise and error.errno != errno.EADDRINUSE
    fix = f"; check advertise={settings.advertise!r:.80}" if suspect else ""
    return RendezvousError(f"rank {settings.rank} cannot listen for its peers: {reason_of(error)}{fix}")


def _warn_if_spread(cards: tuple[Card, ...]) -> None:
    if not all(card.shares_host(cards[0]) for card in cards):
        warnings.warn(
            "this job spans hosts and has no token, so whoever can reach its store can join it; "
            "give every rank the same token= (or AIOCOLL_TOKEN)",
            RuntimeWarning,
            stacklevel=1,
        )
