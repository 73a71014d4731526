"""Calls that make a context from another.

A rank opens its side of the new context before the barrier that ends the call, and closes it if the
call fails. So whoever holds the new context knows that every member either has it or will say it has left.
"""

import hashlib
import operator
import reprlib
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

from aiocoll._collectives.arguments import check_rank
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.ragged import allgather_numbers
from aiocoll._engine.operation import Plan
from aiocoll.algorithms import Group

_NO_COLOR = -1


class Derived(Protocol):
    def _abandon(self) -> None: ...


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
) -> Plan:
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

    return Plan(planner.signature(*call, algorithm=barrier.name), run, discard=discard)


def subgroup(planner: Planner, members: str, algorithm: object, made: Derived) -> Plan:
    """The first call of the new context, whose `planner` this is."""
    barrier = planner.choose("barrier", algorithm, 0)
    signature = planner.signature("subgroup", members, algorithm=barrier.name)
    return Plan(signature, barrier.run, result=made, discard=made._abandon)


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
