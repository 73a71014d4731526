"""`agree`, `shrink` and `grow`: the calls that still work when ranks have died.

Each runs as a task beside its operation. Cancelling the operation only ends the waiting, since the
others may already have counted this rank's vote.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from aiocoll._collectives import regroup as regrouping
from aiocoll._collectives.arguments import check_timeout
from aiocoll._collectives.regroup import Regrouping, Setback, Wish
from aiocoll._context.core import Tag, Timeout
from aiocoll._context.deriving import Deriving
from aiocoll._context.refusals import Refused, refused_by, valid_tag
from aiocoll._engine.operation import Operation, Plan
from aiocoll._settings import resolve
from aiocoll._stores.store import Store
from aiocoll.algorithms import Group
from aiocoll_transports.errors import MismatchError, PeerLostError, RendezvousError
from aiocoll_transports.protocol.faults.agreement import Agreement, Decide
from aiocoll_transports.protocol.matching.ledger import AGREEMENT, COLLECTIVE, encode_tag
from aiocoll_transports.protocol.observe.wording import name_error
from aiocoll_transports.waiting import race

if TYPE_CHECKING:
    from aiocoll._bootstrap.join import Door
    from aiocoll_transports.net.card import Card

_Result = TypeVar("_Result")

_YES, _NO, _OUT_OF_STEP = b"y", b"n", b"?"
_REGROUPING_TAG = AGREEMENT + b"#+0"  # reads as tag 0, but no user's tag is written so


class Recovery(Deriving):
    def _refuse_agree(self, call: Refused) -> None:
        tag = call.argument("tag", 1, default=0)
        if valid_tag(AGREEMENT, tag):
            self._vote(_NO, tag, None).cancel()
        else:  # this rank has skipped a fence too
            for space in AGREEMENT, COLLECTIVE:
                self._scope.refuse_unplaced(space, self._scope.collectives_made)

    def _refuse_regrouping(self, call: Refused) -> None:
        wish = Wish("shrink" if call.name == "shrink" else "grow", refusal=name_error(call.error))
        self._settle(call.name, _REGROUPING_TAG, None, partial(self._regroup, wish, None)).cancel()

    @refused_by(_refuse_agree)
    def agree(self, flag: object = True, tag: Tag = 0, *, timeout: Timeout = None) -> Operation[bool]:
        """Give every survivor the same answer: true only if every member passed a true `flag`.

        It fails this tag's unfinished collectives and lines up their order again, so agree before
        retrying a call that may have failed on some ranks only.
        """
        return self._vote(_YES if flag else _NO, tag, check_timeout(timeout))

    def _vote(self, vote: bytes, tag: Tag, timeout: float | None) -> Operation[bool]:
        self._scope.fence(encode_tag(COLLECTIVE, tag))
        vote += self._scope.mark(AGREEMENT)

        async def decide(votes: Mapping[int, bytes]) -> bytes:
            if len({each[1:] for each in votes.values()}) > 1:
                return _OUT_OF_STEP
            return _YES if [each[:1] for each in votes.values()] == [_YES] * self.size else _NO

        async def take_part(agreement: Agreement, unwanted: asyncio.Event) -> bool:
            outcome = await self._outcome("agree", agreement, vote, decide)
            if outcome == _OUT_OF_STEP:
                raise MismatchError(
                    "agree failed: an earlier agree had a bad tag on some ranks only; shrink() lines them up"
                )
            return outcome == _YES

        return self._settle("agree", encode_tag(AGREEMENT, tag), timeout, take_part)

    @refused_by(_refuse_regrouping)
    def shrink(
        self, exclude: Iterable[int] = (), quorum: bool = True, *, timeout: Timeout = None
    ) -> Operation[Self]:
        """Give a new context of the survivors, in their order, without the ranks in `exclude`.

        Ranks that are unreachable but not known to have exited may be alive. With `quorum`, the
        survivors must outnumber those, or all raise `PeerLostError`, as an excluded rank does.
        """
        excluded, seconds = regrouping.check_exclusions(exclude, self.size), check_timeout(timeout)
        self._scope.agreements.exclude(excluded)
        take_part = partial(self._regroup, Wish("shrink", bool(quorum)), None)
        return self._settle("shrink", _REGROUPING_TAG, seconds, take_part)

    @refused_by(_refuse_regrouping)
    def grow(
        self,
        min: int = 1,
        max: int | None = None,
        store: str | Store | None = None,
        *,
        timeout: Timeout = None,
    ) -> Operation[Self]:
        """Give a new context of the survivors, followed by processes that call `connect(join=True)`.

        Waits until `min` of those are there, and admits up to `max`. They are found through `store`,
        by default the one at which the group met.
        """
        wish, seconds = regrouping.check_growth(min, max), check_timeout(timeout)
        if store is not None:
            store = resolve(store, 0, 1, environ={}).store
        if self._member.meeting is None:
            raise ValueError("this group met at no store, so nobody can join it; connect it through one")
        return self._settle("grow", _REGROUPING_TAG, seconds, partial(self._regroup, wish, store))

    async def _regroup(
        self, wish: Wish, store: str | Store | None, agreement: Agreement, unwanted: asyncio.Event
    ) -> Self:
        meeting = self._member.meeting
        door: Door | None = None

        async def give_up() -> Setback:
            await race(unwanted.wait(), agreement.wait_until_moot())
            return Setback("abandoned", f"rank {self.rank} gave up waiting for joiners", (self.rank,))

        async def recruit() -> Regrouping | Setback:
            nonlocal door
            joiners: list[Card] = []
            try:
                if meeting is not None and wish.most:
                    door = await stack.enter_async_context(meeting.door(store))
                    joiners = await door.gather(wish.least, wish.most)
            except Exception as error:  # a user's store may raise anything, and the others must hear
                return Setback("store", name_error(error).removeprefix(f"{RendezvousError.__name__}: "))
            return await regrouping.regroup(self._scope, wish, joiners)

        async def decide(votes: Mapping[int, bytes]) -> bytes:
            if obstacle := regrouping.find_obstacle(votes):
                return regrouping.encode(obstacle)
            return regrouping.encode(await (race(recruit(), give_up()) if wish.least else recruit()))

        async with contextlib.AsyncExitStack() as stack:
            decided = await self._outcome(wish.call, agreement, regrouping.encode(wish), decide)
            outcome = regrouping.decode_outcome(decided)
            if isinstance(outcome, Setback):
                raise outcome.error(wish.call)
            if self.rank not in outcome.survivors:
                message = f"{wish.call} failed: the others took rank {self.rank} for lost, and went on"
                raise PeerLostError(message, outcome.survivors)
            members = [self._scope.channels[rank].member for rank in outcome.survivors]
            if meeting is not None and outcome.joiners:
                cards = meeting.introduce(outcome.joiners)
                self._member.hosts.update((card.id, card.host) for card in cards)
                members += [card.id for card in cards]
                if door is not None:
                    door.admit(meeting.roster(members))
        self._starter.check_usable()
        made = self._create(self._member, outcome.context, members)
        made._parent_ranks = outcome.survivors + (None,) * len(outcome.joiners)
        for step in 1, -1:  # close the ring again, so that every death has a witness
            self._member.endpoint.require(made._scope.channels[(made.rank + step) % made.size])
        return made

    async def _outcome(self, call: str, agreement: Agreement, vote: bytes, decide: Decide) -> bytes:
        outcome = await agreement.run(vote, decide)
        self._starter.check_usable()
        if outcome is None:
            others = (rank for rank in range(self.size) if rank != self.rank)
            raise PeerLostError(
                f"{call} failed: rank {self.rank} has been excluded from this context", others
            )
        return outcome

    def _settle(
        self,
        call: str,
        tag: bytes,
        timeout: float | None,
        take_part: Callable[[Agreement, asyncio.Event], Coroutine[Any, Any, _Result]],
    ) -> Operation[_Result]:
        """Start `take_part` in the tag's next agreement. Its event is set if nobody waits any more."""
        scope = self._scope
        unwanted = asyncio.Event()
        agreement = scope.agreements.open(tag, scope.lane(tag).next_sequence)
        task = self._settling_task(take_part(agreement, unwanted))

        async def wait(group: Group) -> _Result:
            await group._wait_for(task)
            return task.result()

        def discard() -> None:
            unwanted.set()
            task.add_done_callback(_drop_result)

        return self._starter.start(tag, timeout, Plan(call, wait, discard=discard))

    def _settling_task(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        # Not create_task: under an eager task factory the work would start before its call.
        task = asyncio.Task(work, loop=self._scope.reactor.loop, name="aiocoll agreement")
        self._settling.add(task)
        task.add_done_callback(self._settling.discard)
        return task

    @cached_property
    def _settling(self) -> set[asyncio.Task[Any]]:
        return set()

    async def _close(self, story: str, patience: float) -> None:
        await super()._close(story, patience)
        if self._settling and not self._member.endpoint.forked:
            for task in self._settling:
                task.cancel()
            await asyncio.wait(self._settling)


def _drop_result(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and task.exception() is None and isinstance(made := task.result(), Deriving):
        made._abandon()
