"""A call like an earlier one is not planned again, and must still do just what the first did."""

from unittest import mock

import numpy as np
import pytest

import aiocoll
from aiocoll._collectives import gather
from aiocoll._collectives.planner import Planner
from aiocoll.testing import Network, run_ranks
from support.groups import assert_same, assert_usable, total, values

SIZE, SHAPE = 3, (3, 40)
CALLS = {
    "allreduce": {},
    "allreduce avg": {"op": "avg"},
    "scan": {},
    "scan avg": {"op": "avg"},
    "reduce": {"root": 1},
    "reduce avg": {"root": 1, "op": "avg"},
    "reduce_scatter": {},
    "reduce_scatter avg": {"op": "avg"},
    "allgather": {},
    "gather": {"root": 2},
    "alltoall": {},
    "broadcast": {"root": 1},
}


@pytest.fixture
def planned(monkeypatch):
    """The rank of each call that has been planned."""
    ranks, choose = [], Planner.choose
    monkeypatch.setattr(Planner, "choose", lambda self, *args: ranks.append(self.rank) or choose(self, *args))
    return ranks


@pytest.mark.parametrize("chunk_size", [64, None])
@pytest.mark.parametrize(
    ("call", "with_out"),
    [(call, out) for call in CALLS for out in (False, True)[: 1 + (call != "broadcast")]],
)
async def test_a_repeated_call_gives_what_a_planned_one_gives(planned, call, with_out, chunk_size):
    async def main(ctx):
        async def make(seed, model=None, order="C"):
            buf = np.array(values(ctx.rank + seed, SHAPE), order=order)
            options = {"out": np.zeros_like(buf if model is None else model)} if with_out and seed else {}
            result = await getattr(ctx, call.split()[0])(buf, **CALLS[call], **options, tag=seed, timeout=20)
            return buf, result, result is buf, result is options.get("out")

        _, model, *_ = await make(0, order="F")
        model = None if model is None else model.copy()
        await make(1, model)
        expected = await make(2, model, "F")
        plans = planned.count(ctx.rank)
        # Rank 0 goes the long way once more, which the others must not notice.
        for order in "F" if ctx.rank == 0 else "C", "C":
            np.testing.assert_equal(await make(2, model, order), expected)
        assert planned.count(ctx.rank) == plans + (ctx.rank == 0)

    await run_ranks(main, SIZE, chunk_size=chunk_size)


async def test_a_barrier_is_planned_once(planned):
    async def main(ctx):
        assert [await ctx.barrier() for _ in range(3)] == [None] * 3

    await run_ranks(main, 2)
    assert sorted(planned) == [0, 1]


async def test_calls_that_differ_in_anything_are_told_apart():
    async def main(ctx):
        for _ in range(2):
            for dtype, shape in (np.float64, 6), (np.int64, 6), (np.float64, (2, 3)), (np.float64, (6, 1)):
                everyones = np.stack([values(rank, shape, dtype) for rank in range(2)])
                assert_same(await ctx.allgather(values(ctx.rank, shape, dtype)), everyones)
                assert_same(await ctx.allreduce(values(ctx.rank, shape, dtype)), everyones.sum(0))
                assert_same(await ctx.allreduce(values(ctx.rank, shape, dtype), "max"), everyones.max(0))
                assert_same(await ctx.allreduce(values(ctx.rank, shape, dtype), op="min"), everyones.min(0))
                assert_same(await ctx.allreduce(buf=values(ctx.rank, shape, dtype)), everyones.sum(0))
                for root in range(2):
                    assert_same(await ctx.broadcast(values(ctx.rank, shape, dtype), root), everyones[root])

    await run_ranks(main, 2)


async def test_each_result_is_new():
    async def main(ctx):
        gathered = [await ctx.allgather(np.array(step)) for step in range(3)]
        assert np.array(gathered).tolist() == [[0, 0], [1, 1], [2, 2]]

    await run_ranks(main, 2)


async def test_buffers_that_overlap_go_the_long_way():
    async def main(ctx):
        for _ in range(2):
            await ctx.alltoall(values(ctx.rank, (2, 8)), out=np.empty((2, 8)))
        both = values(ctx.rank, (2, 8))
        await ctx.alltoall(both, out=both[:])
        assert_same(both, np.stack([values(rank, (2, 8))[ctx.rank] for rank in range(2)]))

        assert_same(await ctx.allreduce(values(ctx.rank, 8), out=np.empty(8)), total(2, 8))
        with pytest.raises(ValueError, match="partly overlaps"):
            await ctx.allreduce(both.ravel()[:8], out=both.ravel()[4:12])

    await run_ranks(main, 2)


@pytest.mark.parametrize(
    ("writeable", "options", "error", "text"),
    [
        (False, {}, ValueError, "read-only"),
        (True, {"stream": 7}, TypeError, "not a CUDA stream"),
        (True, {"timeout": -1}, ValueError, "not a duration"),
        (True, {"tag": 1.5}, TypeError, "tag must be"),
        (True, {"nonsense": None}, TypeError, "nonsense"),
    ],
)
async def test_a_precedent_excuses_no_bad_argument(writeable, options, error, text):
    async def main(ctx):
        buf = np.zeros(4)
        await ctx.allreduce(buf)
        buf.flags.writeable = writeable
        with pytest.raises(error, match=text):
            ctx.allreduce(buf, **options)
        await assert_usable(ctx)

    await run_ranks(main, 2)


