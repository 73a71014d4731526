"""The allreduce for hosts that hold several ranks each."""

from aiocoll.algorithms import _direct, _ring
from aiocoll.algorithms._group import Group
from aiocoll.algorithms._topology import ranks_by_host
from aiocoll_transports.devices.span import Span


async def allreduce(group: Group, buf: Span) -> None:
    """2H steps; 2S(H−1)/H bytes leave each of H hosts. Reduce within hosts, across them, gather within.

    A block is cut into as many lanes as the smallest host has ranks. A host's k-th rank takes lane k
    round a ring of its like on the other hosts. Ranks beyond the lanes only give and take.
    """
    hosts = ranks_by_host(group.hosts)
    lanes = min(map(len, hosts.values()))
    within = group.subset(hosts[group.hosts[group.rank]])
    across = group.subset([ranks[within.rank] for ranks in hosts.values()]) if within.rank < lanes else None

    async def allreduce_block(block: Span) -> None:
        pieces = block.split(lanes) + [block[:0]] * (within.size - lanes)
        lane = pieces[within.rank]
        await _direct.reduce_pieces(within, pieces, lane)
        if across is not None:
            await _ring.allreduce_block(across, lane)
        await _direct.allgather_pieces(within, pieces)

    # A block for each of the three stages keeps the network busy while the hosts work within.
    await group.pipeline(buf.segments(group.chunk_size * lanes * len(hosts)), allreduce_block, depth=3)
