"""What the ranks vote in `shrink` and `grow`, and how the coordinator turns that into a new group."""

import asyncio
import contextlib
import operator
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal

import msgspec

from aiocoll._collectives.agree import Voter
from aiocoll._collectives.arguments import check_rank, check_timeout
from aiocoll._collectives.refusals import Refused
from aiocoll._collectives.split import Create, Made
from aiocoll._engine.executor import Executor
from aiocoll._engine.operation import Operation
from aiocoll._member import LocalMember
from aiocoll._settings import Duration, resolve
from aiocoll._stores.store import Store
from aiocoll_transports.errors import (
    AbortedError,
    AiocollError,
    MismatchError,
    PeerLostError,
    RendezvousError,
    TransportError,
)
from aiocoll_transports.protocol.communicator import Communicator
from aiocoll_transports.protocol.faults.agreement import Agreement
from aiocoll_transports.protocol.matching.ledger import AGREEMENT
from aiocoll_transports.protocol.observe.wording import name_error, name_ranks, printable
from aiocoll_transports.protocol.wire.channel import Channel
from aiocoll_transports.waiting import race

if TYPE_CHECKING:
    from aiocoll._bootstrap.join import Door
    from aiocoll_transports.net.card import Card

MOST_JOINERS = 32
# How long the host of an excluded rank gets to take that news, before it counts as unreachable.
TELLING_TIME = 1.0
_TAG = AGREEMENT + b"#+0"  # reads as tag 0, but no user's tag is written so


class Wish(msgspec.Struct, frozen=True, array_like=True):
    """A rank's vote. All must be equal."""

    call: Literal["shrink", "grow"]
    quorum: bool = True
    least: int = 0
    most: int = 0
    refusal: str = ""
    """The error with which this rank's call was refused."""

    def __str__(self) -> str:
        arguments = f"quorum={self.quorum}" if self.call == "shrink" else f"min={self.least}, max={self.most}"
        return f"{self.call}({arguments})"


class Regrouping(msgspec.Struct, frozen=True, array_like=True, tag=True):
    context: int
    survivors: tuple[int, ...]
    joiners: tuple[bytes, ...] = ()
    """Their encoded cards."""


