"""Numbers, nested containers, lists of pieces, and the reductions that a newcomer reaches for."""

import asyncio
import collections
import functools
import math
import types

import ml_dtypes
import numpy as np
import pytest

import aiocoll
import aiocoll.blocking
from aiocoll.algorithms import names
from support.groups import Setup, assert_same, assert_usable, run_strictly

run = Setup("inproc", "uvloop")


def same(result, expected):
    return type(result) is type(expected) and result == expected


@pytest.mark.parametrize(
    ("given", "op", "expected"),
    [
        ([0.25, 0.5, 1.5], "mean", 0.75),
        ([0.25, 0.5, 1.5], " Mean", 0.75),
        ([1, 2, 4], "sum", 7),
        ([1, 2, 4], "mean", 7 / 3),
        ([-(2**63), 2, 2**63 - 1], "max", 2**63 - 1),
        ([1j, 2j, 1 + 0j], "prod", -2 + 0j),
        ([True, False, True], "sum", 2),
        ([True, False, True], "mean", 2 / 3),
        ([True, False, True], "land", False),
        ([True, False, True], "lor", True),
        ([True, False, True], "lxor", False),
        ([2, 1, 4], "land", 1),
        ([1.0, 3.0, 2.0], np.maximum, 3.0),
        (np.array([1, 2, 3], np.float32), "mean", np.float32(2)),
        (np.array([100, 100, 100], np.uint8), "sum", np.uint8(44)),
        (np.array([1, 2, 3], ml_dtypes.bfloat16), "sum", ml_dtypes.bfloat16(6)),
        (np.array(["2026-03-01", "2025-12-31", "2026-01-01"], "M8[D]"), "min", np.datetime64("2025-12-31")),
    ],
    ids=repr,
)
def test_a_number_comes_back_as_a_new_one_of_its_kind(given, op, expected):
    async def rank(ctx):
        mine = given[ctx.rank]
        assert same(await ctx.allreduce(mine, op), expected)
        assert same((await ctx.allreduce_many({"x": mine}, op))["x"], expected)
        assert same(await ctx.broadcast(mine, 2), given[2])
        assert same((await ctx.broadcast_many([mine], 1))[0], given[1])
        last = await ctx.scan(mine, op)
        assert ctx.rank < 2 or same(last, expected)
        if not (isinstance(mine, bool) and op == "sum"):
            assert same(await ctx.reduce(mine, 1, op), expected if ctx.rank == 1 else None)

    run(rank, 3)


def test_a_number_pairs_with_an_array_and_goes_to_out():
    async def rank(ctx):
        assert await ctx.allreduce(1.5 if ctx.rank else np.array(2.0), "mean" if ctx.rank else "avg") == 1.75
        out = np.array(False)
        assert await ctx.allreduce(True, out=out) is out
        await ctx.reduce(True, out=None if ctx.rank else out)
        return await ctx.reduce(2**63 - 1 if ctx.rank else -1, out=None if ctx.rank else np.array(0))

    assert run(rank, 2)[0] == 2**63 - 2


