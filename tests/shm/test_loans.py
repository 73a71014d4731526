"""Buffers that a peer reads where they lie: late readers, cancelled sends, and readers that cannot."""

import asyncio
import random
import resource
import time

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


async def send_to_a_stopped_rank(ctx):
    resume = await stop(ctx, [1])
    if ctx.rank:
        for seed in range(2):
            assert_same((await ctx.recv(src=0)).data, pattern(300 * KiB, seed))
        return
    for seed in range(2):
        data = shared_copy(ctx, pattern(300 * KiB, seed))
        await ctx.send(data, 1, timeout=PATIENCE)
        data[:] = POISON
    resume()


def test_a_small_send_does_not_wait_for_its_reader():
    aiocoll.spawn(send_to_a_stopped_rank, 2, transport="shm")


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


def test_a_cancelled_send_ends_at_once_and_its_freed_buffer_is_not_read():
    aiocoll.spawn(cancel_before_the_reader_resumes, 2, transport="shm", progress="loop")


async def overwrite_under_the_reader(ctx, shared):
    """One frame, so only the check after reading can notice. Returns the outcomes that this rank saw."""
    data, outcomes = pattern(256 * KiB), set()
    mine, landing = ctx.empty(data.shape, "u1") if shared else data.copy(), np.empty_like(data)
    for tag in range(400):
        mine[:], landing[:] = data, 0
        await ctx.barrier()
        call = ctx.broadcast(landing if ctx.rank else mine, tag=tag) if shared else None
        call = call or ctx.allgather(mine, out=(both := np.zeros((2, len(data)), "u1")), tag=tag)
        if not ctx.rank:
            due = time.perf_counter() + random.uniform(0, 50e-6)
            while time.perf_counter() < due:
                pass
            if call.cancel():
                mine[-4096:] = POISON
        (outcome,) = await asyncio.gather(call, return_exceptions=True)
        outcomes.add(type(outcome))
        if ctx.rank and type(outcome) is np.ndarray:
            assert_same(landing if shared else both[0], data)
    return outcomes


@pytest.mark.parametrize("shared", [True, False], ids=["heap", "process"])
def test_bytes_that_change_while_they_are_read_are_never_delivered(shared):
    _, outcomes = aiocoll.spawn(overwrite_under_the_reader, 2, shared, transport="shm", progress="loop")
    assert outcomes <= {np.ndarray, aiocoll.AbortedError}


async def swap_large_pieces(ctx):
    count = 2 * MiB // 8
    expected = np.stack([values(peer, (2, count))[ctx.rank] for peer in range(2)])
    assert_same(await ctx.alltoall(values(ctx.rank, (2, count))), expected)


async def in_a_sandbox(ctx, rounds_before, kills):
    for _ in range(rounds_before):
        await swap_large_pieces(ctx)
    forbid_reading_processes(kills=kills)
    for _ in range(3):
        await swap_large_pieces(ctx)


@pytest.mark.parametrize("rounds_before", [0, 2], ids=["from_the_start", "later"])
def test_where_reading_processes_is_forbidden_cells_serve_in_silence(rounds_before, capfd):
    aiocoll.spawn(in_a_sandbox, 2, rounds_before, False, transport="shm")
    assert capfd.readouterr() == ("", "")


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
