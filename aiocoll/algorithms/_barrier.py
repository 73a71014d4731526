"""Barriers. Their messages are empty."""

import numpy as np

from aiocoll.algorithms._group import Group
from aiocoll_transports.devices.span import Span

NOTHING = Span.of(np.empty(0, np.uint8))


async def dissemination(group: Group) -> None:
    """⌈lg P⌉ steps. After step k, a rank has heard of the 2^k ranks before it."""
    rank, size = group.rank, group.size
    distance = 1
    while distance < size:
        await group.exchange((rank + distance) % size, NOTHING, (rank - distance) % size, NOTHING)
        distance *= 2
