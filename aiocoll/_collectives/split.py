"""Calls that make a context from another.

A rank opens its side of the new context before the barrier that ends the call, and closes it if the
call fails. So whoever holds the new context knows that every member either has it or will say it has left.
"""

import hashlib
import operator
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from aiocoll._collectives.arguments import check_rank, check_timeout
from aiocoll._collectives.gather import allgather_numbers
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.refusals import Refused, valid_tag
from aiocoll._collectives.sweep import Sweeper
from aiocoll._engine.operation import Operation
from aiocoll._engine.plans import Invocation
from aiocoll._member import LocalMember
from aiocoll._settings import Duration
from aiocoll.algorithms import Group
from aiocoll_transports.protocol.communicator import Communicator
from aiocoll_transports.protocol.matching.ledger import COLLECTIVE, DEFAULT_TAG, encode_tag
from aiocoll_transports.protocol.matching.unplaced import SUBGROUP

_NO_COLOR = -1


class Derived(Protocol):
    """What these calls need of `Context`, which lies above them."""

    _comm: Communicator
    _sweeper: Sweeper
    _collective: Callable[..., Operation[Any]]

    def _abandon(self) -> None: ...


Made = TypeVar("Made", bound=Derived)
# Opens this rank's side of a context, given its id, its members' ids and their ranks in the parent.
Create: TypeAlias = Callable[[int, Sequence[int], tuple[int | None, ...]], Made]


class Splitter(Generic[Made]):
    """Makes the contexts that `split` and `subgroup` derive from one parent, and their ids."""

    def __init__(
        self, member: LocalMember, comm: Communicator, planner: Planner, create: Create[Made]
    ) -> None:
        self._member = member
        self._comm = comm
        self._planner = planner
        self._create = create
        self._ids_given: Counter[int] = Counter()
        self._venues: dict[tuple[int, ...], Made] = {}

    def subgroup(
        self, ranks: Iterable[int], tag: int | str, timeout: Duration | None, algorithm: str
    ) -> Operation[Made]:
        members = check_members(ranks, self._comm.rank, self._comm.size)
        is_tagged, seconds = encode_tag(COLLECTIVE, tag) != DEFAULT_TAG, check_timeout(timeout)
        self._planner.choose("barrier", algorithm, 0)  # refuses a bad one before anything is made
        # Sorted, so that members who disagree on the order meet, and find that out.
        ascending = tuple(sorted(members))
        operand = f"{list(members)}{self._comm.mark(SUBGROUP).decode()}"
        if is_tagged:

            def derive(context_id: int, _: Sequence[int]) -> Made:
                return self.derive(digest(context_id, ascending), members)

            args = 0, None, algorithm, self.fresh_id("venue"), derive, ("subgroup", operand)
            return self._venue(ascending)._collective(split, tag, seconds, *args)
        made = self.derive(self.fresh_id("subgroup", list(ascending)), members)
        try:
            return made._collective(subgroup, 0, seconds, operand, algorithm, made)
        except BaseException:
            made._abandon()
            raise

    def refuse_subgroup(self, call: Refused) -> None:
        ranks = readable_members(call.argument("ranks", 0), self._comm.size)
        tag = valid_tag(COLLECTIVE, call.argument("tag", default=0))
        if ranks is not None and self._comm.rank not in ranks:
            return  # nobody waits for this rank
        if ranks is None or tag is None:
            self._comm.refuse_unplaced(SUBGROUP, 0)
        elif tag != DEFAULT_TAG:
            self._venue(ranks)._comm.refuse(tag, call.name, call.error)
        else:
            made = self.derive(self.fresh_id("subgroup", list(ranks)), ranks)
            made._comm.refuse(tag, call.name, call.error)
            made._abandon()

    def derive(self, context_id: int, parent_ranks: Sequence[int]) -> Made:
        """Open this rank's side of a context of `parent_ranks`. Its id is never used again in the job."""
        channels = self._comm.channels
        return self._create(context_id, [channels[rank].member for rank in parent_ranks], tuple(parent_ranks))

    def fresh_id(self, *purpose: object) -> int:
        """A new context id, the same on ranks that have asked equally often for this `purpose`."""
        series = digest(self._comm.context, *purpose)
        self._ids_given[series] += 1
        return digest(series, self._ids_given[series])

    def abort_venues(self, story: str) -> None:
        for venue in self._venues.values():
            self._member.abort(venue._comm, story)

    async def wait_closed(self) -> None:
        for venue in self._venues.values():
            await venue._sweeper.wait_closed()

    def _venue(self, ranks: tuple[int, ...]) -> Made:
        """The hidden context that tagged subgroups split. It forgets old tags, which counters could not."""
        if ranks not in self._venues:
            self._venues[ranks] = self.derive(digest(self._comm.context, "venue", ranks), ranks)
        return self._venues[ranks]


