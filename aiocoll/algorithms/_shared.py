"""Algorithms for the ranks of one host. Each publishes a buffer once, and all that need it read it there.

A rank deals with each of its sources in turn, so many ranks go in two levels: see `levels`.
"""

from collections.abc import Awaitable, Sequence
from functools import partial
from itertools import accumulate

from aiocoll._engine.group import Group
from aiocoll.algorithms import _direct
from aiocoll.algorithms._barrier import NOTHING
from aiocoll.algorithms._blocks import abreast, block_size, share_size
from aiocoll.algorithms._topology import Level, levels
from aiocoll_transports.devices.span import Span

ONE_SHOT_BYTES = 32 * 1024
# Scratch has places of one of these sizes, so that one recording serves all lengths that need no other.
PLACE_BYTES = 512, 8 * 1024, ONE_SHOT_BYTES
# Up to so many ranks there is one level. Two would send fewer messages, but take a step and a copy more.
FEW_FOR_SMALL, FEW_FOR_LARGE = 8, 16
CHUNKS_PER_BLOCK = 4
BYTES_IN_FLIGHT = 2 * 1024 * 1024


async def barrier(group: Group) -> None:
    """1 step for each level."""
    for level in levels(group.size, group.rank, FEW_FOR_SMALL):
        await _trade(group, level, [NOTHING] * len(level.sources))


async def allreduce_one_shot(group: Group, buf: Span) -> None:
    """1 step for each level, in which a rank publishes S bytes. Every rank reduces all, in the same order."""
    most = min(ONE_SHOT_BYTES, group.chunk_size)
    if buf.nbytes > most and len(buf) > 1:
        await group.pipeline(buf.segments(most), partial(allreduce_one_shot, group))
    elif group.size == 2:
        await group.exchange(1 - group.rank, buf, 1 - group.rank, buf, buf)
    elif group.size > 2 and buf.nbytes:
        room = max(
            1, min(each for each in (*PLACE_BYTES, most) if each >= min(buf.nbytes, most)) // buf.itemsize
        )
        for level in levels(group.size, group.rank, FEW_FOR_SMALL):
            places = group.scratch(buf, room * len(level.sources)).split(len(level.sources))
            total, *operands = everyones = [
                buf if source == group.rank else place[: len(buf)]
                for source, place in zip(level.sources, places, strict=True)
            ]
            await _trade(group, level, everyones)
            for operand in operands:
                await group.local(buf if operand is operands[-1] else total, total, operand)
    else:
        await barrier(group)


async def allreduce_two_shot(group: Group, buf: Span) -> None:
    """2 steps for each level; a rank publishes S bytes. Each reduces a slice of a block, and all read it."""
    # One small block at a time stays in cache between its two steps, even if ranks share a processor.
    blocks = buf.segments(CHUNKS_PER_BLOCK * group.chunk_size)
    await group.pipeline(blocks, partial(allreduce_block, group), depth=1)


async def allreduce_block(group: Group, block: Span) -> None:
    counts = [len(piece) for piece in block.split(group.size)]
    await reduce_slices(group, block, counts)
    await gather_slices(group, block, counts)


async def reduce_slices(group: Group, block: Span, counts: Sequence[int]) -> None:
    """Reduce each slice of `block` in place on the rank whose number it has, spoiling the other slices."""
    for level in reversed(levels(group.size, group.rank, FEW_FOR_LARGE)):
        runs = _runs(block, counts, level)
        await _collect(group, level, runs, runs[level.own])


async def gather_slices(group: Group, block: Span, counts: Sequence[int]) -> None:
    """Fill each slice of `block` from the rank whose number it has."""
    for level in levels(group.size, group.rank, FEW_FOR_LARGE):
        await _trade(group, level, _runs(block, counts, level))


async def allgather(group: Group, src: Span, counts: Sequence[int], dst: Span) -> None:
    """1 step for each level. A rank publishes its S bytes, and in a second level those of its team."""
    is_small = dst.nbytes <= group.chunk_size
    team, *across = levels(group.size, group.rank, FEW_FOR_SMALL if is_small else group.size)
    pieces = _runs(dst, counts, team)

    async def gather(spans: list[Span]) -> None:
        *pieces, own = spans
        posted = _post_trade(group, team, own, pieces)
        await group.local(pieces[team.own], own)
        await _all(posted)

    spans = [*pieces, src]
    await (gather(spans) if group.size <= 2 else abreast(group, spans, gather, group.chunk_size))
    for level in across:
        await _trade(group, level, _runs(dst, counts, level))


async def reduce_scatter(group: Group, src: Span, counts: Sequence[int], dst: Span) -> None:
    """1 step for each level, S(P−1)/P bytes in all."""
    team, *across = levels(
        group.size, group.rank, FEW_FOR_SMALL if src.nbytes <= block_size(group) else group.size
    )
    pieces = _runs(src, counts, team)
    for level in across:
        runs = _runs(src, counts, level)
        total = group.scratch(runs[level.own])
        await _collect(group, level, runs, total)
        pieces = total.cut([len(piece) for piece in pieces])
    reduce_segments = partial(_reduce_segments, group, team)
    await (
        reduce_segments([*pieces, dst])
        if across
        else abreast(group, [*pieces, dst], reduce_segments, share_size(group))
    )