class Setback(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """There is no new group, for this reason."""

    kind: Literal["mismatch", "minority", "store", "abandoned"]
    text: str
    ranks: tuple[int, ...] = ()

    def error(self, call: str) -> AiocollError:
        message = f"{call} failed: {printable(self.text)}"
        match self.kind:
            case "mismatch":
                return MismatchError(message)
            case "minority":
                return PeerLostError(message, self.ranks)
            case "store":
                return RendezvousError(message)
            case "abandoned":
                return AbortedError(message, min(self.ranks, default=None))


class Regrouper(Generic[Made]):
    """Runs the `shrink` and `grow` of one context."""

    def __init__(
        self, member: LocalMember, comm: Communicator, executor: Executor, voter: Voter, create: Create[Made]
    ) -> None:
        self._member = member
        self._comm = comm
        self._executor = executor
        self._voter = voter
        self._create = create

    def shrink(self, exclude: Iterable[int], quorum: bool, timeout: Duration | None) -> Operation[Made]:
        excluded, seconds = check_exclusions(exclude, self._comm.size), check_timeout(timeout)
        _read_from(self._comm.channels[rank] for rank in excluded)  # one of them may have been first
        self._comm.agreements.exclude(excluded)
        take_part = partial(self._regroup, Wish("shrink", bool(quorum)), None)
        return self._voter.settle("shrink", _TAG, seconds, take_part)

    def grow(
        self, least: int, most: int | None, store: str | Store | None, timeout: Duration | None
    ) -> Operation[Made]:
        wish, seconds = check_growth(least, most), check_timeout(timeout)
        if store is not None:
            store = resolve(store, 0, 1, environ={}).store
        if self._member.meeting is None:
            raise ValueError("this group met at no store, so nobody can join it; connect it through one")
        return self._voter.settle("grow", _TAG, seconds, partial(self._regroup, wish, store))

    def refuse(self, call: Refused) -> None:
        wish = Wish("shrink" if call.name == "shrink" else "grow", refusal=name_error(call.error))
        self._voter.settle(call.name, _TAG, None, partial(self._regroup, wish, None)).cancel()

    async def _regroup(
        self, wish: Wish, store: str | Store | None, agreement: Agreement, unwanted: asyncio.Event
    ) -> Made:
        meeting = self._member.meeting
        door: Door | None = None

        async def give_up() -> Setback:
            await race(unwanted.wait(), agreement.wait_until_moot())
            return Setback(
                "abandoned", f"rank {self._comm.rank} gave up waiting for joiners", (self._comm.rank,)
            )

        async def recruit() -> Regrouping | Setback:
            nonlocal door
            joiners: list[Card] = []
            try:
                if meeting is not None and wish.most:
                    door = await stack.enter_async_context(meeting.door(store))
                    joiners = await door.gather(wish.least, wish.most, _room_for_cards(self._comm.size))
            except Exception as error:  # a user's store may raise anything, and the others must hear
                return Setback("store", name_error(error).removeprefix(f"{RendezvousError.__name__}: "))
            return await regroup(self._comm, wish, joiners)

        async def decide(votes: Mapping[int, bytes]) -> bytes:
            if obstacle := find_obstacle(votes):
                return encode(obstacle)
            return encode(await (race(recruit(), give_up()) if wish.least else recruit()))

        async with contextlib.AsyncExitStack() as stack:
            decided = await self._voter.outcome(wish.call, agreement, encode(wish), decide)
            outcome = decode_outcome(decided)
            if isinstance(outcome, Setback):
                raise outcome.error(wish.call)
            if self._comm.rank not in outcome.survivors:
                message = f"{wish.call} failed: the others took rank {self._comm.rank} for lost, and went on"
                raise PeerLostError(message, outcome.survivors)
            members = [self._comm.channels[rank].member for rank in outcome.survivors]
            if meeting is not None and outcome.joiners:
                cards = meeting.introduce(outcome.joiners)
                self._member.hosts.update((card.id, card.host) for card in cards)
                members += [card.id for card in cards]
                if door is not None:
                    door.admit(meeting.roster(members))
        self._executor.check_usable()
        made = self._create(outcome.context, members, outcome.survivors + (None,) * len(outcome.joiners))
        comm = made._comm
        for step in 1, -1:  # close the ring again, so that every death has a witness
            self._member.endpoint.require(comm.channels[(comm.rank + step) % comm.size])
        return made


encode = msgspec.msgpack.encode


def decode_outcome(data: bytes) -> Regrouping | Setback:
    outcome: Regrouping | Setback = _decode(data, Regrouping | Setback)
    return outcome


def _decode(data: bytes, kind: Any) -> Any:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except ValueError as error:
        raise TransportError(f"a peer sent a ballot that makes no sense ({error})") from None


def grown_context(members: Sequence[int]) -> int:
    """The id of a context that has just admitted joiners. The last of them has been in no other."""
    return members[-1]


def _room_for_cards(size: int) -> int:
    """The bytes that a note of 64 KiB has left, if its ballot names each rank as survivor and as excluded."""
    return 63 * 1024 - 2 * len(encode(tuple(range(size))))


def check_exclusions(exclude: Any, size: int) -> list[int]:
    ranks = exclude if isinstance(exclude, Iterable) else [exclude]
    return [check_rank(rank, "a rank in exclude", size) for rank in ranks]


def check_growth(least: Any, most: Any) -> Wish:
    try:
        least = operator.index(least)
        most = MOST_JOINERS if most is None else operator.index(most)
    except TypeError:
        raise TypeError(f"min={least!r:.40} must be an int, and max={most!r:.40} an int or None") from None
    if least > MOST_JOINERS:
        raise ValueError(f"min={least} is more than the {MOST_JOINERS} that one call admits; grow twice")
    if not 0 <= least <= most:
        raise ValueError(f"min={least} and max={most} must have 0 <= min <= max")
    return Wish("grow", least=least, most=min(most, MOST_JOINERS))


def find_obstacle(votes: Mapping[int, bytes]) -> Setback | None:
    """A rank whose call was refused, or ranks that wish for different things."""
    wishes: list[tuple[int, Wish]] = [(rank, _decode(vote, Wish)) for rank, vote in sorted(votes.items())]
    for rank, wish in wishes:
        if wish.refusal:
            return Setback("abandoned", f"rank {rank} failed in it with {wish.refusal}", (rank,))
    (first, ours), *others = wishes
    for rank, theirs in others:
        if theirs != ours:
            return Setback("mismatch", f"rank {first} called {ours} but rank {rank} called {theirs}")
    return None


async def regroup(comm: Communicator, wish: Wish, joiners: Sequence["Card"]) -> Regrouping | Setback:
    """The survivors as they are now, unless those who may be alive elsewhere are as many."""
    in_doubt = wish.quorum and 2 * len(comm.departed) >= comm.size
    if wish.quorum and (rivals := await _find_rivals(comm, in_doubt)):
        text = f"{name_ranks(rivals)} excluded this side at the same moment, and may go on without it"
        return Setback("minority", text, rivals)
    silent = await _find_silent(comm) if in_doubt else ()
    survivors = tuple(comm.agreements.survivors())
    if len(survivors) <= len(silent):
        text = (
            f"{name_ranks(silent)} cannot be reached but may be alive, and {name_ranks(survivors)} would be "
            "no majority against that; if you know better, call shrink(quorum=False)"
        )
        return Setback("minority", text, silent)
    context = grown_context([card.id for card in joiners]) if joiners else secrets.randbits(63)
    return Regrouping(context, survivors, tuple(card.encode() for card in joiners))


def _read_from(channels: Iterable[Channel]) -> None:
    for channel in channels:
        if channel.link is not None:
            channel.link.drain()


async def _find_rivals(comm: Communicator, in_doubt: bool) -> tuple[int, ...]:
    """Tell the excluded ranks, and then listen. Of two sides that both do so, at least one hears the other.

    A majority does not wait for ranks that it has no link to. Any other side waits for answers too.
    """
    agreements, wait_until = comm.agreements, comm.endpoint.wait_until
    excluded = [comm.channels[rank] for rank in agreements.excluded]

    def is_told(channel: Channel) -> bool:
        if channel.closed or channel in agreements.conceded:
            return True
        return not in_doubt and (channel.link is None or channel.flushed())

    await wait_until(lambda: all(map(is_told, excluded)), TELLING_TIME)
    _read_from(excluded)
    await wait_until(lambda: not agreements.rivals, TELLING_TIME)
    return tuple(sorted(comm.ranks[channel] for channel in agreements.rivals))


async def _find_silent(comm: Communicator) -> tuple[int, ...]:
    """The ranks that are out of this group, yet may go on as another."""
    endpoint = comm.endpoint
    exited: dict[int, bool] = {}
    while unasked := [rank for rank in _cut_off(comm) if rank not in exited]:
        answers = [endpoint.connector.has_exited(comm.channels[rank].member) for rank in unasked]
        exited.update(zip(unasked, await asyncio.gather(*answers), strict=True))
    return tuple(rank for rank, has_exited in exited.items() if not has_exited)


def _cut_off(comm: Communicator) -> list[int]:
    """The ranks that did not say that they were leaving, and that cannot be told that they are out."""
    return [
        comm.ranks[channel]
        for channel, departure in comm.departed.items()
        if departure.kind != "left"
        and channel not in comm.agreements.conceded
        and (channel.closed or not channel.flushed())
    ]
