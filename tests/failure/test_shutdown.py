"""Leaving a group: in good order, by an exception, by `abort` and by Ctrl-C."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import aiocoll
from aiocoll_transports.protocol import endpoint
from support.clock import count_time_in_turns
from support.groups import LARGE, PATIENCE, assert_same, between_processes, on_every_link, total, values


async def a_last_call_then_close(ctx, count):
    await asyncio.sleep(0.003 * ctx.rank)
    await ctx.barrier()
    if count:
        await asyncio.sleep(0.003 * ctx.rank)
        assert_same(await ctx.broadcast(values(ctx.rank, count)), values(0, count))


@on_every_link
@pytest.mark.parametrize("count", [0, 8, LARGE])
def test_closing_never_fails_a_slower_rank(run, count):
    run(lambda ctx: a_last_call_then_close(ctx, count), 6)


@pytest.mark.slow
@between_processes
def test_send_then_close_is_delivered_to_a_busy_rank_that_also_writes(transport):
    async def rank(ctx):
        if ctx.rank == 1:
            await ctx.send(values(1, 1000), 0, tag="never read")
            time.sleep(0.2)
            for count in 8, 5000, LARGE:
                assert_same((await ctx.recv(src=0)).data, values(0, count))
        else:
            await ctx.send(values(0, 8), 1)
            await ctx.send(values(0, 5000), 1)
            unfinished = ctx.send(values(0, LARGE), 1)
            await ctx.close()
            assert unfinished.done()
            await unfinished

    aiocoll.spawn(rank, 2, transport=transport, timeout=PATIENCE)


@on_every_link
def test_what_was_sent_outlasts_the_sender(run):
    async def rank(ctx):
        if ctx.rank == 0:
            return await ctx.send(values(0, 8), 2)
        with pytest.raises(aiocoll.PeerLostError, match="rank 0"):
            await ctx.recv(src=0, tag="never sent", timeout=PATIENCE)
        if ctx.rank == 2:
            assert_same((await ctx.recv(src=0)).data, values(0, 8))
        return None

    run(rank, 4)


async def test_a_refused_dial_does_not_cut_the_link_that_crossed_it():
    count_time_in_turns()
    async with aiocoll.local_group(4) as (sender, _, receiver, _):
        receiver._member.endpoint.dial_failed(0, ConnectionRefusedError("it is closing"))
        await sender.send(1, 2)
        await asyncio.sleep(1.5 * endpoint.BLAME_DELAY)
        await sender.send(2, 2)
        assert [(await receiver.recv(src=0)).data for _ in range(2)] == [1, 2]


@on_every_link
@pytest.mark.parametrize("how", ["exception", "abort", "close"])
def test_peers_are_told_who_left(run, how):
    async def rank(ctx):
        await ctx.barrier()
        if ctx.rank != 3:
            await ctx.allreduce(values(ctx.rank, LARGE))
        elif how == "exception":
            raise LookupError("no such\x1b[2J batch")
        elif how == "abort":
            ctx.abort()

    outcomes = run(rank, 7, return_exceptions=True)
    del outcomes[3]
    for outcome in outcomes:
        assert isinstance(outcome, aiocoll.PeerLostError)
        assert outcome.ranks == [3]
        assert str(outcome).isprintable()
    if how == "exception":
        assert any("LookupError: no such" in str(outcome) for outcome in outcomes)


@on_every_link
def test_an_exception_does_not_wait_for_sends(run):
    async def rank(ctx):
        if ctx.rank == 1:
            with pytest.raises(aiocoll.PeerLostError):
                await ctx.recv(src=0, tag="never sent", timeout=PATIENCE)
            return
        unfinished = ctx.send(values(0, LARGE), 1)
        with pytest.raises(LookupError):
            async with ctx:
                raise LookupError
        with pytest.raises(aiocoll.ClosedError):
            await unfinished

    run(rank, 2, close_timeout="inf")


async def test_a_recv_from_anyone_ends_when_all_have_left_and_says_how():
    async with aiocoll.local_group(3) as (ctx, first, second):
        waiting = ctx.recv(timeout=PATIENCE)
        first.abort()
        await second.close()
        with pytest.raises(aiocoll.PeerLostError, match=r"rank 1 has aborted.*also gone: rank 2") as caught:
            await waiting
        assert caught.value.ranks == [1, 2]


@on_every_link
def test_a_closed_context_fails_its_calls_and_closes_again_quietly(run):
    async def rank(ctx):
        buf = np.zeros(3)
        await ctx.allreduce(buf)
        if ctx.rank == 1:
            with pytest.raises(aiocoll.PeerLostError, match="rank 0 has closed its context"):
                await ctx.recv(src=0)
            return
        unfinished = [ctx.barrier(), ctx.recv(src=1)]
        await asyncio.gather(ctx.close(), ctx.close())
        ctx.abort()
        for call in *(lambda op=op: op for op in unfinished), lambda: ctx.allreduce(buf), ctx.recv:
            with pytest.raises(aiocoll.ClosedError, match="closed"):
                await call()

    run(rank, 2)


@pytest.mark.parametrize("cut_short", ["by close_timeout", "by a cancel"])
async def test_close_gives_up_on_a_send_that_nobody_takes(cut_short):
    count_time_in_turns()
    patience = 0.02 if cut_short == "by close_timeout" else "inf"
    async with aiocoll.local_group(2, transport="tcp", close_timeout=patience) as (ctx, _):
        unfinished = ctx.send(values(0, LARGE), 1)
        closing = asyncio.create_task(ctx.close())
        if cut_short == "by a cancel":
            await asyncio.sleep(0.01)
            closing.cancel()
        await asyncio.wait([closing], timeout=1)
        assert closing.done()
        with pytest.raises(aiocoll.ClosedError):
            await unfinished


PROGRAM = """
import asyncio, sys
import numpy as np
import aiocoll

