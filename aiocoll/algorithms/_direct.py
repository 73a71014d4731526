"""Algorithms that send each byte straight to the rank that needs it.

A rank serves its peers starting from itself, so that they do not all turn to the same one at once.
"""

from collections.abc import Awaitable, Sequence
from functools import partial

from aiocoll._engine.group import Group
from aiocoll.algorithms._blocks import gather_abreast, reduce_abreast
from aiocoll_transports.devices.span import Span


async def allreduce(group: Group, buf: Span) -> None:
    """2 steps, 2S(P−1)/P bytes. Each rank reduces one piece of everyone's buffer, and hands it to all."""
    if buf.nbytes > group.chunk_size * group.size and len(buf) > 1:
        await group.pipeline(
            buf.segments(group.chunk_size * group.size), partial(allreduce, group), adaptive=True
        )
    else:
        pieces = buf.split(group.size)
        await reduce_pieces(group, pieces, pieces[group.rank])
        await allgather_pieces(group, pieces)


async def allreduce_at_one(group: Group, buf: Span) -> None:
    """2 steps; rank 0 sends (P−1)·S bytes, the others S. The fewest messages: rank 0 reduces for all."""
    if buf.nbytes > group.chunk_size and len(buf) > 1:
        await group.pipeline(buf, partial(allreduce_at_one, group), adaptive=True)
    elif group.rank:
        await group.exchange(0, buf, 0, buf)
    else:
        peers = range(1, group.size)
        for peer in peers:
            await group.recv(peer, buf, buf)
        await group.multicast(peers, buf)


async def reduce_scatter(group: Group, src: Span, counts: Sequence[int], dst: Span) -> None:
    """1 step, S(P−1)/P bytes."""
    await reduce_abreast(group, src, counts, dst, reduce_pieces, group.chunk_size)


async def allgather(group: Group, src: Span, counts: Sequence[int], dst: Span) -> None:
    """1 step, (P−1)·S bytes."""
    if dst.nbytes <= group.chunk_size:  # the sends need not wait for the copy
        await alltoall(group, [src] * group.size, dst.cut(counts))
    else:
        await gather_abreast(group, src, counts, dst, allgather_pieces)


async def broadcast(group: Group, buf: Span, root: int) -> None:
    """1 step; the root sends (P−1)·S bytes."""
    size = group.size
    if buf.nbytes > group.chunk_size and len(buf) > 1:
        await group.pipeline(buf, partial(broadcast, group, root=root), adaptive=True)
    elif group.rank != root:
        await group.recv(root, buf)
    else:
        sends = []
        for step in range(1, size):
            sends.append(group.send((root + step) % size, buf))
        for sent in sends:
            await sent


async def gather(group: Group, src: Span, pieces: Sequence[Span] | None, root: int) -> None:
    """1 step; each rank but the root sends its S bytes."""
    if pieces is None:
        await group.send(root, src)
        return
    receives = [group.recv(peer, piece) for peer, piece in enumerate(pieces) if peer != root]
    await group.local(pieces[root], src)
    for received in receives:
        await received


async def scatter(group: Group, pieces: Sequence[Span] | None, dst: Span, root: int) -> None:
    """1 step; the root sends (P−1)·S bytes."""
    if pieces is None:
        await group.recv(root, dst)
        return
    sends = [group.send(peer, piece) for peer, piece in enumerate(pieces) if peer != root]
    await group.local(dst, pieces[root])
    for sent in sends:
        await sent


async def alltoall(group: Group, outgoing: Sequence[Span], incoming: Sequence[Span]) -> None:
    """1 step, S(P−1)/P bytes."""
    rank, size = group.rank, group.size
    exchanges = [swap(group, outgoing, incoming, distance) for distance in range(1, size)]
    await group.local(incoming[rank], outgoing[rank])
    for exchanged in exchanges:
        await exchanged


async def alltoall_pairwise(group: Group, outgoing: Sequence[Span], incoming: Sequence[Span]) -> None:
    """P−1 steps, S(P−1)/P bytes. With one sender at a time for each rank, no link is swamped."""
    await group.local(incoming[group.rank], outgoing[group.rank])
    for distance in range(1, group.size):
        await swap(group, outgoing, incoming, distance)


def swap(group: Group, outgoing: Sequence[Span], incoming: Sequence[Span], distance: int) -> Awaitable[None]:
    """Send to the rank so far ahead, and receive from the one so far behind."""
    to, frm = (group.rank + distance) % group.size, (group.rank - distance) % group.size
    return group.exchange(to, outgoing[to], frm, incoming[frm])


async def reduce_pieces(group: Group, pieces: list[Span], dst: Span) -> None:
    """Reduce everyone's `pieces[rank]` into `dst`, which may be that piece. The others stay as they are."""
    rank, size = group.rank, group.size
    total = pieces[rank]
    if size == 1:
        await group.local(dst, total)
    sends = [group.send(peer % size, pieces[peer % size]) for peer in range(rank + 1, rank + size)]
    # One receive at a time: the order of the operands must not depend on who is quickest.
    for distance in range(1, size):
        await group.recv((rank - distance) % size, dst, total)
        total = dst
    for sent in sends:
        await sent


async def allgather_pieces(group: Group, pieces: list[Span]) -> None:
    """Fill every piece from the rank whose number it has."""
    rank, size = group.rank, group.size
    exchanges = []
    for distance in range(1, size):
        frm = (rank - distance) % size
        exchanges.append(group.exchange((rank + distance) % size, pieces[rank], frm, pieces[frm]))
    for exchanged in exchanges:
        await exchanged
