"""What calls give and leave alone: kinds of array, forms of `out`, precision, objects, fused calls."""

import json
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from aiocoll import Replicas, algorithms
from aiocoll.testing import run_ranks
from support.groups import assert_same, total, values

BFLOAT16 = ml_dtypes.bfloat16


@pytest.mark.parametrize("place", range(5))
async def test_bfloat16_accumulated_in_float32_loses_nothing(place):
    async def rank(ctx):
        def mine():
            return np.full(5, 256 if ctx.rank == place else 1, BFLOAT16)

        sums = [
            await ctx.allreduce(mine(), accumulate="float32", algorithm=name)
            for name in algorithms.names("allreduce")
        ]
        sums.append(await ctx.reduce_scatter(mine(), accumulate=np.float32))
        sums += await ctx.allreduce_many([mine(), mine(), mine().astype(np.int32)], accumulate="float32")
        last = [
            await ctx.reduce(mine(), 4, accumulate="float32"),
            await ctx.scan(mine(), accumulate="float32"),
        ]
        for result in sums + last * (ctx.rank == 4):
            assert (result == 260).all()

    await run_ranks(rank, 5)


async def test_a_mean_of_float16_does_not_overflow():
    async def rank(ctx):
        one, two, three, four, five = np.full((5, 3), 60_000, np.float16)
        results = [await ctx.reduce_scatter(one, "avg"), await ctx.scan(one, "avg")]
        results += [
            *await ctx.allreduce(Replicas([two, three]), "avg"),
            *await ctx.allreduce_many([four, five], "avg"),
        ]
        assert all((result == 60_000).all() for result in results)

    await run_ranks(rank, 3)


@pytest.mark.parametrize("algorithm", algorithms.names("reduce"))
async def test_reduce_leaves_other_ranks_buffers_alone(algorithm):
    async def rank(ctx):
        buf, out = values(ctx.rank, 50), np.zeros(50)
        result = await ctx.reduce(buf, 2, out=out, algorithm=algorithm)
        assert result is (out if ctx.rank == 2 else None)
        assert_same(buf, values(ctx.rank, 50))
        assert_same(out, total(7, 50) * (ctx.rank == 2))

    await run_ranks(rank, 7, chunk_size=64)


@pytest.mark.parametrize("algorithm", algorithms.names("alltoall"))
async def test_alltoall_with_an_idle_rank(algorithm):
    async def rank(ctx):
        counts = [0, 0, 0] if ctx.rank == 1 else [1, 0, 2]
        data, arrived = await ctx.alltoallv(
            np.arange(sum(counts)) + 10 * ctx.rank, counts, algorithm=algorithm
        )
        return data.tolist(), arrived

    assert await run_ranks(rank, 3) == [([0, 20], (1, 0, 1)), ([], (0, 0, 0)), ([1, 2, 21, 22], (2, 0, 2))]


@pytest.mark.parametrize("call", ["allgather", "gather"])
@pytest.mark.parametrize("form", ["stacked", "flat", "flat and stepped", "joined", "list", "strided list"])
@pytest.mark.parametrize("slot", [None, 0, 1], ids=["apart", "own slot", "another slot"])
async def test_forms_of_out_for_gathering(call, form, slot):
    async def rank(ctx):
        whole = (
            np.zeros((3, 4, 4))[..., ::2]
            if form in ("flat and stepped", "strided list")
            else np.zeros((3, 4, 2))
        )
        shape = {"flat": -1, "flat and stepped": -1, "joined": (12, 2)}.get(form, whole.shape)
        out = list(whole) if "list" in form else whole.reshape(shape)
        buf = np.empty((4, 2)) if slot is None else whole[(ctx.rank + slot) % 3]
        buf[...] = values(ctx.rank, (4, 2))
        result = await getattr(ctx, call)(buf, out=out)
        if call == "allgather" or ctx.rank == 0:
            assert result is out
            assert_same(whole, np.stack([values(rank, (4, 2)) for rank in range(3)]))

    await run_ranks(rank, 3, chunk_size=16)


