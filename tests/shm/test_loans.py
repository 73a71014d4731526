"""Buffers that a peer reads where they lie: late readers, cancelled sends, and readers that cannot."""

import asyncio
import itertools
import os
import random
import resource
import time
from collections import Counter

import numpy as np
import pytest

import aiocoll
from support.groups import PATIENCE, assert_same, total, values
from support.links import POISON, KiB, MiB, pattern
from support.processes import stop
from support.shm import cell_bytes, forbid_reading_processes


def shared_copy(ctx, array):
    shared = ctx.empty(array.shape, array.dtype)
    shared[...] = array
    return shared


async def send_to_a_stopped_rank(ctx, count, nbytes):
    resume = await stop(ctx, [1])
    if ctx.rank:
        for seed in range(count):
            assert_same((await ctx.recv(src=0)).data, pattern(nbytes, seed))
        return
    for seed in range(count):
        data = shared_copy(ctx, pattern(nbytes, seed))
        await ctx.send(data, 1, timeout=PATIENCE)
        data[:] = POISON
    resume()


@pytest.mark.slow
@pytest.mark.parametrize(("count", "nbytes"), [(2, 300 * KiB), (100, 8 * KiB)])
def test_a_small_send_does_not_wait_for_its_reader(count, nbytes):
    aiocoll.spawn(send_to_a_stopped_rank, 2, count, nbytes, transport="shm")


async def lend_to_a_stopped_rank(ctx):
    other = await ctx.split(0)  # which keeps the link open
    resume = await stop(ctx, [2])
    if ctx.rank == 2:
        return
    if not ctx.rank:
        data = ctx.empty(512 * KiB, "u1")
        for _ in range(2):  # all the cells that one reader may hold
            await ctx.send(data, 2)
        with pytest.raises(aiocoll.CollectiveTimeoutError) as caught:
            await ctx.send(data, 2, timeout=0.05)
        assert list(caught.value.missing) == [2]
        lent = ctx.send(data, 2)
    async with await ctx.shrink(exclude=[2]):
        if not ctx.rank:
            with pytest.raises(aiocoll.PeerLostError):
                await asyncio.wait_for(lent, PATIENCE)
            resume()
    del other


@pytest.mark.slow
def test_a_lent_send_waits_for_its_reader_by_name_and_fails_if_that_is_excluded():
    aiocoll.spawn(lend_to_a_stopped_rank, 3, transport="shm")


async def die_with_a_loan_out(ctx):
    """The sleeps only make it likely that the reader finds the loan before it hears of the death."""
    for _ in range(2):
        await swap_large_pieces(ctx)
    await ctx.barrier()
    data = np.ones(4 * MiB, "u1")
    if ctx.rank:
        sending = asyncio.ensure_future(ctx.send(data, 0))
        time.sleep(0.1)
        await asyncio.wait([sending], timeout=0.05)
        os._exit(1)
    time.sleep(0.05)
    receiving = ctx.recv(data, 1)
    time.sleep(0.3)
    await receiving


async def lend_while_another_dies(ctx):
    pieces = ctx.empty((3, 512 * KiB), "u1")
    await ctx.alltoall(pieces)
    await ctx.barrier()
    time.sleep([0.2, 0, 0.1][ctx.rank])
    if ctx.rank == 2:
        os._exit(1)
    call = ctx.alltoall(pieces)
    time.sleep(0.4 * ctx.rank)
    await call


@pytest.mark.slow
@pytest.mark.parametrize(("program", "size"), [(die_with_a_loan_out, 2), (lend_while_another_dies, 3)])
def test_a_loan_that_a_death_spoils_is_reported_as_that_death(program, size):
    *errors, _ = aiocoll.spawn(program, size, transport="shm", progress="loop", return_exceptions=True)
    assert [(type(error), list(error.ranks)) for error in errors] == [(aiocoll.PeerLostError, [size - 1])] * (
        size - 1
    )


async def cancel_before_the_reader_resumes(ctx):
    landing = np.zeros(200 * KiB, np.uint8)
    receiving = ctx.rank and ctx.recv(landing, 0)
    resume = await stop(ctx, [1])
    if ctx.rank:
        with pytest.raises(aiocoll.AbortedError, match="rank 0 gave up sending"):
            await receiving
        assert not landing.any()
    else:
        sending = ctx.send(data := shared_copy(ctx, pattern(200 * KiB)), 1)
        sending.cancel()
        await asyncio.gather(sending, return_exceptions=True)
        del data, sending
        resume()
    assert_same(await ctx.allreduce(values(ctx.rank, 100_000)), total(2, 100_000))