def digest(*parts: object) -> int:
    """63 bits that are the same in every process, for parts made of ints, strs and bytes."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest(), "little") >> 1


def split(
    planner: Planner,
    color: Any,
    key: Any,
    algorithm: object,
    fresh: int,
    derive: Callable[[int, Sequence[int]], Derived],
    call: Sequence[str] = ("split",),
) -> Invocation:
    """`fresh` is a number that this member has never given before. `call` is a name and its operands."""
    shade = _check_color(color)
    place = planner.rank if key is None else _check_key(key)
    barrier = planner.choose("barrier", algorithm, 0)
    made: list[Derived] = []

    async def run(group: Group) -> Derived | None:
        shades, places, numbers = (await allgather_numbers(group, planner, shade, place, fresh)).T.tolist()
        if shade != _NO_COLOR:
            ranks = sorted(
                (rank for rank in range(group.size) if shades[rank] == shade), key=places.__getitem__
            )
            made.append(derive(digest("split", shade, numbers), ranks))
        await barrier.run(group)
        return made[0] if made else None

    def discard() -> None:
        for context in made:
            context._abandon()

    return Invocation(planner.signature(*call, algorithm=barrier.name), run, discard=discard)


def subgroup(planner: Planner, members: str, algorithm: object, made: Derived) -> Invocation:
    """The first call of the new context, whose `planner` this is."""
    barrier = planner.choose("barrier", algorithm, 0)
    signature = planner.signature("subgroup", members, algorithm=barrier.name)
    return Invocation(signature, barrier.run, result=made, discard=made._abandon)


def check_members(ranks: Any, rank: int, size: int) -> tuple[int, ...]:
    try:
        listed = sorted(ranks) if isinstance(ranks, set | frozenset) else list(islice(ranks, size + 1))
    except TypeError:
        raise TypeError(
            f"ranks={reprlib.repr(ranks)} is not a list of ranks; give one such as [0, 2]"
        ) from None
    members = tuple(check_rank(member, f"ranks[{index}]", size) for index, member in enumerate(listed))
    if len(set(members)) < len(members):
        raise ValueError(f"ranks={reprlib.repr(listed)} names a rank twice; name each once")
    if rank not in members:
        raise ValueError(f"ranks={reprlib.repr(listed)} lacks this rank, {rank}; only members call subgroup")
    return members


def readable_members(ranks: Any, size: int) -> tuple[int, ...] | None:
    """The ranks that a refused call of `subgroup` named, in ascending order; None if nobody can tell."""
    if isinstance(ranks, Iterator):  # the call has used it up
        return None
    try:
        return tuple(sorted({check_rank(rank, "rank", size) for rank in islice(ranks, 2 * size)}))
    except Exception:
        return None


def _check_color(color: Any) -> int:
    if color is None:
        return _NO_COLOR
    if isinstance(color, str):
        return digest(str.__str__(color))
    try:
        return digest(operator.index(color))
    except TypeError:
        raise TypeError(
            f"color={color!r:.80} is neither an int nor a str; give one, or None for no group"
        ) from None


def _check_key(key: Any) -> int:
    try:
        place = operator.index(key)
    except TypeError:
        raise TypeError(
            f"key={key!r:.80} is not an int; give one, or None to keep the ranks' order"
        ) from None
    if not -(2**63) <= place < 2**63:
        raise ValueError(f"key={reprlib.repr(place)} does not fit 64 bits; give a smaller one")
    return place
