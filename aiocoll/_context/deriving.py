"""New contexts on the links of an old one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Self

from aiocoll._collectives import split as deriving
from aiocoll._collectives.arguments import check_timeout
from aiocoll._context.core import Core, Tag, Timeout, collective
from aiocoll._context.refusals import Refused, refused_by, valid_tag
from aiocoll._engine.operation import Operation
from aiocoll_transports.protocol.matching.ledger import COLLECTIVE, DEFAULT_TAG, encode_tag
from aiocoll_transports.protocol.matching.unplaced import SUBGROUP


class Deriving(Core):
    _parent_ranks: tuple[int | None, ...] | None = None

    @property
    def parent_ranks(self) -> tuple[int | None, ...] | None:
        """Each member's rank in the context that this one was made from, None for one that joined.

        None in all if this context came from `connect`.
        """
        return self._parent_ranks

    @collective
    def split(
        self,
        color: int | str | None,
        key: int | None = None,
        *,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Self | None]:
        """Give a new context of the ranks that passed this `color`, ordered by `key` and then by rank.

        Every rank calls; one that passes None gets None. The new context is closed on its own.
        If the call is cancelled, members that have the context already see this rank leave it.
        """
        return self._collective(
            deriving.split, tag, timeout, color, key, algorithm, self._fresh_id("split"), self._derive
        )

    def _refuse_subgroup(self, call: Refused) -> None:
        ranks = deriving.readable_members(call.argument("ranks", 0), self.size)
        tag = valid_tag(COLLECTIVE, call.argument("tag", default=0))
        if ranks is not None and self.rank not in ranks:
            return  # nobody waits for this rank
        if ranks is None or tag is None:
            self._scope.refuse_unplaced(SUBGROUP, 0)
        elif tag != DEFAULT_TAG:
            self._venue(ranks)._scope.refuse(tag, call.name, call.error)
        else:
            made = self._derive(self._fresh_id("subgroup", list(ranks)), ranks)
            made._scope.refuse(tag, call.name, call.error)
            made._abandon()

    @refused_by(_refuse_subgroup)
    def subgroup(
        self, ranks: Iterable[int], *, tag: Tag = 0, timeout: Timeout = None, algorithm: str = "auto"
    ) -> Operation[Self]:
        """Give a new context of `ranks`, numbered in that order. Only they call, each with the same list.

        Calls for the same ranks and tag pair up in order, apart from this context's other calls.
        """
        members = deriving.check_members(ranks, self.rank, self.size)
        is_tagged, seconds = encode_tag(COLLECTIVE, tag) != DEFAULT_TAG, check_timeout(timeout)
        self._planner.choose("barrier", algorithm, 0)  # refuses a bad one before anything is made
        # Sorted, so that members who disagree on the order meet, and find that out.
        ascending = tuple(sorted(members))
        operand = f"{list(members)}{self._scope.mark(SUBGROUP).decode()}"
        if is_tagged:

            def derive(context_id: int, _: Sequence[int]) -> "Deriving":
                return self._derive(deriving.digest(context_id, ascending), members)

            args = 0, None, algorithm, self._fresh_id("venue"), derive, ("subgroup", operand)
            return self._venue(ascending)._collective(deriving.split, tag, seconds, *args)
        made = self._derive(self._fresh_id("subgroup", list(ascending)), members)
        try:
            return made._collective(deriving.subgroup, 0, seconds, operand, algorithm, made)
        except BaseException:
            made._abandon()
            raise

    def _venue(self, ranks: tuple[int, ...]) -> Self:
        """The hidden context that tagged subgroups split. It forgets old tags, which counters could not."""
        if ranks not in self._venues:
            self._venues[ranks] = self._derive(deriving.digest(self._scope.context, "venue", ranks), ranks)
        return self._venues[ranks]

    def _derive(self, context_id: int, parent_ranks: Sequence[int]) -> Self:
        """Open this rank's side of a context of `parent_ranks`. Its id is never used again in the job."""
        channels = self._scope.channels
        made = self._create(self._member, context_id, [channels[rank].member for rank in parent_ranks])
        made._parent_ranks = tuple(parent_ranks)
        return made

    def _abandon(self) -> None:
        """Close a context that its caller never got."""
        self._member.abort(self._scope, "gave up the call that made this context")

    def _fresh_id(self, *purpose: object) -> int:
        """A new context id, the same on ranks that have asked equally often for this `purpose`."""
        series = deriving.digest(self._scope.context, *purpose)
        self._ids_given[series] += 1
        return deriving.digest(series, self._ids_given[series])

    @cached_property
    def _ids_given(self) -> Counter[int]:
        return Counter()

    @cached_property
    def _venues(self) -> dict[tuple[int, ...], Self]:
        return {}

    def abort(self) -> None:
        for venue in self._venues.values():
            venue.abort()
        super().abort()

    async def _close(self, story: str, patience: float) -> None:
        for venue in self._venues.values():
            self._member.abort(venue._scope, story)
        await super()._close(story, patience)
        for venue in self._venues.values():
            await venue._sweeper.wait_closed()
