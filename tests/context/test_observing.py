import asyncio
import logging

import numpy as np
import pytest

import aiocoll
from aiocoll import CallStats, Traffic
from aiocoll.testing import run_ranks


async def test_describe_shows_recent_and_pending_calls():
    async with aiocoll.local_group(2) as (a, b):
        await asyncio.gather(a.barrier(), b.barrier())
        a.allreduce(np.ones(2)).cancel()
        pending = [a.broadcast(np.ones(3), 1, tag="\x1b"), a.recv(tag=7)]
        assert a.describe().splitlines() == [
            "rank 0 of 2",
            "  barrier #0 (algorithm=shared): done",
            "  allreduce #1 (float64[2], op=sum, algorithm=shared_one_shot): failed: rank 0 cancelled it",
            "  broadcast #0 with tag '\\x1b' (float64[3], root=1, algorithm=shared): waits for rank 1",
            "  recv with tag 7: waits for rank 1",
        ]
        for operation in pending:
            operation.cancel()


async def test_an_error_carries_the_calls_that_led_to_it():
    async def rank(ctx):
        await ctx.barrier()
        with pytest.raises(aiocoll.MismatchError) as caught:
            await ctx.allreduce(np.ones(2 + ctx.rank))
        return caught.value.__notes__

    ((note,), _) = await run_ranks(rank, 2)
    assert note.startswith("On rank 0:\n  barrier #0 (algorithm=shared): done\n  allreduce #1 (float64[2]")


async def test_stats_by_collective_peer_and_transport_leave_out_the_librarys_own_traffic():
    async def rank(ctx):
        for tag in range(1, 1201):
            await ctx.broadcast(np.ones(1), 0, tag=tag, algorithm="one_to_all")
        ctx.barrier().cancel()
        if ctx.rank < 2:
            await ctx.sendrecv(bytes(5), 1 - ctx.rank)
        await ctx.agree()
        return ctx.stats()

    stats = (await run_ranks(rank, 3, transport="shm"))[0]
    assert (stats.calls, stats.failures, stats.bytes_sent, stats.bytes_received) == (1203, 1, 19205, 5)
    assert stats.collectives["broadcast"] == CallStats(
        calls=1200, failures=0, bytes_sent=19200, bytes_received=0
    )
    assert stats.collectives["sendrecv"] == CallStats(calls=1, failures=0, bytes_sent=5, bytes_received=5)
    assert stats.peers == {
        1: Traffic(bytes_sent=9605, bytes_received=5),
        2: Traffic(bytes_sent=9600, bytes_received=0),
    }
    assert stats.transports == {"shm": Traffic(bytes_sent=19205, bytes_received=5)}


async def test_a_healthy_job_logs_only_at_debug(caplog):
    with caplog.at_level(logging.DEBUG, "aiocoll"):
        await run_ranks(lambda ctx: ctx.barrier(), 2)
    assert {(record.name, record.levelname) for record in caplog.records} == {("aiocoll", "DEBUG")}
