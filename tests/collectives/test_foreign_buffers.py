"""Libraries and containers that copy, convert, or cannot say whether they may be written."""

import collections
import ctypes
import math
import weakref
from collections.abc import Mapping
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

import aiocoll
from aiocoll.testing import run_ranks
from support.groups import assert_same, assert_usable, total, values
from support.kinds import allocating_calls


class Foreign:
    """An array of a library whose `from_dlpack` copies."""

    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return 1, 0

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda source: Foreign(np.from_dlpack(source).copy()))


class Unversioned(Foreign):
    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__()


class DeclaredReadOnly(Unversioned):
    @property
    def __array_interface__(self):
        return {"data": (self.inner.ctypes.data, True)}


class FreesWithItsCapsule(Foreign):
    """As in mpi4py's tests, the tensor's record lasts only as long as the capsule. Notes what goes when."""

    def __init__(self, inner):
        super().__init__(inner)
        self.exports = []

    def __dlpack__(self, stream=None):
        gone, alias = [], self.inner.view()
        capsule = alias.__dlpack__()
        weakref.finalize(alias, gone.append, "tensor")
        destructor = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(lambda _: gone.append("capsule"))
        set_destructor = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, type(destructor))
        set_destructor(("PyCapsule_SetDestructor", ctypes.pythonapi))(capsule, destructor)
        self.exports.append((gone, destructor))
        return capsule


class SaysItCopies(Foreign):
    """Its copy is always at one address, so only the flag tells."""

    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        managed = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        ctypes.c_uint64.from_address(managed + 24).value |= 2
        return capsule


class CopiesInSilence(Foreign):
    def __dlpack__(self, stream=None):
        return self.inner.copy().__dlpack__()


class Lookups(Mapping):
    def __init__(self, look_up):
        self.look_up = look_up

    def __getitem__(self, key):
        return self.look_up()

    def __iter__(self):
        return iter(["w"])

    def __len__(self):
        return 1


class Copies(list):
    def __iter__(self):
        return (array.copy() for array in super().__iter__())


async def test_a_library_that_copies_gets_the_filled_result():
    async def rank(ctx):
        async for call, result, expected in allocating_calls(ctx, Foreign, Foreign(np.ones(1))):
            assert type(result) is Foreign, call
            assert_same(result.inner, expected)
        out = Foreign(np.zeros(9))
        ragged = await ctx.allgatherv(np.full(2, ctx.rank + 1.0), out=out)
        assert ragged.data.inner.tolist() == out.inner[:6].tolist() == [1, 1, 2, 2, 3, 3]
        piece = await ctx.scatterv(*((None, None) if ctx.rank else (np.arange(7.0, 10), [1] * 3)), out=out)
        assert piece.inner.tolist() == [7 + ctx.rank]

    await run_ranks(rank, 3)


async def test_a_library_that_converts_is_refused_at_the_call():
    class Narrowing(Foreign):
        def __array_namespace__(self):
            return SimpleNamespace(from_dlpack=lambda source: Narrowing(np.from_dlpack(source).astype("f4")))

    async def rank(ctx):
        for call in ctx.allgather, ctx.allgatherv:
            with pytest.raises(TypeError, match=r"cannot hold the result.*float64"):
                call(Narrowing(np.ones(2)))
        assert (await ctx.allgather(Narrowing(np.ones(1, "f4")))).inner.tolist() == [[1], [1]]

    await run_ranks(rank, 2)


@pytest.mark.parametrize(
    "like",
    [
        object(),
        list,
        [1.0],
        bytearray,
        b"",
        1,
        math,
        np.dtype("f4"),
        SimpleNamespace(__dlpack_device__=lambda: (10, 0)),
    ],
)
async def test_a_like_that_cannot_be_honoured(like):
    async def rank(ctx):
        with pytest.raises(TypeError, match=r"^like is .*no result of that kind"):
            ctx.recv(like=like)
        with pytest.raises(TypeError, match=r"^like is"):
            ctx.scatter(np.ones((1, 2)), like=like)

    await run_ranks(rank, 1)


async def test_an_unversioned_capsule_is_written_unless_known_to_be_immutable():
    async def rank(ctx):
        array = values(ctx.rank, 10)
        await ctx.allreduce(Unversioned(array[::-2]))
        assert_same(array[::-2], total(2, 10)[::-2])
        with pytest.raises(ValueError, match="read-only"):
            ctx.allreduce(DeclaredReadOnly(array))

    await run_ranks(rank, 2)


async def test_a_capsule_outlives_its_tensor():
    async def rank(ctx):
        producer = FreesWithItsCapsule(values(ctx.rank, 10))
        await ctx.allreduce(producer)
        assert_same(producer.inner, total(2, 10))
        return producer

    for producer in await run_ranks(rank, 2):
        assert {tuple(gone) for gone, _ in producer.exports} == {("tensor", "capsule")}


@pytest.mark.parametrize("kind", [SaysItCopies, CopiesInSilence])
async def test_an_export_that_is_a_copy_is_only_read(kind):
    async def rank(ctx):
        with pytest.raises(ValueError, match=r"^buf.*exports a copy"):
            ctx.allreduce(kind(values(ctx.rank, 5)))
        assert_same(await ctx.allreduce(kind(values(ctx.rank, 5)), out=np.zeros(5)), total(2, 5))

    await run_ranks(rank, 2)


async def test_containers_of_temporaries_are_only_read(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.arange(3.0))
    lost = "new array at each look-up"

    async def rank(ctx):
        with np.load(tmp_path / "w.npz") as file:
            for arrays in file, file.values(), Lookups(lambda: np.ones(3)), Copies([np.ones(3)]):
                with pytest.raises(TypeError, match=rf"^arrays\[.*{lost}"):
                    ctx.allreduce_many(arrays)
                with pytest.raises(TypeError, match=lost):
                    ctx.broadcast_many(arrays, root=1 - ctx.rank)
            with pytest.raises(TypeError, match=rf"^out\[0\].*{lost}"):
                ctx.allgather(np.ones(3), out=Copies([np.ones(3), np.ones(3)]))
            with pytest.raises(TypeError if ctx.rank else aiocoll.AbortedError, match=lost):
                async with ctx.broadcast_stream(None if ctx.rank else file, out=file) as stream:
                    [item async for item in stream]
            received = await ctx.broadcast_many({"w": np.zeros(3)} if ctx.rank else file)
            assert_same(received["w"], np.arange(3.0))
        await assert_usable(ctx)

    await run_ranks(rank, 2)


async def test_containers_of_lasting_memory_are_written(tmp_path):
    async def rank(ctx):
        array = np.ones(3)
        for arrays in (
            Lookups(lambda: array[:]),
            MappingProxyType({1: array[:1], "b": array[2:], "a": array[1:2]}),
            collections.deque([array]),
            {"w": array}.values(),
            iter([array]),
        ):
            await ctx.allreduce_many(arrays)
        assert array.tolist() == [32] * 3
        np.save(path := tmp_path / f"{ctx.rank}.npy", np.ones(3))
        await ctx.allreduce_many(Lookups(lambda: np.load(path, "r+")))
        assert np.load(path).tolist() == [2] * 3

    await run_ranks(rank, 2)
