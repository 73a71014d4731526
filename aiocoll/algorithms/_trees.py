"""Algorithms that pass segments up or down a tree. A chain is a tree too."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from aiocoll._engine.group import Group
from aiocoll.algorithms._blocks import abreast
from aiocoll.algorithms._topology import tour
from aiocoll_transports.devices.span import Span


async def allreduce(group: Group, buf: Span) -> None:
    """About 2 lg P steps, at most 2S bytes. Each half of the buffer goes up and down a binary tree.

    The inner ranks of one tree are the leaves of the other, so that all ranks bear the same load.
    """
    ranks, places = tour(group.hosts)
    place, size = places[group.rank], group.size
    if size % 2:
        second = _binary_tree((place - 1) % size, ranks[1:] + ranks[:1])
    else:
        second = _binary_tree(size - 1 - place, ranks[::-1])

    async def up_and_down(node: _TreeNode, half: Span) -> None:
        await _collect(group, node, half, half)
        await _relay(group, node, half)

    lower, upper = buf.split(2)
    await group.together(up_and_down(_binary_tree(place, ranks), lower), up_and_down(second, upper))


async def broadcast_binomial(group: Group, buf: Span, root: int) -> None:
    """⌈lg P⌉ steps; the root sends S⌈lg P⌉ bytes. Each step doubles the ranks that have the data."""
    if buf.nbytes > group.chunk_size and len(buf) > 1:
        await group.pipeline(buf, partial(broadcast_binomial, group, root=root), adaptive=True)
        return
    rank, size = group.rank, group.size
    place = (rank - root) % size
    reach = place & -place or 1 << (size - 1).bit_length()  # this rank serves so many places, its own first
    if place:
        await group.recv((rank - reach) % size, buf)
    while reach := reach // 2:
        if place + reach < size:
            await group.send((rank + reach) % size, buf)


async def broadcast_pipeline(group: Group, buf: Span, root: int) -> None:
    """P−1 steps; a rank sends S bytes. Segments follow each other down a chain."""
    await _relay(group, _chain(group, root), buf)


async def reduce_binomial(group: Group, src: Span, dst: Span | None, root: int) -> None:
    """⌈lg P⌉ steps; a rank sends S bytes. Each step halves the ranks that hold a partial result."""
    rank, size = group.rank, group.size
    place = (rank - root) % size
    children, distance = [], 1
    while not place & distance and place + distance < size:
        children.append((rank + distance) % size)
        distance *= 2
    parent = (rank - (place & -place)) % size if place else None
    await _collect(group, _TreeNode(parent, children), src, dst)


async def reduce_pipeline(group: Group, src: Span, dst: Span | None, root: int) -> None:
    """P−1 steps; a rank sends S bytes. Segments follow each other up a chain."""
    await _collect(group, _chain(group, root), src, dst)


async def scan_pipeline(group: Group, buf: Span) -> None:
    """P−1 steps; a rank sends S bytes. Segments pass through the ranks in order, and each adds its own."""
    rank = group.rank
    node = _TreeNode(rank + 1 if rank + 1 < group.size else None, [rank - 1] if rank else [])
    await _collect(group, node, buf, buf)


class _TreeNode(NamedTuple):
    """This rank's neighbours in a tree."""

    parent: int | None
    children: Sequence[int]


def _chain(group: Group, root: int) -> _TreeNode:
    ranks, places = tour(group.hosts, root)
    place = places[group.rank]
    return _TreeNode(ranks[place - 1] if place else None, ranks[place + 1 : place + 2])


def _binary_tree(place: int, ranks: Sequence[int]) -> _TreeNode:
    """Place 0 is the root, with one child. Any other is as high as its lowest set bit: leaves are odd."""
    size = len(ranks)
    height = place & -place or 1 << (size - 1).bit_length()
    children = [place - height // 2] if place and height > 1 else []
    distance = height // 2
    while distance and place + distance >= size:
        distance //= 2
    if distance:
        children.append(place + distance)
    parent = (place - height) | 2 * height
    if parent >= size:
        parent = place - height
    return _TreeNode(ranks[parent] if place else None, [ranks[child] for child in children])


async def _collect(group: Group, node: _TreeNode, src: Span, dst: Span | None) -> None:
    """Reduce `src` with what the children send, into `dst` or else scratch, and pass that to the parent."""

    async def collect_segment(segments: list[Span]) -> None:
        total, result = segments[0], segments[-1]
        if dst is None and node.children:
            result = group.scratch(total)
        for child in node.children:
            await group.recv(child, result, total)
            total = result
        await (group.local(result, total) if node.parent is None else group.send(node.parent, total))

    await abreast(group, [src] if dst is None else [src, dst], collect_segment, group.chunk_size)


async def _relay(group: Group, node: _TreeNode, buf: Span) -> None:
    """Pass `buf` from the parent to the children, each segment as soon as it has come."""

    async def relay_segment(segment: Span) -> None:
        if node.parent is not None:
            await group.recv(node.parent, segment)
        for sent in [group.send(child, segment) for child in node.children]:
            await sent

    await group.pipeline(buf, relay_segment, adaptive=True)
