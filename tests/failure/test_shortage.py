"""A rank that runs short of memory or descriptors never takes that for a peer's death."""

import asyncio
import contextlib
import logging
import resource

import numpy as np
import psutil
import pytest

import aiocoll
from aiocoll_transports.engine.reactor import RESERVE_BYTES, balance_reserve, reserve_held_bytes
from aiocoll_transports.protocol import endpoint
from aiocoll_transports.protocol.faults import watch
from support.groups import PATIENCE, assert_same, assert_usable, between_processes, values
from support.net import descriptors, no_descriptors, until


@contextlib.contextmanager
def limited(kind, limit):
    limits = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, limits)


@contextlib.contextmanager
def no_memory():
    """At the limit of the address space, with the allocator's free blocks used up."""
    hoard = [None] * 100_000
    with limited(resource.RLIMIT_AS, psutil.Process().memory_info().vms):
        with contextlib.suppress(MemoryError):
            for index in range(len(hoard)):
                hoard[index] = bytearray(16 << 10)
        del hoard[:4]  # for the test's own next steps
        yield


@pytest.mark.slow
@between_processes
@pytest.mark.parametrize(("count", "length"), [(8000, 8), (60, 8000), (3, 120_000)])
def test_messages_that_come_early_at_the_memory_limit_all_arrive(transport, count, length):
    async def rank(ctx):
        await ctx.barrier()
        if ctx.rank == 0:
            await ctx.recv(src=1)
            for number in range(count):
                await ctx.send(values(number, length), 1)
            await ctx.send(0, 1, tag="all sent")
        elif ctx.rank == 1:
            last = ctx.recv(np.array(1), 0, tag="all sent")
            with no_memory():
                await ctx.send(0, 0)
                await last
                assert reserve_held_bytes() < RESERVE_BYTES
            for number in range(count):
                assert_same((await ctx.recv(src=0)).data, values(number, length))
            balance_reserve()
            assert reserve_held_bytes() == RESERVE_BYTES
        await assert_usable(ctx)
        async with await ctx.shrink() as same:
            return same.size

    assert aiocoll.spawn(rank, 3, transport=transport, timeout=PATIENCE) == [3, 3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_a_rank_that_cannot_hold_a_message_at_all_leaves_and_the_others_go_on(size):
    async def rank(ctx):
        await ctx.barrier()
        if ctx.rank == 1:
            asyncio.get_running_loop().set_exception_handler(lambda *_: None)
            # Where two ranks dialled each other, the spare link would be unmapped later, and make room.
            connector = ctx._member.meeting.connector
            await until(lambda: not connector._listener._connections and not connector._tasks._running)
            hoard = []
            with no_memory():
                with contextlib.suppress(MemoryError):
                    while reserve_held_bytes():  # the program takes all that is set free
                        balance_reserve()
                        with contextlib.suppress(MemoryError):
                            hoard.append(bytearray(3 << 20))
                    hoard.append(bytearray(1 << 19))
                await ctx.send(0, 0)
                with pytest.raises(aiocoll.AiocollError, match="MemoryError"):
                    await ctx.recv(src=0, tag="never")
            await until(lambda: "closed" in repr(ctx))
            with pytest.raises(aiocoll.ClosedError, match=r"left the job.*MemoryError"):
                ctx.barrier()
            return None
        with pytest.raises(aiocoll.PeerLostError) as caught:  # noqa: PT012
            if ctx.rank == 0:
                await ctx.recv(src=1)
                for _ in range(4):
                    await ctx.send(np.zeros(1_000_000, np.uint8), 1)
            await ctx.barrier()
        assert caught.value.ranks == [1]
        async with await ctx.shrink(quorum=size > 2) as smaller:
            await assert_usable(smaller)
            return smaller.parent_ranks

    survivors = tuple(rank for rank in range(size) if rank != 1)
    assert set(aiocoll.spawn(rank, size, timeout=PATIENCE)) == {None, survivors}


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_a_call_outlasts_a_short_lack_of_descriptors(transport, monkeypatch):
    monkeypatch.setattr(endpoint, "SHORTAGE_PATIENCE", PATIENCE)
    async with aiocoll.local_group(4, transport=transport) as (sender, _, receiver, _):
        with no_descriptors():
            sent = sender.send(7, 2)
            await until(lambda: sender._member.endpoint._short_since)
        assert (await receiver.recv()).data == 7
        await sent


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_a_lasting_lack_fails_the_call_and_not_the_link(transport, monkeypatch):
    monkeypatch.setattr(endpoint, "SHORTAGE_PATIENCE", 0.01)
    async with aiocoll.local_group(4, transport=transport) as group:
        with no_descriptors(), pytest.raises(aiocoll.TransportError, match=r"no link to rank 2.*ulimit -n"):
            await group[0].send(7, 2)
        await asyncio.gather(*(ctx.alltoall(np.arange(4)) for ctx in group))
        assert await asyncio.gather(*(ctx.agree() for ctx in group)) == [True] * 4


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_a_failed_dial_for_a_diagnosis_changes_nothing(transport):
    async with aiocoll.local_group(4, transport=transport) as group:
        with no_descriptors(), pytest.raises(aiocoll.CollectiveTimeoutError):
            await group[0].broadcast(np.zeros(1), 3, algorithm="one_to_all", timeout=0.4, tag="alone")
        await asyncio.gather(*(ctx.alltoall(np.arange(4)) for ctx in group))
        assert await asyncio.gather(*(ctx.agree() for ctx in group)) == [True] * 4


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_24_ranks_with_44_descriptors_each_log_who_is_late_and_go_on():
    async def rank(ctx):
        lines, usual = [], watch.LOG_AFTER
        logging.getLogger("aiocoll").addFilter(lambda record: lines.append(record.getMessage()))
        await ctx.barrier()
        watch.LOG_AFTER = 2
        with limited(resource.RLIMIT_NOFILE, max(44, descriptors() + 12)):
            if ctx.rank == 5:
                await ctx.recv(src=4)
            total = ctx.allreduce(np.array(1))
            if ctx.rank == 4:
                await until(lambda: lines)
                await ctx.send(0, 5)
            assert await total == 24
            watch.LOG_AFTER = usual
            await assert_usable(ctx)
        await ctx.alltoall(np.arange(24))
        return lines

    (line,) = aiocoll.spawn(rank, 24, connect_timeout=150)[4]
    assert "has waited 2 s" in line
