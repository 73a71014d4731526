"""Recursive halving and doubling, for any number of ranks by binary blocks.

The ranks form teams (the "binary blocks") whose sizes are the powers of two in P: 13 = 8 + 4 + 1.
Each team reduces on its own, by halving, until a member holds one part. From the smallest team up,
each then adds its parts to those of the next, so the largest ends with the result. Doubling is the
same journey backwards.

`edges` are the offsets at which the largest team's parts begin, and the last one ends. A member of
a smaller team holds several of those in a row.
"""

from bisect import bisect
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from aiocoll._engine.group import Group
from aiocoll.algorithms._blocks import block_size, reduce_abreast, share_size
from aiocoll_transports.devices.span import Span


async def allreduce(group: Group, buf: Span) -> None:
    """2 lg P steps, 2S(P−1)/P bytes."""
    route, parts = _route(group.rank, group.size), _largest_team(group.size)

    async def allreduce_block(block: Span) -> None:
        edges = [len(block) * part // parts for part in range(parts + 1)]
        await _halve(group, route, block, edges)
        await _double(group, route, block, edges)

    await group.pipeline(buf.segments(block_size(group)), allreduce_block, adaptive=True)


async def reduce_scatter(group: Group, src: Span, counts: Sequence[int], dst: Span) -> None:
    """lg P steps, S(P−1)/P bytes. Where P is no power of two, the largest team deals out the pieces last."""
    await reduce_abreast(group, src, counts, dst, _reduce_pieces, share_size(group))


async def _reduce_pieces(group: Group, pieces: list[Span], dst: Span) -> None:
    rank, size, parts = group.rank, group.size, _largest_team(group.size)
    lengths = [len(piece) for piece in pieces]
    starts = [0, *accumulate(lengths)]
    block = group.scratch(dst, starts[-1])
    packed = block.cut(lengths)
    for copy, piece in zip(packed, pieces, strict=True):
        await group.local(copy, piece)

    firsts = [size * part // parts for part in range(parts + 1)]  # a part is the pieces of one or two ranks
    await _halve(group, _route(rank, size), block, [starts[first] for first in firsts])

    owners = range(firsts[rank], firsts[rank + 1]) if rank < parts else ()
    holder = bisect(firsts, rank) - 1
    sends = [group.send(owner, packed[owner]) for owner in owners if owner != rank]
    await (group.local(dst, packed[rank]) if holder == rank else group.recv(holder, dst))
    for sent in sends:
        await sent


class _Leg(NamedTuple):
    """A peer, and the run of parts that passes between it and this rank."""

    peer: int
    start: int
    stop: int

    def of(self, block: Span, edges: list[int]) -> Span:
        return block[edges[self.start] : edges[self.stop]]


class _Itinerary(NamedTuple):
    halvings: list[tuple[_Leg, _Leg]]
    """For each step within the team, the half that is given away and the half that is kept."""
    smaller: _Leg | None
    larger: list[_Leg]


async def _halve(group: Group, route: _Itinerary, block: Span, edges: list[int]) -> None:
    """Leave each member of the largest team with the reduction of its part. The rest is spoiled."""
    for given, kept in route.halvings:
        half = kept.of(block, edges)
        await group.exchange(given.peer, given.of(block, edges), kept.peer, half, half)
    if route.smaller is not None:
        part = route.smaller.of(block, edges)
        await group.recv(route.smaller.peer, part, part)
    for sent in [group.send(leg.peer, leg.of(block, edges)) for leg in route.larger]:
        await sent


async def _double(group: Group, route: _Itinerary, block: Span, edges: list[int]) -> None:
    """Give every rank the parts that the largest team holds."""
    for received in [group.recv(leg.peer, leg.of(block, edges)) for leg in route.larger]:
        await received
    if route.smaller is not None:
        await group.send(route.smaller.peer, route.smaller.of(block, edges))
    for given, kept in reversed(route.halvings):
        await group.exchange(kept.peer, kept.of(block, edges), given.peer, given.of(block, edges))


def _largest_team(ranks: int) -> int:
    return 1 << ranks.bit_length() >> 1


@lru_cache(maxsize=256)
def _route(rank: int, size: int) -> _Itinerary:
    first, larger_team, team = 0, 0, _largest_team(size)
    while rank >= first + team:
        first, larger_team, team = first + team, team, _largest_team(size - first - team)
    smaller_team = _largest_team(size - first - team)
    place, start, stop = rank - first, 0, _largest_team(size)

    halvings = []
    distance = team // 2
    while distance:
        peer, middle = first + (place ^ distance), (start + stop) // 2
        lower, upper = _Leg(peer, start, middle), _Leg(peer, middle, stop)
        given, kept = (lower, upper) if place & distance else (upper, lower)
        halvings.append((given, kept))
        start, stop, distance = kept.start, kept.stop, distance // 2

    smaller = _Leg(first + team + place * smaller_team // team, start, stop) if smaller_team else None
    larger = []
    if larger_team:
        width = _largest_team(size) // larger_team
        larger = [_Leg(first - larger_team + at // width, at, at + width) for at in range(start, stop, width)]
    return _Itinerary(halvings, smaller, larger)
