"""The GPUDirect route, with a stand-in for the RDMA link that writes by dma-buf or by address."""

import asyncio
import os
from types import SimpleNamespace

import numpy as np
import pytest

from aiocoll import testing
from aiocoll._gpu import direct
from aiocoll_transports.devices.cuda import gpudirect
from machine import (
    LONG,
    SMALL_WORKSPACE,
    check,
    cupy,
    holding,
    own_streams,
    pair,
    run,
    stays_pending,
    to_gpu,
    to_host,
    until,
)
from support.calls import Case
from support.groups import assert_same, total, values

APART = {"hosts": ["a", "b", "c"], "gpudirect": True, "cuda_workspace_size": SMALL_WORKSPACE}


class Adapter:
    def __init__(self, ways):
        self.ways, self.windows, self.used, self.rails = ways, {}, set(), set()
        self.flowing = None

    def share(self, memory):
        way = "peermem" if memory.dmabuf is None else "dma-buf"
        if way not in self.ways:
            raise OSError("refused")
        self.used.add(way)
        file = None if memory.dmabuf is None else os.dup(memory.dmabuf)
        handle = os.urandom(8)
        self.windows[handle] = memory, file

        def close():
            self.windows.pop(handle)
            if file is not None:
                os.close(file)

        return SimpleNamespace(handle=handle, close=close)

    def nearest_rail(self, pci_address):
        return ["0000:1a:00.0", "0000:1b:00.0"].index(pci_address)

    def put(self, window, offset, theirs, their_offset, nbytes, rail):
        (source, source_file), (target, target_file) = self.windows[window.handle], self.windows[theirs]
        assert offset + nbytes <= source.nbytes
        assert their_offset + nbytes <= target.nbytes
        self.rails.add(rail)

        async def write():
            await asyncio.sleep(0.0005)
            if self.flowing is not None:
                await self.flowing.wait()
            if source_file is None:
                runtime = cupy.cuda.runtime
                runtime.memcpy(target.address + their_offset, source.address + offset, nbytes, 4)
            else:
                os.pwrite(target_file, os.pread(source_file, nbytes, offset), their_offset)

        return asyncio.create_task(write())


@pytest.fixture
def adapter(knobs, monkeypatch):
    adapter = Adapter({"dma-buf", "peermem"})
    monkeypatch.setattr(direct, "rdma_link", lambda channel: adapter)
    yield adapter
    assert not adapter.windows


@pytest.mark.parametrize(
    ("ways", "used"), [({"dma-buf", "peermem"}, {"dma-buf"}), ({"peermem"}, {"peermem"}), (set(), set())]
)
def test_dma_buf_else_peermem_else_staging(knobs, adapter, ways, used):
    adapter.ways = ways
    calls = "allreduce", "reduce_scatter", "allgather", "broadcast", "alltoall", "scan"
    stats = run(lambda ctx: check(ctx, [Case(call, shape=(3, 20_001)) for call in calls]), 3, **APART)
    assert adapter.used == used
    assert ("gpudirect" in stats[0].gpu_routes[1]) == bool(used) == bool(knobs.flushes)
    assert adapter.rails == ({0, 1} if used else set())
    assert sum(rank.bytes_sent for rank in stats) == sum(rank.bytes_received for rank in stats)


def test_it_is_used_only_if_asked_for_and_between_gpus(adapter):
    cases = [Case("allreduce", shape=(LONG,))]
    for on_host, options in ((), APART | {"gpudirect": False}), ((1, 2), APART):
        stats = run(lambda ctx, on_host=on_host: check(ctx, cases, on_host), 3, **options)
        assert {route for sent in stats[0].gpu_routes.values() for route in sent} == {"staged"}


def test_no_payload_touches_the_host(knobs, adapter):
    async def rank(ctx):
        buf = to_gpu(values(ctx.rank, LONG), ctx.rank)
        await ctx.barrier()
        knobs.host_accesses = 0
        await ctx.allreduce(buf)
        await ctx.barrier()
        assert not knobs.host_accesses
        await ctx.barrier()
        assert_same(to_host(buf), total(3, LONG))

    run(rank, 3, **APART | {"cuda_workspace_size": 16 * SMALL_WORKSPACE})


@pytest.mark.overlap
def test_messages_take_it_too_and_a_cancelled_recv_keeps_the_place_that_it_named(adapter):
    async def test(a, b):
        source, target = to_gpu(values(0, 3 * LONG)), to_gpu(np.zeros(3 * LONG), 1)
        workspace = b._member.gpu_runtime.gpus[1].workspace
        everything, before = np.empty(workspace.nbytes, np.uint8), a.stats().gpu_routes[1]["gpudirect"]
        with holding(*own_streams(a, 0)):
            sending, receiving = a.send(source, 1), asyncio.create_task(b.recv(target))
            await until(lambda: workspace.take(everything) is None)
            testing.stall(a)
            receiving.cancel()
            await asyncio.wait([receiving])
            await stays_pending(sending)
            assert workspace.take(everything) is None
            testing.resume(a)
            await until(lambda: workspace.take(everything) is not None)
        await asyncio.gather(sending, b.recv(target))
        assert_same(to_host(target), values(0, 3 * LONG))
        assert a.stats().gpu_routes[1]["gpudirect"] - before == source.nbytes

    pair(test, **APART | {"hosts": ["a", "b"]})


def test_a_gpu_that_cannot_flush_the_adapters_writes_stages(adapter, monkeypatch):
    monkeypatch.setattr(gpudirect, "_attribute", lambda device, attribute: 0)
    stats = run(lambda ctx: check(ctx, [Case("allreduce", shape=(LONG,))]), 3, **APART)
    assert {route for sent in stats[0].gpu_routes.values() for route in sent} == {"staged"}


def test_a_receiver_waits_for_the_write(adapter):
    async def rank(ctx):
        adapter.flowing = adapter.flowing or asyncio.Event()
        call = ctx.broadcast(to_gpu(np.full(5000, ctx.rank + 1.0), ctx.rank))
        await stays_pending(call)
        await ctx.barrier(tag="both have looked")
        adapter.flowing.set()
        assert_same(to_host(await call), np.ones(5000))

    run(rank, 3, **APART)
