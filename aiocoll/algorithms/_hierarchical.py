"""The allreduce for hosts that hold several ranks each."""

from itertools import pairwise

from aiocoll._engine.group import Group
from aiocoll.algorithms import _ring, _shared
from aiocoll.algorithms._topology import ranks_by_host
from aiocoll_transports.devices.span import Span

STAGES = 3


async def allreduce(group: Group, buf: Span) -> None:
    """2 + 2⌈lg H⌉ steps; 2S(H−1)/H bytes leave each of H hosts. Reduce within hosts, across, gather within.

    A block is cut into as many lanes as the smallest host has ranks. A host's k-th rank reduces lane k
    with its like on the other hosts. Ranks beyond the lanes only give and take. A buffer that fills
    a ring of hosts with whole chunks goes round one, in 2H steps: each rank then has one steady stream.
    """
    hosts = ranks_by_host(group.hosts)
    lanes = min(map(len, hosts.values()))
    within = group.subset(hosts[group.hosts[group.rank]])
    across = group.subset([ranks[within.rank] for ranks in hosts.values()]) if within.rank < lanes else None
    block_size = group.chunk_size * lanes * len(hosts)
    allreduce_lane = _ring.allreduce_block if buf.nbytes >= block_size else _allreduce_by_skips

    async def allreduce_block(block: Span) -> None:
        counts = [len(lane) for lane in block.split(lanes)] + [0] * (within.size - lanes)
        await _shared.reduce_slices(within, block, counts)
        if across is not None:
            await allreduce_lane(across, block.cut(counts)[within.rank])
        await _shared.gather_slices(within, block, counts)

    # A block for each stage keeps the network busy while the hosts work within.
    if buf.nbytes >= STAGES * block_size:
        blocks = buf.segments(block_size)
    else:
        blocks = buf.split(min(STAGES, buf.nbytes // group.chunk_size) or 1)
    await group.pipeline(blocks, allreduce_block, depth=STAGES, adaptive=True)


async def _allreduce_by_skips(group: Group, buf: Span) -> None:
    """2⌈lg P⌉ steps and 2S(P−1)/P bytes for any P, where halving and doubling needs a power of two.

    A rank answers for a run of pieces that starts with its own, at first all of them. At each step it
    hands the far half to the rank with which that half starts. Gathering is the same backwards.
    """
    rank, size = group.rank, group.size
    lengths = [size]
    while lengths[-1] > 1:
        lengths.append((lengths[-1] + 1) // 2)

    def run(first: int, length: int) -> list[Span]:
        start, stop = first % size, first % size + length
        ends = [(start, stop)] if stop <= size else [(start, size), (0, stop - size)]
        return [buf[len(buf) * low // size : len(buf) * high // size] for low, high in ends]

    steps = [
        ((rank + skip) % size, run(rank + skip, whole - skip), (rank - skip) % size, run(rank, whole - skip))
        for whole, skip in pairwise(lengths)
    ]
    for ahead, far, behind, near in steps:
        receives = [group.recv(behind, span, span) for span in near]
        for transferred in receives + [group.send(ahead, span) for span in far]:
            await transferred
    for ahead, far, behind, near in reversed(steps):
        receives = [group.recv(ahead, span) for span in far]
        for transferred in receives + [group.send(behind, span) for span in near]:
            await transferred
