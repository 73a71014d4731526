"""Device errors, exhausted memory, cancelling, deaths and bad input."""

import asyncio
import re

import numpy as np
import pytest

import aiocoll
from aiocoll import testing
from aiocoll.algorithms._presets import PRESETS
from aiocoll.algorithms._registry import ALGORITHMS
from machine import (
    COUNTS,
    LONG,
    ROUTES,
    cupy,
    holding,
    new_stream,
    own_streams,
    pair,
    run,
    stays_pending,
    to_gpu,
    to_host,
    until_device_has_work,
)
from support.clock import count_time_in_turns
from support.groups import assert_same, assert_usable, run_strictly, total, values

pytestmark = pytest.mark.queues
ILLEGAL_ADDRESS = 700


async def assert_usable_on_gpu(*contexts):
    calls = [ctx.allreduce(to_gpu(values(ctx.rank, LONG), ctx.rank)) for ctx in contexts]
    for result in await asyncio.gather(*calls):
        assert_same(to_host(result), total(2, LONG))


@COUNTS
@pytest.mark.parametrize("when", ["kernel", "waiting"])
def test_a_device_error_reaches_the_task_and_aborts_the_peers(knobs, count, when):
    async def test(a, b):
        buf = to_gpu(values(0, count))
        with holding(*own_streams(a, 0)):
            calls = (
                a.allreduce(buf, algorithm="all_to_one"),
                b.allreduce(values(1, count), algorithm="all_to_one"),
            )
            if when == "kernel":
                knobs.fail_launches = 1
            else:
                await stays_pending(*calls)
                knobs.error[0] = ILLEGAL_ADDRESS
        mine, theirs = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(mine, aiocoll.DeviceError)
        assert re.search("GPU 0 failed: (cudaErrorIllegalAddress|CUDA_ERROR_ILLEGAL_ADDRESS)", str(mine))
        assert isinstance(theirs, aiocoll.AbortedError)
        assert theirs.rank == 0

        with pytest.raises(aiocoll.DeviceError):
            a.allreduce(buf)
        with pytest.raises(aiocoll.AbortedError):
            await b.allreduce(values(1, count))
        await asyncio.gather(assert_usable(a), assert_usable(b))

    pair(test)


def test_wait_raises_a_device_error(knobs):
    async def main():
        stream = new_stream()
        with holding(stream):
            waiting = asyncio.create_task(aiocoll.cuda.wait(stream))
            await stays_pending(waiting)
            knobs.error[0] = ILLEGAL_ADDRESS
            with pytest.raises(aiocoll.DeviceError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
                await waiting

    run_strictly(main())


def test_a_workspace_that_does_not_fit_is_a_clear_error():
    async def rank(ctx):
        await ctx.allreduce(np.ones(9) if ctx.rank else to_gpu(np.ones(9)))

    mine, theirs = run(rank, 2, cuda_workspace_size="4TiB", return_exceptions=True)
    assert isinstance(mine, aiocoll.DeviceError)
    assert "GPU 0 is out of memory" in str(mine)
    assert "cuda_workspace_size" in str(mine)
    assert isinstance(theirs, aiocoll.AbortedError)


def test_a_result_that_does_not_fit_is_a_clear_error(knobs):
    async def rank(ctx):
        buf = to_gpu(np.zeros(5_000_001, np.uint8))
        knobs.refuse_memory = 1
        with (
            cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc),  # The default pool may have room left.
            pytest.raises(aiocoll.DeviceError, match=r"out of memory.*out="),
        ):
            ctx.allgather(buf)

    run(rank, 1)


@COUNTS
@ROUTES
@pytest.mark.parametrize("ending", ["cancel", "timeout"])
@pytest.mark.overlap
def test_a_failed_call_ends_only_once_the_device_has_let_go(count, ipc, ending):
    async def test(a, b):
        bufs = [to_gpu(values(rank, count), rank) for rank in (0, 1)]
        with holding(*own_streams(a, 0)):
            clock = count_time_in_turns()
            mine = asyncio.create_task(a.allreduce(bufs[0], timeout=10 if ending == "timeout" else None))
            theirs = b.allreduce(bufs[1])
            await until_device_has_work(a)
            if ending == "timeout":
                await stays_pending(mine)
                clock.skip(10)
            for _ in range(2 if ending == "cancel" else 0):
                mine.cancel()
                await stays_pending(mine)
            with pytest.raises(aiocoll.AbortedError):
                await theirs
            await stays_pending(mine)
        with pytest.raises(asyncio.CancelledError if ending == "cancel" else TimeoutError):
            await mine
        await assert_usable_on_gpu(a, b)

    pair(test, cuda_ipc=ipc)


@pytest.mark.parametrize("cancelled", [False, True])
@pytest.mark.overlap
def test_a_copy_from_pageable_memory_is_waited_for(cancelled):
    async def rank(ctx):
        out = await ctx.allreduce(to_gpu(np.zeros(9)))
        with holding(*own_streams(ctx, 0)):
            await stays_pending(call := ctx.allreduce(np.ones(9), out=out))
            if cancelled:
                call.cancel()
                await stays_pending(call)
        await asyncio.gather(call, return_exceptions=cancelled)
        assert_same(to_host(out), np.ones(9))

    run(rank, 1)


