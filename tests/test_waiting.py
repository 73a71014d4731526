"""A deadline on a loop that other work keeps blocking."""

import asyncio
import contextlib
import socket
import time

import pytest

from aiocoll_transports.net.connection import Connection
from aiocoll_transports.waiting import DeadlineError, deadline, race
from support.net import on_both_loops


@contextlib.asynccontextmanager
async def blocked_in_every_turn():
    async def block():
        while True:
            time.sleep(0.03)
            await asyncio.sleep(0)

    blocking = asyncio.create_task(block())
    try:
        yield
    finally:
        blocking.cancel()
        await asyncio.wait([blocking])


@pytest.mark.parametrize("depth", [0, 2])
@on_both_loops
async def test_deadline_hears_what_arrived_while_the_loop_was_blocked(depth):
    async def read(depth):
        if depth:
            return await race(read(depth - 1))
        asyncio.get_running_loop().call_soon(theirs.send, b"!")
        return await Connection(ours).read_raw(1)

    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        async with blocked_in_every_turn(), deadline(0.01):
            assert await read(depth) == b"!"


@on_both_loops
async def test_deadline_fires_although_the_loop_is_always_blocked():
    with pytest.raises(DeadlineError, match=r"within 0\.01 s"):
        async with blocked_in_every_turn(), deadline(0.01):
            await asyncio.Event().wait()
