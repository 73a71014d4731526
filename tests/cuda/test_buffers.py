"""Streams of arrays, and the kinds of buffer and result."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

import machine
from machine import LONG, cupy, run, to_gpu, to_host
from support.groups import assert_same, total, values


def test_like_cupy_means_the_gpu_that_is_current_at_the_call():
    async def rank(ctx):
        for like in "cupy", cupy, cupy.ndarray:
            with cupy.cuda.Device(machine.DEVICES - 1):
                receiving = ctx.recv(like=like)
            await ctx.send(np.arange(3), 0)
            data = (await receiving).data
            assert data.device.id == machine.DEVICES - 1
            assert_same(to_host(data), np.arange(3))

    run(rank, 1)


def test_out_may_contain_the_input_or_be_elsewhere():
    async def rank(ctx):
        expected = np.stack([values(rank, 9) for rank in range(3)])
        out = to_gpu(np.resize(np.append(np.zeros(4), expected[ctx.rank]), 27))
        assert_same(to_host(await ctx.allgather(out[4:13], out=out)), expected.ravel())
        pieces = [to_gpu(np.zeros(9), 0), np.zeros(9), to_gpu(np.zeros(18), 1)[::2]]
        await ctx.allgather(to_gpu(expected[ctx.rank]), out=pieces)
        assert_same(np.stack(list(map(to_host, pieces))), expected)
        out = await ctx.allreduce(to_gpu(expected[ctx.rank]), out=np.zeros(18)[::2])
        assert_same(out, total(3, 9))
        mixed = await ctx.allreduce_many([values(ctx.rank, 9), to_gpu(values(ctx.rank, 9), 1), pieces[2]])
        assert_same(np.stack(list(map(to_host, mixed))), np.stack([total(3, 9)] * 2 + [3 * expected[2]]))

    run(rank, 3)


def test_compression_is_refused():
    async def rank(ctx):
        host, gpu = values(0, 9), to_gpu(values(0, 9))
        with pytest.raises(TypeError, match="but buf is on a GPU; copy it to the host"):
            ctx.allreduce(gpu, compress="int8")
        with pytest.raises(TypeError, match="but out is on a GPU"):
            ctx.allreduce(host, out=gpu, compress="int8")
        with pytest.raises(TypeError, match=r"but arrays\[1\] is on a GPU"):
            ctx.allreduce_many([host, gpu], compress="int8")

    run(rank, 1)


def test_broadcast_stream():
    arrays = {"small": values(0, 7), "large": values(1, LONG), "empty": values(0, 0)}

    async def rank(ctx):
        items = None if ctx.rank else {name: to_gpu(array) for name, array in arrays.items()}
        async with ctx.broadcast_stream(items, like="cupy" if ctx.rank else None) as stream:
            got = {name: array async for name, array in stream}
        for name, array in arrays.items():
            assert isinstance(got[name], cupy.ndarray)
            assert_same(to_host(got[name]), array)

    run(rank, 2)


class Flagged:
    """Exports a GPU's array with flags of DLPack's set."""

    def __init__(self, inner, flags):
        self.inner, self.flags, self.__dlpack_device__ = inner, flags, inner.__dlpack_device__

    def __dlpack__(self, **options):
        capsule = self.inner.__dlpack__(**options)
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        managed = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        ctypes.c_uint64.from_address(managed + 24).value |= self.flags
        return capsule


@pytest.mark.parametrize(("flags", "message"), [(1, "is read-only"), (2, "exports a copy")])
@pytest.mark.parametrize("count", [9, LONG])
def test_an_export_that_is_read_only_or_a_copy_is_only_read(flags, message, count):
    async def rank(ctx):
        foreign = Flagged(to_gpu(values(ctx.rank, count), ctx.rank), flags)
        with pytest.raises(ValueError, match=f"^buf.*{message}"):
            ctx.allreduce(foreign)
        out = await ctx.allreduce(foreign, out=to_gpu(np.zeros(count), ctx.rank))
        assert_same(to_host(out), total(2, count))
        assert_same(to_host((await ctx.sendrecv(foreign, 1 - ctx.rank)).data), values(1 - ctx.rank, count))
        assert_same(to_host(foreign.inner), values(ctx.rank, count))

    run(rank, 2)


def test_another_librarys_array_by_dlpack():
    async def rank(ctx):
        array = to_gpu(values(ctx.rank, 9), ctx.rank)
        foreign = SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)
        assert await ctx.allreduce(foreign) is foreign
        assert_same(to_host(array), total(2, 9))

    run(rank, 2)
