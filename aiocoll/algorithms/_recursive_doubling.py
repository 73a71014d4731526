"""The allreduce with the fewest steps, for small buffers."""

from functools import partial

from aiocoll.algorithms._group import Group
from aiocoll_transports.devices.span import Span


async def recursive_doubling(group: Group, buf: Span) -> None:
    """lg P steps, S lg P bytes. Ranks swap and reduce whole buffers with partners ever further away.

    Ranks past the largest power of two hand their buffer to a partner first, and get the result last.
    """
    if buf.nbytes > group.chunk_size and len(buf) > 1:
        return await group.pipeline(buf, partial(recursive_doubling, group))
    rank, size = group.rank, group.size
    core = 1 << size.bit_length() - 1
    if rank >= core:
        await group.send(rank - core, buf)
        await group.recv(rank - core, buf)
        return None
    if rank + core < size:
        await group.recv(rank + core, buf, buf)
    distance = 1
    while distance < core:
        await group.exchange(rank ^ distance, buf, rank ^ distance, buf, buf)
        distance *= 2
    if rank + core < size:
        await group.send(rank + core, buf)
    return None
