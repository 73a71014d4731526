"""Algorithms in which each rank sends only to the next."""

from aiocoll.algorithms._group import Group
from aiocoll_transports.devices.span import Span


async def ring_chunked(group: Group, buf: Span) -> None:
    """2(P−1) steps, 2S(P−1)/P bytes: the least that an allreduce can send.

    The buffer goes block by block, two at a time, and a block is gathered while it is still in cache.
    """

    async def allreduce_block(block: Span) -> None:
        pieces = block.split(group.size)
        await reduce_scatter_in_place(group, pieces)
        await allgather(group, pieces)

    await group.pipeline(buf.segments(group.chunk_size * group.size), allreduce_block)


async def reduce_scatter_in_place(group: Group, pieces: list[Span]) -> None:
    """P−1 steps. Leaves the reduction of everyone's `pieces[rank]` there, and spoils the other pieces."""
    rank, size = group.rank, group.size
    for step in range(1, size):
        incoming = pieces[rank - step - 1]
        await group.exchange((rank + 1) % size, pieces[rank - step], (rank - 1) % size, incoming, incoming)


async def allgather(group: Group, pieces: list[Span]) -> None:
    """P−1 steps. Fills every piece from the rank whose number it has."""
    rank, size = group.rank, group.size
    for step in range(size - 1):
        await group.exchange(
            (rank + 1) % size, pieces[rank - step], (rank - 1) % size, pieces[rank - step - 1]
        )