def test_a_repeated_call_keeps_its_timeout():
    async def main(ctx):
        await ctx.allreduce(np.zeros(4), timeout=1.0)
        if ctx.rank == 0:
            with pytest.raises(TimeoutError, match="after 1 s"):
                await ctx.allreduce(np.zeros(4), timeout=1.0)
        await ctx.barrier(tag="afterwards")

    Network().run(main, 2)


@pytest.mark.parametrize(
    ("call", "options"),
    [
        ("allreduce", {"algorithm": "recursive_doubling"}),
        ("allreduce", {"algorithm": "all_to_one", "op": "avg"}),
        ("allreduce", {"algorithm": "ring_chunked"}),
        ("scan", {}),
        ("broadcast", {"root": 1}),
        ("reduce_scatter", {}),
        ("allgather", {}),
    ],
)
async def test_a_plan_serves_lengths_on_both_sides_of_a_chunk(planned, call, options):
    async def main(ctx):
        for length in 5, 7, 1, 0, 16, 17, 3, 60, 12, 10, 9:
            strided, plain = np.repeat(values(ctx.rank, length), 2)[::2], values(ctx.rank, length)
            plans = planned.count(ctx.rank)
            result = await getattr(ctx, call)(plain, **options)
            assert planned.count(ctx.rank) == plans + (length == 5)
            assert_same(result, await getattr(ctx, call)(strided, **options))

    await run_ranks(main, SIZE, chunk_size=16 * values(0, 1).itemsize)


async def test_a_new_length_gets_its_own_signature_and_checks_its_out():
    async def main(ctx):
        await ctx.allreduce(np.ones(2), out=np.empty(2))
        for shape in 3, (1, 3), (2, 1, 5), ():
            assert_same(await ctx.allreduce(values(ctx.rank, shape), out=np.empty(shape)), total(2, shape))
        with pytest.raises(ValueError, match=r"out is float64\[2,3\] but the result is float64\[3,2\]"):
            ctx.allreduce(np.ones((3, 2)), out=np.empty((2, 3)))
        shape = (10, 2) if ctx.rank else (2, 10)
        with pytest.raises(aiocoll.MismatchError, match=r"float64\[2,10\], op=sum.*float64\[10,2\], op=sum"):
            await ctx.allreduce(np.ones(shape), out=np.empty(shape))

    await run_ranks(main, 2)


async def test_more_sizes_than_are_kept_are_told_apart():
    async def main(ctx):
        for length in [*range(2100), *range(0, 2100, 20)]:
            own = values(ctx.rank, length)
            assert_same((await ctx.allgather(own))[1], values(1, length))
            assert_same(await ctx.allreduce(own), total(2, length))

    await run_ranks(main, 2)


async def test_calls_on_objects_at_the_same_time_keep_their_own_heads():
    async def main(ctx):
        for lengths in (100, 1, 1000, 30), (2, 200, 0, 7):
            calls = [ctx.allgather_object(str(ctx.rank) * length) for length in lengths]
            assert [await call for call in calls] == [["0" * length, "1" * length] for length in lengths]

    await run_ranks(main, 2)


async def test_the_last_calls_are_remembered_in_order():
    async def main(ctx):
        for step in range(1500):
            await ctx.allreduce(np.ones(step % 3))
        past, comm = ctx._comm.past_calls(), ctx._comm
        assert [call.sequence for call in past] == list(range(1500 - 1024, 1500))
        assert all(b"float64[%d]" % (call.sequence % 3) in call.signature for call in past)
        assert comm.find_call(past[0].tag, past[0].sequence).signature == past[0].signature
        assert comm.find_call(past[0].tag, past[0].sequence - 1) is None

    await run_ranks(main, 1)


async def test_messages_of_new_lengths_arrive_whole():
    async def main(ctx):
        for length in 5, 7, 0, 1, 100_000, 3, 2_000_000, 10:
            if ctx.rank == 0:
                await ctx.send(values(length, length), 1)
            else:
                room = np.zeros_like(values(0, length))
                assert_same((await ctx.recv(room, 0)).data, values(length, length))

    await run_ranks(main, 2)


async def test_fields_that_are_renamed_in_place_travel_under_their_new_names():
    async def main(ctx):
        records = np.zeros(2, [("x", "f4"), ("y", "f4")])
        for names in ("x", "y"), ("y", "x"):
            records.dtype.names = names
            await ctx.send(records, 0)
            assert (await ctx.recv()).data.dtype.names == names

    await run_ranks(main, 1)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
async def test_a_call_that_is_interrupted_while_it_is_recorded_takes_its_place(kind, monkeypatch):
    async def main(ctx):
        await ctx.allgather(np.zeros(2), out=np.zeros(4))
        with monkeypatch.context() as patch, pytest.raises(aiocoll.AbortedError if ctx.rank else kind):  # noqa: PT012
            if ctx.rank == 0:
                patch.setattr(gather, "_stack_shapes", mock.Mock(side_effect=kind))
            await ctx.allgather(np.zeros(3), out=np.zeros(6))
        await assert_usable(ctx)

    await run_ranks(main, 2)
