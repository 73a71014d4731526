"""An `Operation` is a coroutine to asyncio, but one that has started already."""

import asyncio
import gc
import inspect
import pickle
import weakref
from collections.abc import Coroutine
from unittest import mock

import numpy as np
import pytest

import aiocoll
import aiocoll.blocking
from support.groups import LARGE, assert_same, assert_usable, on_both_loops, on_every_link, total, values


async def by_create_task(operations):
    return [await task for task in [asyncio.create_task(operation) for operation in operations]]


async def by_gather(operations):
    return await asyncio.gather(*operations)


async def by_wait_for(operations):
    return [await asyncio.wait_for(operation, 20) for operation in operations]


async def by_as_completed(operations):
    return sorted([await next_done for next_done in asyncio.as_completed(operations)], key=len)


async def by_task_group(operations):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(operation) for operation in operations]
        assert "allreduce" in repr(tasks[0])
    return [task.result() for task in tasks]


@on_both_loops
@pytest.mark.parametrize("finish", [by_create_task, by_gather, by_wait_for, by_as_completed, by_task_group])
def test_asyncio_takes_it(run, finish):
    counts = [1, 100, 100_000]

    async def rank(ctx):
        operations = [ctx.allreduce(values(ctx.rank, count)) for count in counts]
        assert all(isinstance(operation, Coroutine) for operation in operations)
        for result, count in zip(await finish(operations), counts, strict=True):
            assert_same(result, total(3, count))

    run(rank, 3)


@on_every_link
def test_it_advances_without_being_awaited(run):
    async def rank(ctx):
        buf = values(ctx.rank, LARGE)
        operation = ctx.allreduce(buf)
        while not operation.done():
            await asyncio.sleep(0.001)
        assert_same(buf, total(2, LARGE))
        assert not operation.cancel()
        assert await operation is buf

    run(rank, 2)


@pytest.mark.parametrize("name", ["allreduce", "allgather_object", "send", "agree"])
def test_methods_can_be_mocked_and_inspected_as_functions_can(name):
    method = getattr(aiocoll.Context, name)
    assert inspect.isfunction(method)
    assert weakref.ref(method)() is method is pickle.loads(pickle.dumps(method))
    for kind in aiocoll.Context, aiocoll.blocking.Context:
        double = getattr(mock.create_autospec(kind, instance=True), name)
        double(1, *[0] * (name == "send"))
        double.assert_called_once()
        with pytest.raises(TypeError, match="nonsense"):
            double(1, *[0] * (name == "send"), nonsense=1)


async def test_a_refusal_by_way_of_dunder_call_takes_its_place():
    async with aiocoll.local_group(2) as (first, second):
        with pytest.raises(TypeError, match="nonsense"):
            aiocoll.Context.allgather_object.__call__(first, 1, nonsense=1)
        with pytest.raises(aiocoll.AbortedError):
            await second.allgather_object(1, timeout=20)


async def test_cancel_and_done():
    async with aiocoll.local_group(2) as (ctx, _):
        operation = ctx.barrier(tag="alone")
        waiter = asyncio.create_task(operation)
        await asyncio.sleep(0)
        assert not operation.done()
        assert repr(operation) == "<Operation barrier #0 with tag 'alone', running>"
        assert operation.cancel()
        assert operation.done()
        assert not operation.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiter


async def test_messages_are_named_as_they_were_called():
    async with aiocoll.local_group(2) as (ctx, _):
        buf = np.zeros(LARGE)
        operations = {"send": ctx.send(buf, 1), "recv": ctx.recv(), "sendrecv": ctx.sendrecv(buf, 1)}
        ctx.abort()
        for name, operation in operations.items():
            with pytest.raises(aiocoll.ClosedError, match=f"^{name} "):
                await operation


async def test_one_that_is_never_awaited_warns():
    async with aiocoll.connect() as ctx:

        async def forget():
            ctx.barrier()
            await asyncio.sleep(0.01)

        with pytest.warns(RuntimeWarning, match="barrier #0 was never awaited"):
            await forget()


@on_both_loops
def test_a_run_of_calls_that_never_wait_still_yields(run):
    async def rank(ctx):
        timer, buf = asyncio.ensure_future(asyncio.sleep(0.002)), np.zeros(1)
        for _ in range(1_000_000):
            await ctx.allreduce(buf)
            if timer.done():
                break
        assert timer.done()

    run(rank, 1)


@on_every_link
def test_it_lets_go_of_its_buffers(run):
    async def rank(ctx):
        peer = 1 - ctx.rank
        for call in ctx.allreduce, ctx.broadcast, lambda buf: ctx.sendrecv(buf, peer, buf, peer):
            buf = values(ctx.rank, LARGE)
            alive = weakref.ref(buf)
            await call(buf)
            del buf
            await asyncio.sleep(0)
            await ctx.barrier()
            assert alive() is None

    gc.disable()
    try:
        run(rank, 2)
    finally:
        gc.enable()


@on_every_link
def test_an_error_in_a_custom_op_comes_out_and_aborts_the_peers(run):
    async def rank(ctx):
        def add(a, b, out):
            np.add(a, b + 0 // (ctx.rank - 1), out=out)

        with pytest.raises(ZeroDivisionError if ctx.rank == 1 else aiocoll.AbortedError):
            await ctx.allreduce(values(ctx.rank, LARGE), add)
        await assert_usable(ctx)

    run(rank, 3)
