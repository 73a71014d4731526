"""torch's CUDA tensors. Without a GPU they are stand-ins: torch's layouts over simulated memory."""

import asyncio
import importlib
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import aiocoll
import machine
from aiocoll_transports.devices.cuda import driver
from machine import LONG, copy_later, cupy, holding, pair, run, stays_pending, to_gpu, to_host, until
from support.groups import PATIENCE, assert_same, run_strictly, total, values

torch = pytest.importorskip("torch")
if not machine.knobs and not torch.cuda.is_available():
    pytest.skip("this torch has no CUDA", allow_module_level=True)


class StandIn(torch.Tensor):
    is_cuda = True

    @property
    def device(self):
        return torch.device("cuda", self.memory.device.id)

    def data_ptr(self):
        return self.memory.data.ptr

    def new_empty(self, shape, dtype):
        name = str(dtype).removeprefix("torch.")
        return as_tensor(to_gpu(np.empty(shape, name), self.device.index))


def as_tensor(array):
    dtype, strides = getattr(torch, array.dtype.name), [stride // array.itemsize for stride in array.strides]
    if not machine.knobs:
        return torch.from_dlpack(array.view(f"i{array.itemsize}")).view(dtype)
    tensor = torch.empty_strided(array.shape, strides, dtype=dtype, device="meta").as_subclass(StandIn)
    tensor.memory = array
    return tensor


def as_numpy(tensor, dtype):
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), 2**40, tensor, tensor.device.index)
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    return to_host(cupy.ndarray(tuple(tensor.shape), dtype, cupy.cuda.MemoryPointer(memory, 0), strides))


class StandInStream:
    def __init__(self, device=0):
        self.device = torch.device("cuda", device)
        with cupy.cuda.Device(device):
            self.inner = machine.new_stream()
        self.cuda_stream = self.inner.ptr


class StandInEvent:
    cuda_event = 0

    def __init__(self, blocking=False):
        self.blocking = blocking

    def record(self, stream):
        with cupy.cuda.Device(stream.device.index):
            self.inner = stream.inner.record(cupy.cuda.Event(block=self.blocking))
        self.device, self.cuda_event = stream.device, self.inner.ptr


@pytest.fixture(autouse=True)
def current_streams(monkeypatch):
    """torch's current stream on each device: a new one, which a test may hold or replace."""
    return use_new_streams(monkeypatch)


def use_new_streams(monkeypatch):
    if machine.knobs:
        monkeypatch.setattr(torch.cuda, "Stream", StandInStream)
        monkeypatch.setattr(torch.cuda, "Event", StandInEvent)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    streams = [torch.cuda.Stream(device) for device in range(machine.DEVICES)]
    monkeypatch.setattr(torch.cuda, "current_stream", lambda at: streams[getattr(at, "index", at)])
    return streams


def as_cupy(stream):
    return SimpleNamespace(ptr=stream.cuda_stream, device_id=stream.device.index)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_in_place_and_allocated_results(dtype):
    async def rank(ctx):
        tensor = as_tensor(to_gpu(values(ctx.rank, (4, 6), dtype).T, ctx.rank))
        gathered = await ctx.allgather(tensor)
        assert (gathered.device, gathered.dtype) == (tensor.device, tensor.dtype)
        assert_same(as_numpy(gathered, dtype), np.stack([values(rank, (4, 6), dtype).T for rank in (0, 1)]))
        assert await ctx.allreduce(tensor) is tensor
        assert_same(as_numpy(tensor, dtype), total(2, (4, 6), dtype).T)

    run(rank, 2)


def test_a_tensor_follows_torchs_current_stream(current_streams):
    async def test(a, b):
        stream, late, buf = as_cupy(current_streams[0]), to_gpu(values(0, LONG)), to_gpu(np.zeros(LONG))
        tensor = as_tensor(buf)
        with holding(stream):
            copy_later(stream, buf, late)
            calls = a.allreduce(tensor), b.allreduce(values(1, LONG))
            await stays_pending(*calls)
        await asyncio.gather(*calls)
        assert_same(to_host(buf), total(2, LONG))

    pair(test)


@pytest.mark.overlap
def test_a_new_tensor_follows_the_stream_whose_pool_it_came_from(current_streams):
    async def test(a, b):
        with holding(as_cupy(current_streams[0])):
            receiving = a.recv(like=as_tensor(to_gpu(np.ones(1))))
            await b.send(np.ones(9), 0)
            await stays_pending(receiving)
        assert_same(as_numpy((await receiving).data, np.float64), np.ones(9))

    pair(test)


@pytest.mark.overlap
def test_a_streamed_tensor_follows_the_stream_that_was_current_at_the_call(current_streams, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: machine.DEVICES)

    async def rank(ctx):
        at_call, tensor = current_streams[0], await ctx.allreduce(as_tensor(to_gpu(np.ones(9))))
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
    tensors = [as_tensor(to_gpu(values(rank, LONG), rank)) for rank in (0, 1)]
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


async def use_the_backend(ctx, path):
    importlib.import_module("aiocoll.torch")
    use_new_streams(pytest.MonkeyPatch())
    dist, count = torch.distributed, 2 * LONG
    dist.init_process_group("aiocoll", init_method=f"file://{path}", rank=ctx.rank, world_size=2)
    mine, first = (as_tensor(to_gpu(values(ctx.rank, count), ctx.rank)) for _ in range(2))
    dist.broadcast(first, 0)
    assert_same(as_numpy(first, np.float64), values(0, count))
    dist.all_reduce(mine)
    assert_same(as_numpy(mine, np.float64), total(2, count))
    dist.recv(mine, 0) if ctx.rank else dist.send(first, 1)
    assert_same(as_numpy(mine, np.float64), values(0, count) if ctx.rank else total(2, count))
    dist.destroy_process_group()


def test_the_torch_backend(tmp_path):
    aiocoll.spawn(use_the_backend, 2, tmp_path / "store")


def test_a_lazily_conjugated_tensor_cannot_follow_another_stream(monkeypatch):
    async def main(ctx):
        tensor = as_tensor(to_gpu(values(0, 4, np.complex64)))
        monkeypatch.setattr(tensor, "is_conj", lambda: True, raising=False)
        with pytest.raises(ValueError, match="cannot follow stream="):
            ctx.allgather(tensor, stream=machine.new_stream())

    run(main, 1)