async def test_out_may_be_a_view_of_buf():
    async def rank(ctx):
        own = slice(20 * ctx.rank, 20 * ctx.rank + 20)
        for algorithm in algorithms.names("reduce_scatter"):
            for part in own, slice(20), slice(5, 25), slice(None, None, 3):
                buf = values(ctx.rank, 60)
                assert_same(
                    await ctx.reduce_scatter(buf, out=buf[part], algorithm=algorithm), total(3, 60)[own]
                )
        out = values(ctx.rank, 60)
        await ctx.reduce(np.broadcast_to(out, 60), out=out)  # a read-only view of the same elements
        assert_same(out, values(ctx.rank, 60) if ctx.rank else total(3, 60))
        buf = values(ctx.rank, (3, 20))
        assert await ctx.alltoall(buf, out=buf) is buf
        assert_same(buf.ravel(), np.concatenate([values(rank, 60)[own] for rank in range(3)]))
        buf = values(0, (3, 20))
        assert_same(await ctx.scatter(None if ctx.rank else buf, out=buf[2]), values(0, 60)[own])
        buf = np.full(10, ctx.rank)
        assert (await ctx.allgatherv(buf[: ctx.rank + 1], out=buf)).data.tolist() == [0, 1, 1, 2, 2, 2]
        buf = np.arange(10) + 10 * ctx.rank
        assert (await ctx.alltoallv(buf[:3], [1, 1, 1], out=buf)).data.tolist() == [
            ctx.rank + at for at in (0, 10, 20)
        ]

    await run_ranks(rank, 3, chunk_size=32)


async def test_results_are_of_the_kind_of_the_input():
    torch = pytest.importorskip("torch")

    async def rank(ctx):
        tensor = torch.ones(2, 3, dtype=torch.bfloat16)
        given = None if ctx.rank else tensor
        results = [
            await ctx.allgather(tensor),
            await ctx.gather(tensor) if ctx.rank == 0 else await ctx.gather(tensor) or tensor,
            await ctx.alltoall(tensor),
            await ctx.reduce_scatter(tensor, "max"),
            *await ctx.reduce_scatter(Replicas([tensor, tensor]), "max"),
            *(await ctx.allgatherv(tensor)).split(),
            (
                await ctx.alltoallv(tensor, torch.tensor([1, 1]), out=torch.empty(9, 3, dtype=tensor.dtype))
            ).data,
            await ctx.scatter(given, like=torch),
            await ctx.scatterv(given, None if ctx.rank else [1, 1], like=tensor),
        ]
        assert all(
            type(each) is torch.Tensor and each.dtype == tensor.dtype and (each == 1).all()
            for each in results
        )
        assert type(await ctx.scatter(given)) is (np.ndarray if ctx.rank else torch.Tensor)

    await run_ranks(rank, 2)


async def test_calls_that_move_data_take_any_type():
    record = np.dtype([(f"field_{index}", "U2") for index in range(40)] + [("when", "M8[s]")])

    async def rank(ctx):
        table = np.arange(2 * record.itemsize).astype(np.uint8).view(record)
        assert (await ctx.scatter(None if ctx.rank else table)).tobytes() == table[ctx.rank].tobytes()
        assert (await ctx.allgatherv(b"ab"[ctx.rank :])).data.tobytes() == b"abb"
        arrays = [np.array([f"rank {ctx.rank}"]), np.array(["other!"]), bytearray([ctx.rank])]
        assert [each[0] for each in await ctx.broadcast_many(arrays, 1)] == ["rank 1", "other!", 1]

    await run_ranks(rank, 2)


async def test_objects():
    class Text:
        dumps = staticmethod(str.upper)
        loads = staticmethod(lambda text: text + "!")

    async def rank(ctx):
        for length in 0, 244, 245, 246, 100_000:
            assert await ctx.broadcast_object("x" * length if ctx.rank == 1 else object(), 1) == "x" * length
        assert await ctx.broadcast_object((1, {2: None})) == [1, {"2": None}]  # on the root too
        assert await ctx.broadcast_object(None) is None
        assert await ctx.allgather_object({ctx.rank}, codec=pickle) == [{0}, {1}, {2}]
        assert await ctx.allgather_object("é" * ctx.rank, codec=Text) == ["!", "É!", "ÉÉ!"]

    await run_ranks(rank, 3)


