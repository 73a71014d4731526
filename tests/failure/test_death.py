"""Real processes that are killed, frozen, busy or forked."""

import asyncio
import errno
import multiprocessing
import os
import random
import signal
import time

import numpy as np
import psutil
import pytest

import aiocoll
from aiocoll.testing import Network, resume, stall
from aiocoll_transports.protocol.faults import watch
from support.groups import LARGE, PATIENCE, assert_same, assert_usable, between_processes, total, values
from support.net import until
from support.processes import block_until

HUGE = 5 * LARGE


def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def pids_of(ctx):
    return (await ctx.allreduce(np.eye(ctx.size, dtype=int)[ctx.rank] * os.getpid())).tolist()


def signal_self_soon(number):
    """At some point of the transfer that follows, whatever this process is doing then."""
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), number))
    signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.05))


async def allreduce_until_it_fails(ctx, victim, signal_number, **keywords):
    mine, out, expected = values(ctx.rank, HUGE), np.empty(HUGE), total(ctx.size, HUGE)
    await ctx.barrier()
    if ctx.rank == victim:
        signal_self_soon(signal_number)
    while True:
        assert np.array_equal(await ctx.allreduce(mine, out=out, **keywords), expected)


async def assert_lost(operation, victim):
    with pytest.raises(aiocoll.PeerLostError, match=f"rank {victim} ") as caught:
        await operation
    assert caught.value.ranks == [victim]


def assert_survivors_passed(outcomes, victim):
    assert "SIGKILL" in str(outcomes.pop(victim))
    for outcome in outcomes:
        if outcome is not None:
            raise outcome


@pytest.mark.slow
@between_processes
@pytest.mark.parametrize("victim", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_a_kill_in_mid_allreduce(transport, victim):
    async def rank(ctx):
        await assert_lost(allreduce_until_it_fails(ctx, victim, signal.SIGKILL), victim)
        later = ctx.barrier()
        assert later.done()
        await assert_lost(later, victim)
        await assert_lost(ctx.send(0, victim), victim)
        survivors = [peer for peer in range(ctx.size) if peer != victim]
        for peer in survivors:
            assert (await ctx.sendrecv(ctx.rank, peer, src=peer)).data == peer

    outcomes = aiocoll.spawn(rank, 4, transport=transport, timeout=PATIENCE, return_exceptions=True)
    assert_survivors_passed(outcomes, victim)


@pytest.mark.slow
@between_processes
def test_a_kill_before_first_contact_while_the_neighbours_are_not_listening(transport, tmp_path):
    async def rank(ctx):
        if ctx.rank == 2:
            die()
        if ctx.rank == 0:
            await assert_lost(ctx.recv(src=2, timeout=PATIENCE), 2)
            (tmp_path / "noticed").touch()
        else:
            block_until((tmp_path / "noticed").exists)
        await assert_lost(ctx.barrier(), 2)

    outcomes = aiocoll.spawn(rank, 4, transport=transport, timeout=PATIENCE, return_exceptions=True)
    assert_survivors_passed(outcomes, 2)


@pytest.mark.slow
@between_processes
def test_each_rank_frozen_in_mid_allreduce_is_missing_and_not_dead(transport):
    async def wake(process):
        await until(lambda: process.status() == psutil.STATUS_STOPPED)
        process.resume()

    async def rank(ctx):
        pids = await pids_of(ctx)
        for victim in range(ctx.size):
            try:
                with pytest.raises((aiocoll.CollectiveTimeoutError, aiocoll.AbortedError)) as caught:
                    await allreduce_until_it_fails(ctx, victim, signal.SIGSTOP, tag=f"#{victim}", timeout=0.4)
            finally:
                # The other survivor may be a call ahead, and must not find the victim awake again.
                waker, other = (victim + 1) % ctx.size, (victim + 2) % ctx.size
                if ctx.rank == other:
                    await ctx.send(b"", waker)
                elif ctx.rank == waker:
                    await ctx.recv(src=other)
                    await wake(psutil.Process(pids[victim]))
            if ctx.rank != victim:
                assert victim in caught.value.missing
            await assert_usable(ctx)

    aiocoll.spawn(rank, 3, transport=transport, timeout=PATIENCE)


def test_a_rank_that_froze_after_the_log_line_is_missing_at_the_deadline():
    async def rank(ctx):
        if ctx.rank == 0:
            with pytest.raises(aiocoll.CollectiveTimeoutError) as caught:
                await ctx.barrier(tag="stuck", timeout=2 * watch.LOG_AFTER)
            assert caught.value.missing == [1, 2]
        elif ctx.rank == 1:
            stuck = ctx.barrier(tag="stuck")
            await asyncio.sleep(1.5 * watch.LOG_AFTER)
            stall(ctx)
            await asyncio.sleep(watch.LOG_AFTER)
            resume(ctx)
            stuck.cancel()
        await assert_usable(ctx)

    Network().run(rank, 3)


@pytest.mark.slow
@between_processes
def test_a_rank_that_blocks_its_loop_in_mid_transfer_is_not_dead(transport):
    async def rank(ctx):
        operation = ctx.allreduce(values(ctx.rank, 4 * HUGE))
        if ctx.rank == 1:
            await asyncio.sleep(0.002)
            assert not operation.done()
            time.sleep(4)
        assert_same(await operation, total(ctx.size, 4 * HUGE))

    aiocoll.spawn(rank, 3, transport=transport, liveness_timeout=1)


def in_a_fork(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    return child


@between_processes
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_cannot_use_the_context_harm_its_parent_or_hide_its_death(transport):
    async def misuse(ctx, under_way):
        for call in ctx.barrier, lambda: ctx.allreduce(values(0, 100)), lambda: under_way:
            with pytest.raises(aiocoll.ClosedError, match="forked"):
                await call()
        under_way.cancel()
        ctx.abort()
        await ctx.close()

    async def rank(ctx):
        await assert_usable(ctx)
        if ctx.rank == 1:
            await ctx.recv(src=0)
        under_way = ctx.allreduce(values(ctx.rank, LARGE))
        if ctx.rank == 0:
            child = in_a_fork(lambda: asyncio.run(misuse(ctx, under_way)))
            child.join()
            assert child.exitcode == 0
            await ctx.send(0, 1)
        assert_same(await under_way, total(2, LARGE))
        if ctx.rank == 0:
            await ctx.send(in_a_fork(lambda: time.sleep(2 * PATIENCE)).pid, 1)
            die()
        orphan = int((await ctx.recv(src=0)).data)
        await assert_lost(ctx.barrier(), 0)
        os.kill(orphan, signal.SIGKILL)

    outcomes = aiocoll.spawn(rank, 2, transport=transport, timeout=PATIENCE, return_exceptions=True)
    assert_survivors_passed(outcomes, 0)


@pytest.mark.parametrize("awaits_anyone", [False, True])
async def test_a_dial_for_news_that_fails_is_a_death_only_to_a_recv_from_anyone(awaits_anyone):
    async with aiocoll.local_group(8, transport="tcp") as group:
        ctx, endpoint, stranger = group[0], group[0]._member.endpoint, group[3]._member.endpoint.member
        assert endpoint.channel(stranger).link is None
        receiving = ctx.recv(src=None if awaits_anyone else 1)
        endpoint.dial_failed(stranger, OSError(errno.EHOSTUNREACH, "No route to host"))
        if awaits_anyone:
            with pytest.raises(aiocoll.PeerLostError, match="rank 3 cannot be reached"):
                await receiving
        else:
            await group[1].send(np.array(7), 0)
            assert (await receiving).data == 7
            assert stranger not in endpoint.departures
