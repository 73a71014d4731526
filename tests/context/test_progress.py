"""Calls advance while the program computes, unless it has asked for no thread."""

import asyncio
import contextlib
import time
from pathlib import Path

import numpy as np
import pytest

import aiocoll
from support.groups import PATIENCE, between_processes
from support.net import until

LARGE = 4 << 20


def progress_threads():
    found = set()
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # it has just ended
            found |= {name} if name.read_text() == "aiocoll\n" else set()
    return found


def hold_the_thread_until(path):
    """As a program that computes would: its loop does not turn."""
    deadline = time.monotonic() + PATIENCE
    while not path.exists():
        assert time.monotonic() < deadline, "the call has not advanced"


@between_processes
def test_a_call_ends_on_a_peer_while_this_rank_never_awaits(transport, tmp_path):
    async def rank(ctx):
        await ctx.barrier()  # a first dial needs the loop
        buf = np.full(LARGE, ctx.rank + 1, np.float32)
        call = ctx.allreduce(buf)
        if ctx.rank == 0:
            hold_the_thread_until(tmp_path / "done")
        await call
        (tmp_path / "done").touch()
        return set(np.unique(buf))

    assert aiocoll.spawn(rank, 2, transport=transport, timeout=PATIENCE) == [{3}, {3}]


@between_processes
def test_a_cancelled_call_leaves_its_buffer_alone_though_the_thread_had_it(transport):
    async def rank(ctx):
        await ctx.barrier()
        buf = np.full(LARGE, ctx.rank, np.float32)
        call = ctx.broadcast(buf, 1)
        if ctx.rank == 0:
            deadline = time.monotonic() + PATIENCE
            while not buf[0]:
                assert time.monotonic() < deadline, "the call has not advanced"
            call.cancel()
            assert call.done()
            buf[:] = 7
        else:
            with contextlib.suppress(aiocoll.AbortedError):
                await call
        await ctx.agree()
        return ctx.rank or set(np.unique(buf))

    assert aiocoll.spawn(rank, 2, transport=transport, timeout=PATIENCE) == [{7}, 1]


@pytest.mark.parametrize(("progress", "threads"), [("auto", 1), ("loop", 0)])
async def test_the_thread_lives_as_long_as_a_context_wishes_for_it(progress, threads):
    before = progress_threads()
    async with aiocoll.local_group(2, transport="shm", progress=progress) as group:
        await asyncio.gather(*(ctx.barrier() for ctx in group))
        await until(lambda: len(progress_threads() - before) == threads)
    await until(lambda: progress_threads() <= before)