@pytest.mark.slow
def test_a_cancelled_send_ends_at_once_and_its_freed_buffer_is_not_read():
    aiocoll.spawn(cancel_before_the_reader_resumes, 2, transport="shm", progress="loop")


async def overwrite_under_the_reader(ctx, shared):
    """Cancels ever nearer to the end of the reading, until many calls have fallen on each side of it."""
    data, outcomes, delay = pattern(256 * KiB if shared else 4 * MiB), Counter(), 1e-4
    mine, both = ctx.empty(data.shape, "u1") if shared else data.copy(), np.empty((2, len(data)), "u1")
    for tag in itertools.count():
        mine[:], both[0] = data, 0
        await ctx.barrier()
        if shared:
            call = ctx.broadcast(both[0] if ctx.rank else mine, tag=tag)
        else:
            call = ctx.allgather(mine, out=both, tag=tag)
        if not ctx.rank:
            due = time.perf_counter() + delay * random.uniform(0.5, 1.5)
            while time.perf_counter() < due and not call.done():
                if not shared:  # only the loop answers the peer's grant
                    await asyncio.sleep(0)
            if call.cancel():
                mine[-4096:] = POISON
        (outcome,) = await asyncio.gather(call, return_exceptions=True)
        if ctx.rank and type(outcome) is np.ndarray:
            assert_same(both[0], data)
        seen = await ctx.broadcast_object(type(outcome).__name__, 1)
        outcomes[seen] += 1
        delay *= 0.8 if seen == "ndarray" else 1.25
        if min(outcomes["ndarray"], outcomes["AbortedError"]) >= (150 if shared else 20):
            break
    return set(outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False], ids=["heap", "process"])
def test_bytes_that_change_while_they_are_read_are_never_delivered(shared):
    _, outcomes = aiocoll.spawn(overwrite_under_the_reader, 2, shared, transport="shm", progress="loop")
    assert outcomes == {"ndarray", "AbortedError"}


async def swap_large_pieces(ctx):
    count = 4 * MiB // 8
    expected = np.stack([values(peer, (2, count))[ctx.rank] for peer in range(2)])
    assert_same(await ctx.alltoall(values(ctx.rank, (2, count))), expected)


async def in_a_sandbox(ctx, rounds_before, kills):
    for _ in range(rounds_before):
        await swap_large_pieces(ctx)
    forbid_reading_processes(kills=kills)
    for _ in range(3):
        await swap_large_pieces(ctx)


@pytest.mark.slow
@pytest.mark.parametrize("rounds_before", [0, 2], ids=["from_the_start", "later"])
def test_where_reading_processes_is_forbidden_cells_serve_in_silence(rounds_before, capfd):
    aiocoll.spawn(in_a_sandbox, 2, rounds_before, False, transport="shm")
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_single_copy_off_keeps_clear_of_a_sandbox_that_kills():
    aiocoll.spawn(in_a_sandbox, 2, 0, True, transport="shm", single_copy=False)
    with pytest.raises(aiocoll.PeerLostError, match="SIGSYS"):
        aiocoll.spawn(in_a_sandbox, 2, 0, True, transport="shm")


async def without_address_space(ctx):
    skipped, data = ctx.empty(200 * MiB if not ctx.rank else 1, "u1"), shared_copy(ctx, pattern(2 * MiB))
    landing = np.zeros_like(data)
    await ctx.barrier()
    if ctx.rank:
        with open("/proc/self/statm") as statm:
            used = int(statm.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 64 * MiB, resource.RLIM_INFINITY))
    for _ in range(2):
        landing[:] = 0
        await (ctx.recv(landing, 0) if ctx.rank else ctx.send(data, 1))
        assert not ctx.rank or np.array_equal(landing, data)
    del skipped
    return cell_bytes(ctx)


def test_a_reader_that_cannot_map_the_heap_gets_copies():
    copied, _ = aiocoll.spawn(without_address_space, 2, transport="shm")
    assert copied > 0
