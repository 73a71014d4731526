"""Broadcasts. A rank's place is its distance from the root."""

from aiocoll.algorithms._group import Group
from aiocoll_transports.devices.span import Span


async def binomial(group: Group, buf: Span, root: int) -> None:
    """⌈lg P⌉ steps; the root sends S⌈lg P⌉ bytes. Each step doubles the ranks that have the data."""
    size = group.size
    place = (group.rank - root) % size
    reach = place & -place or 1 << (size - 1).bit_length()  # this rank serves `reach` places, its own first
    children = []
    distance = reach // 2
    while distance:
        if place + distance < size:
            children.append((group.rank + distance) % size)
        distance //= 2
    await relay(group, buf, (group.rank - reach) % size if place else None, children)


async def pipeline(group: Group, buf: Span, root: int) -> None:
    """P−1 steps; a rank sends S bytes. Segments follow each other down a chain."""
    rank, size = group.rank, group.size
    after = (rank + 1) % size
    await relay(group, buf, None if rank == root else (rank - 1) % size, [] if after == root else [after])


async def relay(group: Group, buf: Span, parent: int | None, children: list[int]) -> None:
    """Pass `buf` down a tree, each segment as soon as it has come."""

    async def relay_segment(segment: Span) -> None:
        if parent is not None:
            await group.recv(parent, segment)
        for sent in [group.send(child, segment) for child in children]:
            await sent

    await group.pipeline(buf, relay_segment)