def test_a_step_that_fails_half_queued_is_waited_for():
    async def rank(ctx):
        buf, out = await ctx.allreduce(to_gpu(np.ones(9))), to_gpu(np.zeros(9))
        gpu = ctx._member.gpu_runtime.gpus[0]

        def copy_and_fail(*args, copy=gpu.copy):
            copy(*args)
            raise cupy.cuda.runtime.CUDARuntimeError(1)

        gpu.copy = copy_and_fail
        with holding(*gpu.streams):
            await stays_pending(call := ctx.allreduce(buf, out=out))
        with pytest.raises(aiocoll.DeviceError, match="cudaErrorInvalidValue"):
            await call

    run(rank, 1)


def test_a_call_that_waits_for_the_callers_stream_is_cancelled_at_once():
    async def test(a, b):
        stream, buf = new_stream(), to_gpu(np.ones(LONG))
        with holding(stream):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(a.allreduce(buf, stream=stream), 0.02)
            with pytest.raises(aiocoll.AbortedError):
                await b.allreduce(np.ones(LONG))
        await assert_usable_on_gpu(a, b)
        assert_same(to_host(buf), np.ones(LONG))

    pair(test)


@pytest.mark.overlap
def test_a_cancelled_sender_reuses_no_room_that_the_receiver_still_trusts():
    async def test(a, b):
        bufs = [to_gpu(values(rank, 4000), rank) for rank in (0, 1)]
        workspace, everything = a._member.gpu_runtime.gpus[0].workspace, np.empty(2**20, np.uint8)
        with holding(*own_streams(b, 1)):
            mine, theirs = a.broadcast(bufs[0]), b.broadcast(bufs[1])
            await until_device_has_work(b)
            testing.stall(b)
            mine.cancel()
            await asyncio.gather(mine, return_exceptions=True)
            await stays_pending()
            assert workspace.take(everything) is None
            testing.resume(b)
        await asyncio.gather(theirs, return_exceptions=True)
        await assert_usable_on_gpu(a, b)
        assert workspace.take(everything) is not None

    pair(test, cuda_workspace_size=2**20)


@ROUTES
def test_a_death_in_mid_transfer(ipc):
    async def rank(ctx):
        buf = to_gpu(values(ctx.rank, LONG), ctx.rank)
        if ctx.rank == 2:
            testing.kill(ctx, after_bytes=300)
        with pytest.raises(aiocoll.PeerLostError):
            await ctx.allreduce(buf)
        async with await ctx.shrink() as rest:
            await assert_usable_on_gpu(rest)
        return "recovered"

    assert run(rank, 3, cuda_ipc=ipc)[:2] == ["recovered"] * 2


def test_bad_input(monkeypatch):
    async def peek(group, buf):
        buf.array.sum()

    monkeypatch.setitem(ALGORITHMS["allreduce"], "peek", peek)

    async def rank(ctx):
        buf = to_gpu(np.ones(8))
        with pytest.raises(TypeError, match="stream=7 is not a CUDA stream"):
            ctx.allreduce(buf, stream=7)
        with pytest.raises(TypeError, match="stream=7 is not a CUDA stream"):
            ctx.broadcast_stream({}, stream=7)
        with pytest.raises(TypeError, match="stream_or_event='now' is not a CUDA stream"):
            aiocoll.cuda.wait("now")
        with pytest.raises(ValueError, match="out partly overlaps buf"):
            ctx.allreduce(buf[:6], out=buf[2:])
        with pytest.raises(ValueError, match=r"buf\[0\] and buf\[1\] share memory"):
            ctx.allreduce(aiocoll.Replicas([buf, buf]))
        with pytest.raises(ValueError, match="choose from auto, .*" + ", ".join(PRESETS)):
            ctx.allreduce(buf, algorithm="cuda")
        with pytest.raises(TypeError, match="is on a GPU"):
            await ctx.allreduce(buf, algorithm="peek")

    run(rank, 1)


@pytest.mark.parametrize("transport", ["inproc", "tcp"])
def test_calls_cancelled_at_random_neither_hang_nor_spoil_their_neighbours(transport):
    algorithms = ["ring_chunked", "recursive_doubling", "direct", "tree", "halving_doubling"]

    async def rank(ctx):
        random, succeeded = np.random.default_rng(ctx.rank), 0
        for _ in range(4):
            bufs = [values(ctx.rank, 20_000 + tag) for tag in range(len(algorithms))]
            bufs = [to_gpu(buf, ctx.rank) if random.random() < 0.8 else buf for buf in bufs]
            calls = [ctx.allreduce(buf, tag=tag, algorithm=algorithms[tag]) for tag, buf in enumerate(bufs)]
            sacrifice = random.integers(2 * len(calls))
            for _ in range(random.integers(60)):
                await asyncio.sleep(0)
            if sacrifice < len(calls):
                calls[sacrifice].cancel()
            for tag, result in enumerate(await asyncio.gather(*calls, return_exceptions=True)):
                if not isinstance(result, aiocoll.AbortedError | asyncio.CancelledError):
                    assert result is bufs[tag]
                    assert_same(to_host(result), total(3, 20_000 + tag))
                    succeeded += 1
            await ctx.barrier(tag="round")
        return succeeded

    assert min(run(rank, 3, transport=transport, cuda_workspace_size="256KiB")) >= 8
