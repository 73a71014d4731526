"""Allreduces over a grid of ranks: reduce and scatter along each axis, then gather back along each."""

from aiocoll._engine.group import Group
from aiocoll.algorithms import _direct
from aiocoll.algorithms._blocks import block_size
from aiocoll_transports.devices.span import Span


async def bcube(group: Group, buf: Span, *, base: int) -> None:
    """2 log_B P steps, 2S(P−1)/P bytes. Each axis is B ranks long; the last may be shorter.

    Ranks that do not fit the grid hand their buffer to a partner first, and get the result last.
    """
    rank, size = group.rank, group.size
    axes, core = [], 1
    while (length := min(base, size // core)) > 1:
        axes.append((core, length))
        core *= length
    rows = [_row(group, stride, length) for stride, length in axes] if rank < core else []

    async def allreduce_block(block: Span) -> None:
        if rank >= core:
            await group.send(rank - core, block)
            await group.recv(rank - core, block)
            return
        if rank + core < size:
            await group.recv(rank + core, block, block)
        part, trail = block, []
        for row in rows:
            pieces = part.split(row.size)
            part = pieces[row.rank]
            await _direct.reduce_pieces(row, pieces, part)
            trail.append((row, pieces))
        for row, pieces in reversed(trail):
            await _direct.allgather_pieces(row, pieces)
        if rank + core < size:
            await group.send(rank + core, block)

    await group.pipeline(buf.segments(block_size(group)), allreduce_block, adaptive=True)


async def rabenseifner(group: Group, buf: Span) -> None:
    """2 lg P steps, 2S(P−1)/P bytes. Buffers halve as distances double, which is a grid of base 2."""
    await bcube(group, buf, base=2)


def _row(group: Group, stride: int, length: int) -> Group:
    """The ranks that differ from this one only in their place along one axis."""
    first = group.rank - group.rank // stride % length * stride
    return group.subset(range(first, first + length * stride, stride))
