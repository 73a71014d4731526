"""GPU arrays for tests, and a way to hold a stream. Inputs are built and results compared in NumPy."""

import asyncio
import contextlib
import ctypes
import itertools
import sys
import threading

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import aiocoll
import simulation
from aiocoll.testing import run_ranks
from support import calls
from support.groups import PATIENCE, run_strictly


def _has_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    if hasattr(driver, "sim_unsupported"):
        return False
    if driver.cuInit(0) == 0:
        return True
    # The model must answer to the driver's name, which is now taken.
    sys.modules["_ctypes"].dlclose(driver._handle)
    return False


knobs = None if _has_gpu() else simulation.install()

import cupy  # noqa: E402

DEVICES = cupy.cuda.runtime.getDeviceCount()
# Elements of float32 that go by proposal, in several parts with `SMALL_WORKSPACE`.
LONG = 100_003
SMALL_WORKSPACE = 256 * 1024
# The mapped route is tested however real GPUs are joined.
OPTIONS = {"timeout": PATIENCE, "cuda_across_bridges": not knobs}
COUNTS = pytest.mark.parametrize("count", [100, LONG])
ROUTES = pytest.mark.parametrize("ipc", [True, False], ids=["mapped", "staged"])
TYPES = [np.dtype(dtype) for dtype in calls.NUMBERS]


def awkward(dtype, seed):
    """Every pair of special values, then random bits: subnormals, NaNs with payloads, and bools above 1."""
    random = np.random.default_rng(seed).integers(0, 256, 3000 * dtype.itemsize, np.uint8).view(dtype)
    if dtype.kind in "fVc":
        real = random.view(random.real.dtype)
        special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-40, 6e-8], real.dtype)
        real[:81] = np.tile(special, 9) if seed % 2 else np.repeat(special, 9)
    return random


def pair(test, **options):
    """Run `test(a, b)` on two contexts that have used their GPUs: setting up may wait for a held stream."""

    async def main():
        await asyncio.gather(*(aiocoll.cuda.warm_up("float64", device=device) for device in range(DEVICES)))
        async with aiocoll.local_group(2, **OPTIONS | options) as contexts:
            for layout in np.ones(LONG), np.ones((4, 4)).T:
                await asyncio.gather(*(ctx.allreduce(to_gpu(layout, ctx.rank)) for ctx in contexts))
            await test(*contexts)

    run_strictly(main())


def new_stream():
    return cupy.cuda.Stream(non_blocking=True)


def run(fn, size, **options):
    return run_strictly(run_ranks(fn, size, **OPTIONS | options))


def to_gpu(array, device=0):
    """A copy of a NumPy array, with the same strides. The call is over when this returns."""
    with cupy.cuda.Device(device % DEVICES):
        if not array.size:
            return cupy.empty(array.shape, array.dtype)
        low, high = byte_bounds(array)
        memory = cupy.cuda.alloc(high - low)
        _copy(memory.ptr, low, high - low)
        return cupy.ndarray(array.shape, array.dtype, memory + (array.ctypes.data - low), array.strides)


def to_host(array):
    """A NumPy copy. It waits for no stream, so it shows whether an operation has really ended."""
    if not isinstance(array, cupy.ndarray):
        return array
    if not array.size:
        return np.empty(array.shape, array.dtype)
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    before = -sum(min(0, reach) for reach in reaches)
    raw = np.empty(sum(map(abs, reaches)) + array.itemsize, np.uint8)
    with array.device:
        _copy(raw.ctypes.data, array.data.ptr - before, len(raw))
    return np.ndarray(array.shape, array.dtype, raw, before, array.strides)


def _copy(target, source, nbytes):
    stream = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.runtime.memcpyAsync(target, source, nbytes, cupy.cuda.runtime.memcpyDefault, stream.ptr)
    stream.synchronize()


def copy_later(stream, target, source):
    runtime = cupy.cuda.runtime
    runtime.memcpyAsync(target.data.ptr, source.data.ptr, source.nbytes, runtime.memcpyDefault, stream.ptr)


@contextlib.contextmanager
def holding(*streams):
    """What is put on these streams waits until the block ends, as does all behind it in their queues."""
    memory = cupy.cuda.alloc_pinned_memory(4)
    word = np.frombuffer(memory, np.uint32, 1)
    word[0] = 0
    wait_for_value = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
    for stream in streams:
        with cupy.cuda.Device(stream.device_id):
            assert not wait_for_value(ctypes.c_void_p(stream.ptr), ctypes.c_void_p(memory.ptr), 1, 0)
    (rescue := threading.Timer(PATIENCE, word.fill, [1])).start()
    try:
        yield
        assert not word[0], "the test waited for work that was queued behind a held stream"
    finally:
        rescue.cancel()
        word[0] = 1
        _words.append(memory)  # a stream may not have looked yet


_words = []


def own_streams(ctx, device):
    return ctx._member.gpu_runtime.gpus[device % DEVICES].streams


def first_to_be_used(ctx, device):
    """Gives one of a rank's streams the next step, and another all that follow."""
    first, other = own_streams(ctx, device)[:2]
    turns = itertools.chain([first], itertools.repeat(other))
    ctx._member.gpu_runtime.gpus[device % DEVICES].next_stream = turns.__next__
    return first


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.002)


async def until_device_has_work(ctx):
    queues = ctx._member.gpu_runtime._queues
    await until(lambda: any(used is not None for queue in queues.values() for *_, used in queue))


async def stays_pending(*operations):
    """Let the loop turn, as it could not if it were blocked, and check that none has ended."""
    for _ in range(20):
        await asyncio.sleep(0.002)
    assert not any(operation.done() for operation in operations)


class Rank(calls.Rank):
    """Makes the host's test calls with every buffer moved to a GPU, and moves what they wrote back."""

    async def call(self, *args, **kwargs):
        moved = {}

        def move(value, device=self.rank):
            if isinstance(value, aiocoll.Replicas):
                twin = aiocoll.Replicas(move(item, device + index) for index, item in enumerate(value))
            elif isinstance(value, dict):
                twin = {key: move(item) for key, item in value.items()}
            elif isinstance(value, list):
                twin = list(map(move, value))
            elif isinstance(value, np.ndarray) and not np.may_share_memory(value, self.rows):
                twin = to_gpu(value, device)
            else:
                return value
            moved[id(twin)] = value, twin
            return twin

        def restore(result):
            if id(result) in moved:
                return moved[id(result)][0]
            if isinstance(result, aiocoll.Ragged):
                return result._replace(data=restore(result.data))
            if isinstance(result, aiocoll.Replicas):
                return aiocoll.Replicas(map(restore, result))
            assert result is None or isinstance(result, cupy.ndarray)
            return to_host(result)

        if self.case.call.startswith("scatter"):
            kwargs["like"] = "cupy"
        kwargs["out"] = move(kwargs.get("out"))
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        result = await super().call(move(args[0]), *args[1:], **kwargs)
        for original, twin in moved.values():
            if isinstance(original, np.ndarray) and original.flags.writeable:
                original[...] = to_host(twin)
            elif isinstance(original, np.ndarray):
                calls.assert_same(to_host(twin), original)
        return restore(result)


async def check(ctx, cases, on_host=()):
    """Hold each case against NumPy. The ranks `on_host` bring NumPy arrays."""
    for case in cases:
        try:
            await getattr((calls.Rank if ctx.rank in on_host else Rank)(ctx, case), case.call)()
        except Exception as error:
            error.add_note(repr(case))
            raise
    return ctx.stats()