@pytest.mark.parametrize("algorithm", ["auto", *algorithms.names("allgather")])
async def test_objects_on_both_sides_of_what_fits_the_first_message(algorithm):
    async def rank(ctx):
        for longest in range(225, 260):
            for codec, letter in (json, "x"), (pickle, b"x"):
                everyones = [letter * length for length in (0, longest, longest - 1)]
                assert (
                    await ctx.allgather_object(everyones[ctx.rank], codec=codec, algorithm=algorithm)
                    == everyones
                )

    await run_ranks(rank, 3)


@pytest.mark.parametrize("algorithm", ["auto", *algorithms.names("allgather")])
async def test_allgatherv_as_lengths_change_and_return(algorithm):
    """Rank 1's rows are strided, so it steps the algorithm that the others have recorded."""

    async def rank(ctx):
        for turn in [*range(20), 3000, 40_000] * 2:
            for width in 2, 3:
                pieces = [values(peer, (turn * (2 - peer) + 2 * peer, width)) for peer in range(ctx.size)]
                own = np.asfortranarray(pieces[1]) if ctx.rank == 1 else pieces[ctx.rank]
                data, counts = await ctx.allgatherv(own, algorithm=algorithm)
                assert_same(data, np.concatenate(pieces))
                assert counts == tuple(map(len, pieces))

    await run_ranks(rank, 3)


@pytest.mark.parametrize("algorithm", algorithms.names("alltoall"))
async def test_alltoallv_that_sends_the_same_and_receives_otherwise(algorithm):
    async def rank(ctx):
        for counts_of_rank_1 in [(1, 2), (2, 1), (0, 3), (3, 0)] * 2:
            counts = (2, 1), counts_of_rank_1
            pieces = [np.split(values(peer, (3, 2)), counts[peer][:1])[ctx.rank] for peer in range(2)]
            data, _ = await ctx.alltoallv(values(ctx.rank, (3, 2)), counts[ctx.rank], algorithm=algorithm)
            assert_same(data, np.concatenate(pieces))

    await run_ranks(rank, 2)


async def test_fused_calls_take_mixed_types_sizes_and_containers():
    kinds = [
        (dtype, length)
        for length in (3, 1, 500, 7, 0, 11) * 3
        for dtype in (np.float32, np.int64, np.complex128)
    ]

    async def rank(ctx):
        def mine():
            return (values(ctx.rank, length, dtype) for dtype, length in kinds)

        for result, (dtype, length) in zip(await ctx.allreduce_many(mine()), kinds, strict=True):
            assert_same(result, total(3, length, dtype))
        named = dict(
            sorted(
                ((("w", str(at)), array) for at, array in enumerate(mine())),
                key=lambda item: item[0],
                reverse=ctx.rank == 1,
            )
        )
        for (_, at), result in (await ctx.broadcast_many(named, 2)).items():
            assert_same(result, values(2, *kinds[int(at)][::-1]))
        key = np.str_("é") if ctx.rank else "é"
        assert await ctx.allreduce_many({key: np.array(1), 2: np.array(2)}) == {"é": 3, 2: 6}
        assert await ctx.allreduce_many([]) == []
        assert await ctx.broadcast_many({}) == {}
        columns = values(ctx.rank, (4, 2))
        await ctx.allreduce_many(list(columns.T))  # interleaved, but apart
        assert_same(columns, total(3, (4, 2)))

    await run_ranks(rank, 3, chunk_size=128)


async def test_a_fused_call_needs_little_memory():
    async def rank(ctx):
        arrays = [np.ones(5_000_000, np.float32), *np.ones((4000, 1024), np.float32)]
        await ctx.barrier()
        tracemalloc.start()
        await ctx.allreduce_many(arrays)
        await ctx.barrier()
        return tracemalloc.get_traced_memory()[1], arrays

    try:
        results = await run_ranks(rank, 2, pool_size=0)
    finally:
        tracemalloc.stop()
    for peak, arrays in results:
        assert peak < 12 * 2**20  # both ranks together hold 70 MiB
        assert all((array == 2).all() for array in arrays)