async def broadcast(group: Group, buf: Span, root: int) -> None:
    """1 step for each level. The root publishes S bytes, and in a second level so does one of each team."""
    # Segments let several readers share one copy. A single reader is better served by one long message.
    if buf.nbytes > group.chunk_size and len(buf) > 1 and group.size > 2:
        await group.pipeline(buf, partial(broadcast, group, root=root))
        return
    parent, children = _tree(group, root)
    if parent is not None:
        await group.recv(parent, buf)
    if children:
        await group.multicast(children, buf)


async def reduce(group: Group, src: Span, dst: Span | None, root: int) -> None:
    """A small buffer goes to the root in 1 step for each level. Of a large one, each rank reduces a slice."""

    async def reduce_whole(spans: list[Span]) -> None:
        parent, children = _tree(group, root)
        total, result = spans[0], spans[-1]
        if dst is None and children:
            result = group.scratch(total)
        for child in children:
            await group.recv(child, result, total)
            total = result
        await (group.local(result, total) if parent is None else group.send(parent, total))

    async def reduce_in_slices(spans: list[Span]) -> None:
        slices = spans[-1].split(group.size)
        own = slices[root] if dst is not None else group.scratch(slices[group.rank])
        await reduce_scatter(group, spans[0], [len(piece) for piece in slices], own)
        await _direct.gather(group, own, None if dst is None else slices, root)

    spans = [src] if dst is None else [src, dst]
    if group.size <= 2 or src.nbytes <= min(ONE_SHOT_BYTES, group.chunk_size):
        await abreast(group, spans, reduce_whole, group.chunk_size)
    else:
        await abreast(group, spans, reduce_in_slices, block_size(group))


async def alltoall(group: Group, outgoing: Sequence[Span], incoming: Sequence[Span]) -> None:
    """S(P−1)/P bytes, in 1 step if they fit a rank's cells, and else to as many ranks at a time as do."""
    posted: list[Awaitable[None]] = []
    nbytes = 0
    for distance in range(1, group.size):
        if nbytes >= BYTES_IN_FLIGHT:
            await _all(posted)
            posted, nbytes = [], 0
        posted.append(_direct.swap(group, outgoing, incoming, distance))
        nbytes += outgoing[(group.rank + distance) % group.size].nbytes
    await group.local(incoming[group.rank], outgoing[group.rank])
    await _all(posted)


def _runs(buf: Span, counts: Sequence[int], level: Level) -> list[Span]:
    """For each source, the pieces of the ranks that it stands for."""
    edges = [0, *accumulate(counts)]
    return [buf[edges[ranks.start] : edges[ranks.stop]] for ranks in level.stand_for]


def _post_trade(group: Group, level: Level, own: Span, places: Sequence[Span]) -> list[Awaitable[None]]:
    """Publish `own` to the readers, and read each source's into its place."""
    others = [
        (source, place) for source, place in zip(level.sources, places, strict=True) if source != group.rank
    ]
    if len(others) == len(level.readers) == 1:
        return [group.exchange(level.readers[0], own, *others[0])]
    return [group.multicast(level.readers, own), *(group.recv(*other) for other in others)]


async def _trade(group: Group, level: Level, places: Sequence[Span]) -> None:
    await _all(_post_trade(group, level, places[level.own], places))


async def _collect(group: Group, level: Level, runs: Sequence[Span], dst: Span) -> None:
    """A trade in reverse: hand each source its run, and reduce into `dst` what the readers hand over."""
    count, total = len(runs), runs[level.own]
    turns = [(level.own + step) % count for step in range(1, count)]
    sends = [group.send(level.sources[turn], runs[turn]) for turn in turns]
    # One receive at a time: the order of the operands must not depend on who is quickest.
    for reader in reversed(level.readers):
        await group.recv(reader, dst, total)
        total = dst
    await group.local(dst, total)
    await _all(sends)


async def _reduce_segments(group: Group, level: Level, spans: list[Span]) -> None:
    await _collect(group, level, spans[:-1], spans[-1])


def _tree(group: Group, root: int) -> tuple[int | None, list[int]]:
    """This rank's parent and children. With the root as rank 0, the first of each team serves the rest."""
    size, place = group.size, (group.rank - root) % group.size
    team, *across = levels(size, place, FEW_FOR_LARGE)
    if team.own:
        return (team.sources[0] + root) % size, []
    children = [*(across[0].sources[1:] if across and not place else ()), *team.readers]
    return root if place else None, [(child + root) % size for child in children]


async def _all(posted: Sequence[Awaitable[None]]) -> None:
    for work in posted:
        await work