@pytest.mark.parametrize("op", ["sum", "prod"])
def test_an_int_that_only_another_rank_knows_to_be_huge_does_not_wrap(op):
    async def rank(ctx):
        await ctx.reduce(np.array(1), op=op)  # which leaves a plan with the same signature
        return await ctx.reduce(2**63 - 1 if ctx.rank else 2, op=op)

    with pytest.raises(ValueError, match="does not fit 64 bits"):
        run(rank, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ctx: ctx.allreduce(2**62), ValueError, "its sum over 2 ranks might not fit 64 bits"),
        (lambda ctx: ctx.scan(2**32, "prod"), ValueError, "its prod over 2 ranks might not fit"),
        (lambda ctx: ctx.allreduce_many({"n": 10**30}, "max"), ValueError, r"arrays\['n'\]=.*does not fit"),
        (lambda ctx: ctx.reduce(True), TypeError, r"to count, pass int\(buf\)"),
        (lambda ctx: ctx.allreduce(np.broadcast_to(1, 1)), ValueError, "read-only"),
        (lambda ctx: ctx.allreduce(1.0, "average"), ValueError, "choose from sum, .*mean"),
        (lambda ctx: ctx.allreduce(np.ones(2, int), "mean"), TypeError, "op='mean' is not defined for int64"),
        (lambda ctx: ctx.allreduce(np.ones(2), "land"), TypeError, "pass `buf != 0`"),
        (lambda ctx: ctx.allreduce(np.datetime64(0, "D")), TypeError, "use min or max"),
        (lambda ctx: ctx.allreduce_many({"a": [1.0, "text"]}), TypeError, r"arrays\['a'\]\[1\]"),
        (lambda ctx: ctx.allreduce_many({"a": {1.5: 1}}), TypeError, "the key 1.5"),
        (lambda ctx: ctx.allreduce_many([[buf := np.ones(2)], buf]), ValueError, "share memory"),
        (lambda ctx: (loop := []).append(loop) or ctx.allreduce_many(loop), ValueError, "contains itself"),
        (lambda ctx: ctx.scan(1.0, "mean", exclusive=True), ValueError, "scan a sum, and divide"),
        (lambda ctx: ctx.scan(1.0, np.maximum, exclusive=True), ValueError, "identity"),
        (lambda ctx: ctx.scan(1.0, exclusive="no"), TypeError, "neither True nor False"),
        (lambda ctx: ctx.reduce(1.0, "max"), TypeError, "any reduction as op="),
        (lambda ctx: ctx.scatter([1, 2]), TypeError, "to scatterv, or other things to scatter_object"),
        (lambda ctx: ctx.alltoallv([np.ones(1)]), ValueError, "list of 1 but there are 2 ranks"),
        (lambda ctx: ctx.alltoallv([np.ones(1), np.ones(1, int)]), TypeError, r"buf\[1\] is int64"),
        (lambda ctx: ctx.alltoallv([np.ones(1), np.ones((1, 2))]), ValueError, "only in their first axis"),
        (lambda ctx: ctx.alltoallv([1, 2]), ValueError, r"buf\[0\] is a scalar"),
        (lambda ctx: ctx.alltoallv(np.ones(2)), TypeError, "counts is missing"),
        (lambda ctx: ctx.scatterv([np.ones(1)] * 2, 0), TypeError, "pass any root as root="),
    ],
)
def test_what_cannot_work_is_refused_and_keeps_its_place(call, error, message):
    async def rank(ctx):
        with pytest.raises(aiocoll.AbortedError) if ctx.rank else pytest.raises(error, match=message):
            await ctx.barrier() if ctx.rank else call(ctx)
        await assert_usable(ctx)

    run(rank, 2)


Pair = collections.namedtuple("Pair", "first second")


def nest(x):
    return {
        "layers": [{"w": np.full((2, 3), x, np.float32), "b": np.float32(x)}, Pair(x, None), ()],
        ("step", 1): collections.OrderedDict(z=np.full(100_000, x), a=(x, [x])),
        7: types.MappingProxyType({"frozen": x}),
        "counts": collections.defaultdict(float, seen=x),
    }


@pytest.mark.parametrize("call", ["allreduce_many", "broadcast_many"])
def test_nests_come_back_in_their_form(call):
    async def rank(ctx):
        given = nest(ctx.rank + 1.0)
        given = dict(reversed(given.items())) if ctx.rank else given
        weights, operation = given["layers"][0]["w"], getattr(ctx, call)(given)
        given["layers"].clear()
        result = await operation
        assert list(result) == list(given)
        assert repr(dict(sorted(result.items(), key=repr))) == repr(dict(sorted(expected.items(), key=repr)))
        assert result["layers"][0]["w"] is weights
        assert (result["step", 1]["z"] == expected["step", 1]["z"]).all()
        assert given["counts"] == {"seen": ctx.rank + 1.0}

    expected = nest(6.0 if call == "allreduce_many" else 1.0)
    run(rank, 3)


