"""Algorithms whose partners are twice as far away at each step: the fewest steps, for small buffers."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from aiocoll._engine.group import Group
from aiocoll_transports.devices.span import Span


async def allreduce(group: Group, buf: Span) -> None:
    """lg P steps, S lg P bytes. Partners swap and reduce whole buffers.

    Ranks past the largest power of two hand their buffer to a partner first, and get the result last.
    """
    if buf.nbytes > group.chunk_size and len(buf) > 1:
        await group.pipeline(buf, partial(allreduce, group), adaptive=True)
        return
    rank, size = group.rank, group.size
    core = 1 << size.bit_length() - 1 if size & size - 1 else size
    if rank >= core:
        await group.send(rank - core, buf)
        await group.recv(rank - core, buf)
        return
    if rank + core < size:
        await group.recv(rank + core, buf, buf)
    distance = 1
    while distance < core:
        await group.exchange(rank ^ distance, buf, rank ^ distance, buf, buf)
        distance *= 2
    if rank + core < size:
        await group.send(rank + core, buf)


async def scan(group: Group, buf: Span) -> None:
    """⌈lg P⌉ steps, at most S⌈lg P⌉ bytes. After step k, a rank holds the reduction of 2^k ranks up to it."""
    if buf.nbytes > group.chunk_size and len(buf) > 1:
        await group.pipeline(buf, partial(scan, group), adaptive=True)
        return
    rank, size = group.rank, group.size
    distance = 1
    while distance < size:
        if distance <= rank < size - distance:
            await group.exchange(rank + distance, buf, rank - distance, buf, buf)
        elif distance <= rank:
            await group.recv(rank - distance, buf, buf)
        elif rank < size - distance:
            await group.send(rank + distance, buf)
        distance *= 2


async def bruck(group: Group, src: Span, counts: Sequence[int], dst: Span) -> None:
    """⌈lg P⌉ steps, (P−1)·S bytes. After step k, a rank has the pieces of 2^k ranks from itself on.

    A run of pieces that wraps past the last rank goes as two messages, so nothing needs rotating.
    """
    rank, size = group.rank, group.size
    edges = [0, *accumulate(counts)]

    def run(first: int, length: int) -> list[Span]:
        if first + length <= size:
            return [dst[edges[first] : edges[first + length]]]
        return [dst[edges[first] :], dst[: edges[first + length - size]]]

    await group.local(run(rank, 1)[0], src)
    distance = 1
    while distance < size:
        to, frm, length = (rank - distance) % size, (rank + distance) % size, min(distance, size - distance)
        receives = [group.recv(frm, span) for span in run(frm, length)]
        for transferred in receives + [group.send(to, span) for span in run(rank, length)]:
            await transferred
        distance *= 2
