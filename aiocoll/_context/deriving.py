"""New contexts on the links of an old one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Self

from aiocoll._calls import deriving
from aiocoll._context.core import Core, Tag, Timeout
from aiocoll._operation import Operation
from aiocoll_transports.protocol.ledger import COLLECTIVE, encode_tag

_DEFAULT_TAG = encode_tag(COLLECTIVE, 0)


class Deriving(Core):
    _parent_ranks: tuple[int | None, ...] | None = None

    @property
    def parent_ranks(self) -> tuple[int | None, ...] | None:
        """Each member's rank in the context that this one was made from, None for one that joined.

        None in all if this context came from `connect`.
        """
        return self._parent_ranks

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

    def subgroup(
        self, ranks: Iterable[int], *, tag: Tag = 0, timeout: Timeout = None, algorithm: str = "auto"
    ) -> Operation[Self]:
        """Give a new context of `ranks`, numbered in that order. Only they call, each with the same list.

        Calls for the same ranks and tag pair up in order, apart from this context's other calls.
        """
        self._starter.check_usable()
        members = deriving.check_members(ranks, self.rank, self.size)
        if encode_tag(COLLECTIVE, tag) != _DEFAULT_TAG:
            return self._tagged_subgroup(members, tag, timeout, algorithm)
        # Sorted, so that members who disagree on the order meet, and find that out.
        made = self._derive(self._fresh_id("subgroup", sorted(members)), members)
        try:
            return made._collective(deriving.subgroup, 0, timeout, members, algorithm, made)
        except BaseException:
            made._abandon()
            raise

    def _tagged_subgroup(
        self, members: tuple[int, ...], tag: Tag, timeout: Timeout, algorithm: str
    ) -> Operation[Self]:
        """Split a hidden context of these ranks: it forgets old tags, which a counter for each cannot."""
        ranks = tuple(sorted(members))
        if ranks not in self._venues:
            self._venues[ranks] = self._derive(deriving.digest(self._scope.context, "venue", ranks), ranks)

        def derive(context_id: int, _: Sequence[int]) -> "Deriving":
            return self._derive(deriving.digest(context_id, ranks), members)

        args = 0, None, algorithm, self._fresh_id("venue"), derive, ("subgroup", str(list(members)))
        return self._venues[ranks]._collective(deriving.split, tag, timeout, *args)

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