async def main(doing):
    async with aiocoll.serve_store() as store:
        if doing == "rendezvous":
            print(flush=True)
            await aiocoll.connect(store.url, rank=0, size=2)
        joining = [aiocoll.connect(store.url, rank=rank, size=2) for rank in range(2)]
        first, second = await asyncio.gather(*joining)
        if doing == "abort":
            return first.abort(), second.abort()
        if doing == "transfer":
            print(flush=True)
        while doing == "transfer":
            await asyncio.gather(first.allreduce(np.zeros(10**6)), second.allreduce(np.zeros(10**6)))

try:
    {"uvloop": aiocoll.run, "asyncio": asyncio.run}[sys.argv[2]](main(sys.argv[1]))
except KeyboardInterrupt:
    sys.exit(130)
"""


def program(doing, loop):
    command = [sys.executable, "-W", "error", "-c", PROGRAM, doing, loop]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(("doing", "loop"), [("rendezvous", "uvloop"), ("transfer", "asyncio")])
def test_ctrl_c_ends_a_program_cleanly(doing, loop):
    with program(doing, loop) as process:
        try:
            process.stdout.readline()
            time.sleep(0.05)
            os.kill(process.pid, signal.SIGINT)
            _, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert (process.returncode, errors) == (130, "")


@pytest.mark.slow
@pytest.mark.parametrize("doing", ["abort", "nothing"])
def test_a_program_that_ends_without_close_leaves_no_warning(doing):
    with program(doing, "asyncio") as process:
        _, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, errors) == (0, "")


@between_processes
def test_a_context_left_open_does_not_look_like_a_death(transport):
    async def forgetful(url):
        ctx = await aiocoll.connect(url, rank=0, size=2, transport=transport)
        await ctx.broadcast(total(2, 8))

    async def main():
        async with aiocoll.serve_store() as store:
            ended = asyncio.create_task(asyncio.to_thread(aiocoll.run, forgetful(store.url)))
            async with aiocoll.connect(store.url, rank=1, size=2, transport=transport) as ctx:
                await ended
                await asyncio.sleep(0.01)
                assert_same(await ctx.broadcast(np.zeros(8)), total(2, 8))

    asyncio.run(main())
