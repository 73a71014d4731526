"""Python's own things that are no buffers: each refusal's advice works."""

import array
import asyncio
import dataclasses
import datetime
import decimal
import fractions
import operator
from collections.abc import Mapping

import numpy as np
import pytest

import aiocoll
from aiocoll.testing import run_ranks
from support.advice import FILL, advised, assert_array_advice, assert_refused_everywhere, refusal
from support.groups import assert_same, assert_usable


async def test_masked_arrays():
    async def rank(ctx):
        masked = np.ma.array([9, ctx.rank], mask=[1, 0])
        await assert_array_advice(ctx, masked, np.array([FILL, ctx.rank]), "mask would be ignored")
        await assert_refused_everywhere(ctx, np.ma.masked, "mask would be ignored")

    await run_ranks(rank, 2)


def moment(hour, east=0):
    return datetime.datetime(2026, 1, 1, hour, tzinfo=datetime.timezone(datetime.timedelta(hours=east)))


@pytest.mark.parametrize(
    ("make", "largest"),
    [
        (lambda rank: range(rank, 2 + rank), [1, 2]),
        (lambda rank: {8, rank}, [1, 8]),
        (lambda rank: (x for x in (rank, 5)), [1, 5]),
        (lambda rank: {"a": rank}.values(), [1]),
        (lambda rank: [rank, 0.5], [1, 0.5]),
        (lambda rank: datetime.date(2026, 1, 1 + rank), datetime.date(2026, 1, 2)),
        (lambda rank: datetime.datetime(2026, 1, 1, rank), datetime.datetime(2026, 1, 1, 1)),
        (lambda rank: moment(9, east=5) if rank else moment(6), datetime.datetime(2026, 1, 1, 6)),
        (lambda rank: datetime.timedelta(rank), datetime.timedelta(1)),
        (lambda rank: decimal.Decimal(rank) / 4, 0.25),
        (lambda rank: fractions.Fraction(rank, 4), 0.25),
    ],
)
async def test_what_converts_to_an_array_or_a_number(make, largest):
    async def rank(ctx):
        fixed = await advised(ctx.allreduce, "buf", make(ctx.rank))
        assert np.array(await ctx.allreduce(fixed, "max")).tolist() == largest
        await advised(ctx.allgather, "buf", make(ctx.rank))

    await run_ranks(rank, 2)


@pytest.mark.parametrize(
    ("thing", "words"),
    [
        (None, "broadcast_object"),
        ("text", "broadcast_object"),
        (object(), "broadcast_object"),
        (range(2), "np.array"),
        (decimal.Decimal(1), "float"),
    ],
)
async def test_every_call_gives_advice(thing, words):
    async def rank(ctx):
        if thing is None:  # which some arguments take
            assert words in await refusal(lambda: ctx.broadcast(None), "buf")
            assert words in await refusal(lambda: ctx.broadcast_many(None), "arrays")
        else:
            await assert_refused_everywhere(ctx, thing, words)

    await run_ranks(rank, 2)


@dataclasses.dataclass(slots=True)
class Metrics:
    loss: float
    counts: np.ndarray


async def test_what_goes_to_allreduce_many():
    async def rank(ctx):
        for thing, which in ({"loss": 0.5}, 0), ([0.5], 1), (iter([0.5]), 1):
            result = await ctx.allreduce_many(await advised(ctx.allreduce, "buf", thing, which))
            assert result in ({"loss": 1}, [1])
        for argument, call in ("buf", ctx.allreduce), ("arrays", ctx.allreduce_many):
            metrics = Metrics(0.5, np.ones(2))
            assert Metrics(**await ctx.allreduce_many(await advised(call, argument, metrics))).loss == 1
            assert_same(metrics.counts, np.full(2, 2.0))
        assert await ctx.allreduce_many(await advised(ctx.allreduce_many, "arrays", {"n": 1}.items())) == {
            "n": 2
        }
        operation = ctx.allreduce(1)
        assert "await it first" in await refusal(lambda: ctx.allreduce(operation), "buf")
        assert await ctx.allreduce(await operation) == 4

    await run_ranks(rank, 2)


async def test_one_buffer_is_not_a_container_of_numbers():
    async def rank(ctx):
        assert "pass a list" in await refusal(
            lambda: ctx.allreduce_many(array.array("d", [1])), "arrays is one"
        )

    await run_ranks(rank, 2)


async def test_temporaries_deep_in_a_nest_are_only_read(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.ones(2))

    async def rank(ctx):
        with np.load(tmp_path / "w.npz") as file:
            with pytest.raises(TypeError, match=r"^arrays\['a'\]\['w'\] is a new array at each look-up"):
                ctx.allreduce_many({"a": file})
            result = await ctx.broadcast_many({"a": {"w": np.zeros(2)} if ctx.rank else file})
        assert_same(result["a"]["w"], np.ones(2))
        await assert_usable(ctx)

    await run_ranks(rank, 2)


class Named(Mapping):
    def __init__(self, name, **entries):
        self.name, self.entries = name, entries

    def __getitem__(self, key):
        return self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


class Floats(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, float(value))


async def test_mappings_with_ways_of_their_own():
    async def rank(ctx):
        assert await ctx.allreduce_many(Named("train", loss=0.5)) == {"loss": 1}
        result = await ctx.allreduce_many(Floats(loss=0.5))
        assert (type(result), result) == (Floats, {"loss": 1})

    await run_ranks(rank, 2)


async def test_a_type_that_the_op_cannot_reduce_is_traced_to_its_array():
    async def rank(ctx):
        with pytest.raises(TypeError, match=r"arrays\['steps'\] is the first array of that type"):
            ctx.allreduce_many({"loss": 0.5, "steps": np.ones(1, int)}, "mean")

    await run_ranks(rank, 2)


@pytest.mark.parametrize("op", [sum, max, operator.add])
async def test_a_function_that_takes_no_out_is_refused_at_the_call(op):
    async def rank(ctx):
        with pytest.raises(TypeError, match="is not a reduction; choose from sum"):
            ctx.allreduce(1, op)

    await run_ranks(rank, 2)


async def test_calls_of_a_function_that_a_local_group_decorates_may_overlap():
    @aiocoll.local_group(2)
    async def wait(entered, leave):
        entered.set()
        await leave.wait()

    before, tasks, leave = len(asyncio.all_tasks()), [], asyncio.Event()
    for _ in range(2):
        tasks.append(asyncio.create_task(wait(entered := asyncio.Event(), leave)))
        await entered.wait()
    leave.set()
    await asyncio.gather(*tasks)
    assert len(asyncio.all_tasks()) == before
