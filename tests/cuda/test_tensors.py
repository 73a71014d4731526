"""torch's CUDA tensors, streams and events in the calls of a context."""

import asyncio
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import aiocoll
import machine
from aiocoll_transports.devices.cuda import driver
from machine import LONG, copy_later, cupy, holding, pair, run, stays_pending, to_gpu, until
from support.groups import PATIENCE, assert_same, run_strictly, total, values
from tensors import as_array, as_numpy, as_tensor, torch, use_stand_ins

pytestmark = pytest.mark.queues


@pytest.fixture(autouse=True)
def current_streams(monkeypatch):
    """torch's current stream on each device: a new one, which a test may hold or replace."""
    use_stand_ins(monkeypatch)
    streams = [torch.cuda.Stream(device) for device in range(machine.DEVICES)]
    monkeypatch.setattr(torch.cuda, "current_stream", lambda at: streams[getattr(at, "index", at)])
    return streams


def as_cupy(stream):
    return SimpleNamespace(ptr=stream.cuda_stream, device_id=stream.device.index)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_in_place_and_allocated_results(dtype):
    async def rank(ctx):
        tensor = as_tensor(values(ctx.rank, (4, 6), dtype).T, ctx.rank)
        gathered = await ctx.allgather(tensor)
        assert (gathered.device, gathered.dtype) == (tensor.device, tensor.dtype)
        assert_same(as_numpy(gathered, dtype), np.stack([values(rank, (4, 6), dtype).T for rank in (0, 1)]))
        assert await ctx.allreduce(tensor) is tensor
        assert_same(as_numpy(tensor, dtype), total(2, (4, 6), dtype).T)

    run(rank, 2)


def test_a_tensor_follows_torchs_current_stream(current_streams):
    async def test(a, b):
        stream, late, tensor = as_cupy(current_streams[0]), to_gpu(values(0, LONG)), as_tensor(np.zeros(LONG))
        with holding(stream):
            copy_later(stream, as_array(tensor), late)
            calls = a.allreduce(tensor), b.allreduce(values(1, LONG))
            await stays_pending(*calls)
        await asyncio.gather(*calls)
        assert_same(as_numpy(tensor), total(2, LONG))

    pair(test)


@pytest.mark.overlap
def test_a_new_tensor_follows_the_stream_whose_pool_it_came_from(current_streams):
    async def test(a, b):
        like = as_tensor(np.ones(1))
        with holding(as_cupy(current_streams[0])):
            receiving = a.recv(like=like)
            await b.send(np.ones(9), 0)
            await stays_pending(receiving)
        assert_same(as_numpy((await receiving).data, np.float64), np.ones(9))

    pair(test)


@pytest.mark.overlap
def test_a_streamed_tensor_follows_the_stream_that_was_current_at_the_call(current_streams, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: machine.DEVICES)

    async def rank(ctx):
        at_call, tensor = current_streams[0], await ctx.allreduce(as_tensor(np.ones(9)))
        with holding(as_cupy(at_call)):
            async with ctx.broadcast_stream({"weights": tensor}) as items:
                current_streams[0] = torch.cuda.Stream(0)
                await stays_pending(taking := asyncio.ensure_future(anext(items)))
                taking.cancel()
                await asyncio.wait([taking])

    run(rank, 1)


def test_waiting_for_torchs_streams_and_events(current_streams):
    async def main():
        stream, event = current_streams[-1], torch.cuda.Event()
        await aiocoll.cuda.wait(event)  # it has never been recorded
        with holding(as_cupy(stream)):
            event.record(stream)
            tasks = [asyncio.create_task(aiocoll.cuda.wait(given)) for given in (stream, event)]
            await stays_pending(*tasks)
        await asyncio.gather(*tasks)

    run_strictly(main())


@pytest.mark.parametrize("slow", ["getDeviceCount", "malloc", "hostAlloc"])
def test_the_loop_turns_while_cupy_is_loaded_and_memory_is_allocated(monkeypatch, slow):
    tensors = [as_tensor(values(rank, LONG), rank) for rank in (0, 1)]
    original, entered, turned = getattr(cupy.cuda.runtime, slow), threading.Event(), threading.Event()

    def slowly(*args):
        entered.set()
        assert turned.wait(PATIENCE), "the loop was blocked"
        return original(*args)

    async def rank(ctx):
        call = ctx.allreduce(tensors[ctx.rank])
        await until(entered.is_set)
        turned.set()
        await call

    monkeypatch.setattr(cupy.cuda.runtime, slow, slowly)
    driver.load.cache_clear()
    run(rank, 2, cuda_workspace_size="10MiB")
    assert_same(as_numpy(tensors[0], np.float64), total(2, LONG))


def test_a_lazily_conjugated_tensor_cannot_follow_another_stream(monkeypatch):
    async def main(ctx):
        tensor = as_tensor(values(0, 4, np.complex64))
        monkeypatch.setattr(tensor, "is_conj", lambda: True, raising=False)
        with pytest.raises(ValueError, match="cannot follow stream="):
            ctx.allgather(tensor, stream=machine.new_stream())

    run(main, 1)