def test_a_flat_container_of_arrays_is_returned_itself_and_pairs_with_numbers():
    async def rank(ctx):
        for form in list, lambda leaves: dict(zip("ba", leaves, strict=True)):
            given = form([1.0, 2.0] if ctx.rank else [np.array(1.0), np.array(2.0)])
            result = await ctx.allreduce_many(given)
            assert (result is given, result) == (not ctx.rank, form([2, 4]))

    run(rank, 2)


def test_nests_of_different_forms_are_a_mismatch():
    async def rank(ctx):
        with pytest.raises(aiocoll.MismatchError):
            await ctx.allreduce_many([[1.0, 2.0], [3.0]] if ctx.rank else [[1.0], [2.0, 3.0]])

    run(rank, 2)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("dtype", [bool, np.int8, ">i4", np.uint64])
def test_logical_operations_give_0_or_1(size, dtype):
    data = np.random.default_rng(0).choice([0, 1, 2, 64], (size, 40 * size)).astype(dtype)

    async def rank(ctx):
        for op, function in {"land": np.logical_and, "lor": np.logical_or, "lxor": np.logical_xor}.items():
            running = function.accumulate(data != 0).astype(dtype)
            assert_same(await ctx.allreduce(data[ctx.rank].copy(), op), running[-1])
            assert_same(await ctx.scan(data[ctx.rank].copy(), op), running[ctx.rank])
            assert_same(await ctx.reduce_scatter(data[ctx.rank], op), np.split(running[-1], size)[ctx.rank])
            assert_same((await ctx.allreduce_many([data[ctx.rank].copy()] * 1, op))[0], running[-1])
            total = await ctx.reduce(data[ctx.rank].copy(), 0, op)
            assert ctx.rank or (total == running[-1]).all()

    run(rank, size)


@pytest.mark.parametrize("dtype", ["M8[ns]", "M8[D]", "m8[s]"])
def test_dates_and_durations_and_that_nat_wins(dtype):
    data = np.array([[5, "NaT", -3], [7, 1, -9], [6, 2, 4]], object).astype(dtype)

    async def rank(ctx):
        for op in ["min", "max", "sum"][: 3 if dtype[0] == "m" else 2]:
            result = await ctx.allreduce(data[ctx.rank].copy(), op)
            assert result.tobytes() == getattr(data, op)(axis=0).tobytes()

    run(rank, 3)
    with pytest.raises(aiocoll.MismatchError):
        run(lambda ctx: ctx.allreduce(np.zeros(1, ["M8[D]", "M8[s]"][ctx.rank]), "max"), 2)


@pytest.mark.parametrize("algorithm", names("scan"))
@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("count", [0, 3, 5000])
def test_an_exclusive_scan_leaves_out_the_ranks_own(algorithm, size, count):
    data = np.random.default_rng(count).integers(1, 9, (size, 2 * count))

    async def rank(ctx):
        scan = functools.partial(ctx.scan, exclusive=True, algorithm=algorithm)
        buf, out = data[ctx.rank].copy(), np.empty(count, int)
        assert await scan(buf[::2], "prod", out=out) is out
        assert_same(out, data[: ctx.rank, ::2].prod(axis=0))
        assert await scan(buf) is buf
        assert_same(buf, data[: ctx.rank].sum(axis=0))
        assert same(await scan(ctx.rank + 1), sum(range(ctx.rank + 1)))
        assert math.copysign(1, await scan(-0.0)) == (-1 if ctx.rank else 1)

    run(rank, size, chunk_size=4096)


