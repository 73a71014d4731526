"""Barriers. Their messages are empty."""

import numpy as np

from aiocoll._engine.group import Group
from aiocoll.algorithms import _direct
from aiocoll_transports.devices.span import Span

NOTHING = Span.of(np.empty(0, np.uint8))


async def dissemination(group: Group) -> None:
    """⌈lg P⌉ steps. After step k, a rank has heard of the 2^k ranks before it."""
    rank, size = group.rank, group.size
    distance = 1
    while distance < size:
        await group.exchange((rank + distance) % size, NOTHING, (rank - distance) % size, NOTHING)
        distance *= 2


async def all_to_all(group: Group) -> None:
    """1 step. Each rank tells every other that it has come."""
    await _direct.allgather_pieces(group, [NOTHING] * group.size)


async def all_to_one(group: Group) -> None:
    """2 steps. Each rank tells rank 0 that it has come, and rank 0 tells all when they have."""
    await _direct.gather(group, NOTHING, None if group.rank else [NOTHING] * group.size, 0)
    await _direct.broadcast(group, NOTHING, 0)
