"""Loading kernels waits for all work on the GPU, and blocks every other CUDA call meanwhile."""

import asyncio

import numpy as np
import pytest

import aiocoll
from aiocoll_transports.devices.cuda import kernels, modules
from machine import (
    DEVICES,
    LONG,
    copy_later,
    cupy,
    holding,
    new_stream,
    pair,
    stays_pending,
    to_gpu,
    to_host,
    until,
)
from support.groups import assert_same, run_strictly, total, values

pytestmark = pytest.mark.queues


@pytest.fixture
def loaded(monkeypatch):
    """The process's modules, of which there are none at first."""
    monkeypatch.setattr(modules, "_loaded", fresh := {})
    _kept.append(fresh)
    return fresh


_kept = []


def test_the_loop_turns_and_takes_calls_while_a_load_waits_for_unrelated_work(knobs, loaded):
    async def test(a, b):
        unrelated, own, late = new_stream(), new_stream(), to_gpu(values(0, LONG))
        firsts = [to_gpu(values(rank, 9, np.int32), rank) for rank in (0, 1)]
        seconds = to_gpu(np.zeros(LONG)), to_gpu(values(1, LONG), 1)
        with holding(unrelated):
            copy_later(unrelated, seconds[0], late)
            loading = asyncio.create_task(aiocoll.cuda.warm_up("int32", device=0))
            await until(lambda: knobs.loading)
            calls = [ctx.allreduce(firsts[ctx.rank], stream=None if ctx.rank else own) for ctx in (a, b)]
            calls += a.allreduce(seconds[0], stream=unrelated), b.allreduce(seconds[1])
            calls.append(asyncio.create_task(aiocoll.cuda.wait(own)))
            await stays_pending(loading, *calls)
        await asyncio.gather(loading, *calls)
        assert_same(to_host(firsts[0]), total(2, 9, np.int32))
        assert_same(to_host(seconds[0]), total(2, LONG))

    pair(test)
    assert not knobs.stalls


def test_a_call_that_is_under_way_waits_out_a_load(knobs, loaded):
    async def test(a, b):
        stream, bufs = new_stream(), [to_gpu(values(rank, LONG), rank) for rank in (0, 1)]
        with holding(stream):
            calls = a.allreduce(bufs[0], stream=stream), b.allreduce(bufs[1])
            loading = asyncio.create_task(aiocoll.cuda.warm_up("int16", device=0))
            await until(lambda: knobs.loading)
            await stays_pending(*calls)
        await asyncio.gather(loading, *calls)
        assert_same(to_host(bufs[0]), total(2, LONG))

    pair(test)
    assert not knobs.stalls


def test_a_call_is_cancelled_at_once_during_a_load(knobs, loaded):
    async def test(a, b):
        buf = to_gpu(np.ones(9))
        with holding(new_stream()):
            loading = asyncio.create_task(aiocoll.cuda.warm_up("int16", device=0))
            await until(lambda: knobs.loading)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(a.allreduce(buf), 0.02)
            with pytest.raises(aiocoll.AbortedError):
                await b.allreduce(np.ones(9))
            loading.cancel()
        await aiocoll.cuda.warm_up("int16", device=0)

    pair(test)


def test_after_warming_up_no_call_loads_anything(loaded):
    async def use(ctx):
        for dtype in "float32", "float16":
            data = values(ctx.rank, (4, 6), dtype)
            for algorithm in "auto", "cuda_two_shot":
                await ctx.allreduce(to_gpu(data.T, ctx.rank), "avg", algorithm=algorithm)

    async def main():
        await asyncio.gather(*(aiocoll.cuda.warm_up(device=device) for device in range(DEVICES)))
        before = set(loaded)
        async with aiocoll.local_group(2) as contexts:
            await asyncio.gather(*map(use, contexts))
        assert set(loaded) == before

    run_strictly(main())


def test_types_and_devices_as_people_write_them(loaded):
    async def main():
        last = DEVICES - 1
        for device in last, str(last), f"cuda:{last}", f" CUDA:{last}", cupy.cuda.Device(last):
            await aiocoll.cuda.warm_up(np.float32, "torch.float32", cupy.float32, device=device)
        for device in None, "cuda":
            with cupy.cuda.Device(last):
                warming = aiocoll.cuda.warm_up("f4", device=device)
            await warming
        assert {device for device, _ in loaded} == {last}
        assert {module.dtype for _, module in loaded if module != kernels.COPIES} == {np.dtype("float32")}

        with pytest.raises(ValueError, match="device='cpu' is not a GPU"):
            aiocoll.cuda.warm_up(device="cpu")
        with pytest.raises(ValueError, match=f"there is no GPU 99: this process sees {DEVICES}"):
            await aiocoll.cuda.warm_up(device=99)
        with pytest.raises(TypeError, match="dtype='float33' is not a type"):
            aiocoll.cuda.warm_up("float33")
        with pytest.raises(TypeError, match="cannot be reduced"):
            aiocoll.cuda.warm_up("U3")

    run_strictly(main())