@pytest.mark.parametrize(
    ("dtype", "op", "identity"),
    [
        (np.int8, "min", 127),
        (np.uint64, "min", 2**64 - 1),
        (np.int16, "max", -(2**15)),
        (np.float16, "min", np.inf),
        (ml_dtypes.bfloat16, "max", -np.inf),
        (bool, "min", True),
        (bool, "max", False),
        (np.uint8, "band", 255),
        (np.int32, "land", 1),
        (np.int32, "bxor", 0),
        (np.complex64, "prod", 1),
        ("M8[s]", "max", -(2**63) + 1),
        (np.float64, np.logaddexp, -np.inf),
    ],
)
def test_rank_0_gets_the_identity(dtype, op, identity):
    results = run(lambda ctx: ctx.scan(np.ones(2, int).astype(dtype), op, exclusive=True), 2)
    assert_same(results[0], np.array([identity] * 2).astype(dtype))
    assert_same(results[1], np.ones(2, int).astype(dtype))


def test_ranks_must_agree_on_whether_a_scan_is_exclusive():
    with pytest.raises(aiocoll.MismatchError, match="exclusive=True"):
        run(lambda ctx: ctx.scan(1, exclusive=bool(ctx.rank)), 2)


def piece(sender, receiver):
    return np.full(((sender + 2 * receiver) % 3 * 30_000, 4), 10 * sender + receiver, np.int16)[:, ::2]


def test_lists_of_pieces():
    async def rank(ctx):
        pieces = [piece(ctx.rank, receiver) for receiver in range(3)]
        given = (np.concatenate(pieces), list(map(len, pieces))) if ctx.rank == 2 else (pieces,)
        for sender, came in enumerate((await ctx.alltoallv(*given)).split()):
            assert_same(came, piece(sender, ctx.rank))
        assert_same(await ctx.scatterv(tuple(pieces) if ctx.rank == 1 else None, root=1), piece(1, ctx.rank))

    run(rank, 3)


def test_new_contexts_are_entered_and_closed():
    async def rank(ctx):
        async with ctx.split(None if ctx.rank == 2 else 0) as half:
            assert half is None if ctx.rank == 2 else await half.allreduce(1) == 2
        async with ctx.shrink() as everyone, everyone.subgroup([ctx.rank]) as alone:
            assert (await everyone.allreduce(1), alone.size) == (3, 1)
        for closed in filter(None, [half, everyone, alone]):
            with pytest.raises(aiocoll.ClosedError):
                closed.barrier()
        with pytest.raises(TypeError, match=r"allreduce .* write `await` instead"):
            async with ctx.allreduce(1.0):
                pass
        await assert_usable(ctx)

    run(rank, 3)


@pytest.mark.parametrize("transport", ["inproc", "tcp"])
@pytest.mark.parametrize("closes", [True, False])
def test_a_local_group_may_be_awaited(transport, closes):
    async def main():
        contexts = await aiocoll.local_group(5, transport=transport)
        assert await asyncio.gather(*(ctx.allreduce(1, algorithm="direct") for ctx in contexts)) == [5] * 5
        if closes:
            await asyncio.gather(*(ctx.close() for ctx in contexts))
        return contexts

    assert all("closed" in repr(ctx) for ctx in run_strictly(main()))


def test_an_operation_that_asyncio_wait_refuses_says_what_to_write():
    async def rank(ctx):
        with pytest.warns(RuntimeWarning, match=r"for asyncio.wait, `asyncio.create_task\(operation\)`"):  # noqa: SIM117
            with pytest.raises(TypeError, match="use tasks explicitly"):
                await asyncio.wait([ctx.barrier()])
        done, _ = await asyncio.wait([asyncio.create_task(ctx.allreduce(2))])
        assert done.pop().result() == 2

    run(rank, 1)


def test_without_await():
    with aiocoll.blocking.connect() as ctx:
        assert same(ctx.allreduce(3, "mean"), 3.0)
        assert ctx.allreduce_many({"a": [1, 0.5]}, wait=False).result() == {"a": [1, 0.5]}
        assert same(ctx.scan(3, exclusive=True), 0)
