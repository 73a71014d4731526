"""Replicas reduced and filled by NCCL. Without a GPU it is a stand-in."""

import contextlib
import ctypes
import threading

import numpy as np
import pytest

import aiocoll
import machine
from aiocoll_transports.devices.cuda import nccl as binding
from machine import check, cupy, holding, new_stream, own_streams, run, stays_pending, to_gpu, to_host, until
from support.calls import Case
from support.groups import PATIENCE, assert_same


class SimulatedNccl:
    """Stands in for the library: float32 sums and broadcasts, done by way of the host when a group ends."""

    def __init__(self):
        self.groups, self.status = [], 0
        self.ncclGetErrorString = lambda status: b"unhandled system error"

    def before_writing(self):
        pass

    def ncclCommInitAll(self, communicators, count, devices):
        communicators[:] = [device + 1 for device in devices[:count]]
        return 0

    def ncclGroupStart(self):
        self.calls = []
        return 0

    def ncclReduce(self, source, target, count, kind, op, root, communicator, stream):
        assert (kind, op, root, communicator.value) == (7, 0, 0, len(self.calls) + 1)
        self.calls.append(("reduce", source.value, target.value, 4 * count.value, stream.value))
        return 0

    def ncclBroadcast(self, source, target, count, kind, root, communicator, stream):
        assert (kind, root, communicator.value) == (1, 0, len(self.calls) + 1)
        self.calls.append(("broadcast", source.value, target.value, count.value, stream.value))
        return 0

    def ncclGroupEnd(self):
        name, _, _, nbytes, _ = self.calls[0]
        runtime, data = cupy.cuda.runtime, np.empty((len(self.calls), nbytes), np.uint8)
        for row, (_, source, _, _, stream) in zip(data, self.calls, strict=True):
            runtime.memcpyAsync(row.ctypes.data, source, nbytes, runtime.memcpyDefault, stream)
        result = data.view(np.float32).sum(0) if name == "reduce" else data[0]
        self.before_writing()
        for _, _, target, _, stream in self.calls[: 1 if name == "reduce" else None]:
            runtime.memcpyAsync(target, result.ctypes.data, nbytes, runtime.memcpyDefault, stream)
        self.groups.append(name)
        return self.status


@pytest.fixture
def nccl(monkeypatch):
    """The stand-in, or None on hardware."""
    if machine.DEVICES < 2:
        pytest.skip("needs two GPUs")
    if not machine.knobs:
        try:
            binding._library()
        except OSError:
            pytest.skip("needs NCCL")
        return None
    library = SimulatedNccl()
    monkeypatch.setattr(binding, "_library", lambda: library)
    monkeypatch.setattr("aiocoll._gpu.nccl._cliques", {})
    return library


def two_replicas():
    return aiocoll.Replicas([to_gpu(np.ones(9, np.float32), device) for device in (0, 1)])


def test_nccl_reduces_and_fills_replicas_when_asked(nccl):
    cases = [Case("allreduce", replicas=2), Case("allreduce", op="max", replicas=2, out=True)]
    run(lambda ctx: check(ctx, cases), 1)
    assert not (nccl and nccl.groups)
    run(lambda ctx: check(ctx, cases), 1, cuda_nccl=True)
    assert not nccl or nccl.groups == ["reduce", "broadcast", "broadcast"]


def test_asking_for_nccl_without_it_says_what_to_install(knobs, nccl, monkeypatch):
    monkeypatch.setattr(binding, "_library", lambda: ctypes.CDLL("libnccl.so.0"))
    with pytest.raises(aiocoll.DeviceError, match="pip install nvidia-nccl"):
        run(lambda ctx: ctx.allreduce(two_replicas()), 1, cuda_nccl=True)


def test_its_failure_is_named_and_leaves_the_gpus_usable(knobs, nccl):
    nccl.status = 2
    with pytest.raises(aiocoll.DeviceError, match=r"NCCL failed on GPUs \(0, 1\): unhandled system error"):
        run(lambda ctx: ctx.allreduce(two_replicas()), 1, cuda_nccl=True)
    nccl.status = 0
    [replicas] = run(lambda ctx: ctx.allreduce(two_replicas()), 1, cuda_nccl=True)
    assert_same(to_host(replicas[1]), np.full(9, 2, np.float32))


@pytest.mark.parametrize("slow", ["ncclCommInitAll", "ncclGroupEnd"])
def test_the_loop_turns_while_nccl_connects(knobs, nccl, slow):
    original, entered, turned = getattr(nccl, slow), threading.Event(), threading.Event()

    def slowly(*args):
        entered.set()
        assert turned.wait(PATIENCE), "the loop was blocked"
        return original(*args)

    async def rank(ctx):
        call = ctx.allreduce(two_replicas())
        await until(entered.is_set)
        turned.set()
        assert_same(to_host((await call)[1]), np.full(9, 2, np.float32))

    setattr(nccl, slow, slowly)
    run(rank, 1, cuda_nccl=True)


def test_nccl_follows_the_callers_stream_and_is_waited_for(knobs, nccl):
    async def rank(ctx):
        first, second = to_gpu(np.ones(9)), to_gpu(np.zeros(9), 1)
        await ctx.allreduce(aiocoll.Replicas([first, second]), "max")
        with cupy.cuda.Device(1):
            stream = new_stream()
        with contextlib.ExitStack() as writes:
            nccl.before_writing = lambda: writes.enter_context(holding(*own_streams(ctx, 1)))
            with holding(stream):
                with cupy.cuda.Device(1), stream:
                    call = ctx.broadcast(aiocoll.Replicas([first, second]))
                await stays_pending(call)
                assert nccl.groups == ["broadcast"]
            await until(lambda: len(nccl.groups) == 2)
            await stays_pending(call)
        await call
        assert_same(to_host(second), np.ones(9))

    run(rank, 1, cuda_nccl=True)
