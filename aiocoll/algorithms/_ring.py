"""Algorithms in which each rank sends only to the next one of a ring, which enters each host once."""

from collections.abc import Sequence
from functools import partial

from aiocoll._engine.group import Group
from aiocoll.algorithms._blocks import gather_abreast, reduce_abreast, share_size
from aiocoll.algorithms._topology import tour
from aiocoll_transports.devices.span import Span


async def allreduce(group: Group, buf: Span) -> None:
    """P−1 steps, (P−1)·S bytes. Whole buffers go round.

    Reducing them as they come would give each rank an order, and so a rounding, of its own.
    They are kept instead, and reduced in the order of the ranks.
    """

    async def allreduce_segment(segment: Span) -> None:
        everyones = group.scratch(segment, len(segment) * group.size).split(group.size)
        await group.local(everyones[group.rank], segment)
        await allgather_pieces(group, everyones)
        await group.local(segment, everyones[0])
        for operand in everyones[1:]:
            await group.local(segment, segment, operand)

    await group.pipeline(buf.segments(share_size(group)), allreduce_segment, adaptive=True)


async def allreduce_chunked(group: Group, buf: Span) -> None:
    """2(P−1) steps, 2S(P−1)/P bytes: the least that an allreduce can send."""
    await group.pipeline(
        buf.segments(group.chunk_size * group.size), partial(allreduce_block, group), adaptive=True
    )


async def reduce_scatter(group: Group, src: Span, counts: Sequence[int], dst: Span) -> None:
    """P−1 steps, S(P−1)/P bytes. Each piece goes round once, and ends with its owner."""
    await reduce_abreast(group, src, counts, dst, reduce_pieces, group.chunk_size)


async def allgather(group: Group, src: Span, counts: Sequence[int], dst: Span) -> None:
    """P−1 steps, (P−1)·S bytes. Each piece goes round once, starting from its owner."""
    await gather_abreast(group, src, counts, dst, allgather_pieces)


async def allreduce_block(group: Group, block: Span) -> None:
    pieces = block.split(group.size)
    await reduce_pieces(group, pieces)
    await allgather_pieces(group, pieces)


async def reduce_pieces(group: Group, pieces: list[Span], dst: Span | None = None) -> None:
    """Reduce everyone's `pieces[rank]` into `dst`; with none, in place, spoiling the other pieces."""
    rank, size = group.rank, group.size
    if size == 1 and dst is not None:
        await group.local(dst, pieces[0])
    ranks, places = tour(group.hosts)
    place = places[rank]
    before, after = ranks[place - 1], ranks[place + 1 - size]
    outgoing = pieces[before]
    for step in range(2, size + 1):
        piece = total = pieces[ranks[place - step]]
        if dst is not None:
            total = dst if step == size else group.scratch(piece)
        await group.exchange(after, outgoing, before, total, piece)
        outgoing = total


async def allgather_pieces(group: Group, pieces: list[Span]) -> None:
    """Fill every piece from the rank whose number it has."""
    rank, size = group.rank, group.size
    ranks, places = tour(group.hosts)
    place = places[rank]
    before, after = ranks[place - 1], ranks[place + 1 - size]
    outgoing = pieces[rank]
    for step in range(1, size):
        incoming = pieces[ranks[place - step]]
        await group.exchange(after, outgoing, before, incoming)
        outgoing = incoming
