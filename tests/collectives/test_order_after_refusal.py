"""However a call is refused on one rank, that rank's next call never pairs with a peer's earlier one."""

import asyncio
import inspect
import threading

import numpy as np
import pytest

import aiocoll
from aiocoll import AbortedError, Context, MismatchError, PeerLostError
from aiocoll.testing import Network
from support.groups import assert_usable

LOCAL = {"abort", "close", "describe", "empty", "stats", "transport_to"}
NOT_IN_THE_ORDER = LOCAL | {
    "abandon",
    "send",
    "recv",
    "sendrecv",
    "send_many",
    "recv_many",
    "send_object",
    "recv_object",
}
APART = {"agree", "shrink", "grow", "subgroup"}
COLLECTIVES = [
    name
    for name, _ in inspect.getmembers(Context, callable)
    if name[0] != "_" and name not in NOT_IN_THE_ORDER | APART
]


def simulate(rank, size=2):
    return Network().run(rank, size)


async def outcome(operation):
    try:
        return await operation
    except aiocoll.AiocollError as error:
        return type(error)


async def two_steps(ctx, first_on_rank_0, *, warm=False, tag=0):
    """The right sums are 11 and 22. Pairing rank 0's second call with rank 1's first makes 12."""
    first, second = (np.array(n * 10**ctx.rank) for n in (1, 2))
    if warm:
        await ctx.allreduce(first.copy(), tag=tag)
    results = []
    if ctx.rank == 0:
        with pytest.raises((TypeError, ValueError, RuntimeError)):
            first_on_rank_0(ctx, first)
    else:
        results.append(await outcome(ctx.allreduce(first, tag=tag, timeout=5)))
    return [*results, await outcome(ctx.allreduce(second, tag=tag, timeout=5))]


def from_another_thread(ctx, array):
    errors = []

    def call():
        try:
            ctx.allreduce(array)
        except RuntimeError as error:
            errors.append(error)

    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    raise errors[0]


@pytest.mark.parametrize("warm", [False, True], ids=["first", "repeated"])
@pytest.mark.parametrize(
    "mistake",
    [
        lambda ctx, a: ctx.allreduce(a, async_op=True),
        lambda ctx, a: ctx.allreduce(),
        lambda ctx, a: ctx.allreduce(a, "sum", a),
        lambda ctx, a: ctx.allreduce(a, "sum", op="sum"),
        lambda ctx, a: ctx.allreduce(a, timeout="soon"),
        from_another_thread,
    ],
    ids=["keyword", "missing", "surplus", "twice", "timeout", "thread"],
)
async def test_a_refusal_takes_its_place(mistake, warm):
    results = await aiocoll.testing.run_ranks(lambda ctx: two_steps(ctx, mistake, warm=warm), 2)
    assert results == [[22], [AbortedError, 22]]


@pytest.mark.parametrize("name", COLLECTIVES)
def test_every_collective_takes_the_place_of_its_tag(name):
    def mistake(ctx, _):
        getattr(ctx, name)(async_op=True, tag="mine")

    assert simulate(lambda ctx: two_steps(ctx, mistake, tag="mine")) == [[22], [AbortedError, 22]]


@pytest.mark.parametrize("warm", [False, True], ids=["first", "repeated"])
@pytest.mark.parametrize("meant", [0, "mine"])
@pytest.mark.parametrize("bad", [1.5, None, "x" * 257])
def test_after_a_bad_tag_nothing_pairs(bad, meant, warm):
    async def rank(ctx):
        results = await two_steps(ctx, lambda ctx, a: ctx.allreduce(a, tag=bad), warm=warm, tag=meant)
        await ctx.agree(tag=meant)
        return [*results, await ctx.allreduce(np.array(1), tag=meant)]

    assert simulate(rank) == [[MismatchError, 2], [MismatchError, AbortedError, 2]]


def test_the_mismatch_names_the_bad_tag_and_shrink_ends_it():
    async def rank(ctx):
        if ctx.rank == 0:
            with pytest.raises(TypeError, match="tag must be"):
                ctx.barrier(tag=1.5)
        await ctx.agree()  # lines up tag 0 only
        with pytest.raises(
            MismatchError, match=r"rank 0 called barrier\S* after a call with a bad tag.*shrink"
        ):
            await ctx.barrier(tag=1)
        async with await ctx.shrink() as fresh:
            await fresh.barrier(tag=1)

    simulate(rank)


def test_ranks_that_made_the_same_mistake_at_the_same_point_go_on():
    async def rank(ctx):
        for call in ctx.barrier, ctx.agree, lambda tag: ctx.subgroup([0, 1], tag=tag):
            with pytest.raises(TypeError, match="tag must be"):
                call(tag=1.5)
        await assert_usable(ctx)
        await (await ctx.subgroup([0, 1])).close()
        return await ctx.agree()

    assert simulate(rank) == [True, True]


def test_bad_tags_at_different_points_do_not_cancel_out():
    async def rank(ctx):
        waiting = []
        for step, tag in enumerate("ab"):
            if step == ctx.rank:
                with pytest.raises(TypeError):
                    ctx.allreduce(np.array(1), tag=None)
            else:
                waiting.append(outcome(ctx.allreduce(np.array(1), tag=tag, timeout=1)))
        waiting += [outcome(ctx.allreduce(np.array(10), tag=tag, timeout=1)) for tag in "ab"]
        return await asyncio.gather(*waiting)

    for results in simulate(rank):
        assert all(isinstance(result, type) for result in results)


@pytest.mark.parametrize("tag", [0, "mine"])
@pytest.mark.parametrize(
    ("ranks", "options"),
    [([0, 1], {"async_op": True}), ([0, 1], {"timeout": -1}), ([0, 1], {"algorithm": "?"}), ([0, 1, 1], {})],
)
def test_a_refused_subgroup_takes_its_place(ranks, options, tag):
    async def rank(ctx):
        if ctx.rank == 0:
            with pytest.raises((TypeError, ValueError)):
                ctx.subgroup(ranks, tag=tag, **options)
        else:
            assert await outcome(ctx.subgroup([0, 1], tag=tag)) in (AbortedError, PeerLostError)
        async with await ctx.subgroup([0, 1], tag=tag) as group:
            await assert_usable(group)

    simulate(rank)


@pytest.mark.parametrize(("ranks", "tag"), [([0, 1.0], 0), ([0, 1], 1.5)])
def test_after_a_subgroup_that_names_no_place_none_pairs(ranks, tag):
    async def rank(ctx):
        if ctx.rank == 0:
            with pytest.raises(TypeError):
                ctx.subgroup(ranks, tag=tag)
        assert await outcome(ctx.subgroup([0, 1])) in (MismatchError, PeerLostError)
        await assert_usable(ctx)

    simulate(rank)


def test_a_subgroup_called_by_an_outsider_changes_nothing():
    async def rank(ctx):
        if ctx.rank == 0:
            with pytest.raises(ValueError, match="only members call"):
                ctx.subgroup([1])
        await (await ctx.subgroup([0, 1])).close()

    simulate(rank)


@pytest.mark.parametrize("mistake", [{"async_op": True}, {"timeout": -1}, {"flag": np.ones(2)}])
def test_a_refused_agree_counts_as_no(mistake):
    async def rank(ctx):
        if ctx.rank == 0:
            with pytest.raises((TypeError, ValueError)):
                ctx.agree(**mistake)
        else:
            assert not await ctx.agree()
        await assert_usable(ctx)
        assert await ctx.agree()

    simulate(rank)


def test_after_an_agree_with_a_bad_tag_neither_agreements_nor_collectives_pair():
    async def rank(ctx):
        if ctx.rank == 0:
            with pytest.raises(TypeError):
                ctx.agree(False, 1.5)
        with pytest.raises(MismatchError, match="bad tag"):
            await ctx.agree()
        with pytest.raises(MismatchError, match="bad tag"):
            await ctx.barrier()
        async with await ctx.shrink() as fresh:
            assert await fresh.agree()

    simulate(rank)


@pytest.mark.parametrize("refused", [0, 1])
@pytest.mark.parametrize(
    "mistake", [lambda c: c.shrink([7]), lambda c: c.shrink(x=1), lambda c: c.grow(2, 1)]
)
def test_a_refused_shrink_or_grow_takes_its_place(mistake, refused):
    async def rank(ctx):
        if ctx.rank == refused:
            with pytest.raises((TypeError, ValueError)):
                mistake(ctx)
        else:
            with pytest.raises(AbortedError, match=f"rank {refused} failed in it with"):
                await ctx.shrink()
        async with await ctx.shrink() as fresh:
            await assert_usable(fresh)

    simulate(rank)


async def test_the_advice_for_another_thread_works():
    async with aiocoll.connect() as ctx:
        loop = asyncio.get_running_loop()
        with pytest.raises(RuntimeError, match="inside an `async def`"):
            await asyncio.to_thread(lambda: asyncio.run_coroutine_threadsafe(ctx.barrier(), loop))

        async def call():
            return await ctx.allreduce(np.array(3))

        assert await asyncio.to_thread(lambda: asyncio.run_coroutine_threadsafe(call(), loop).result()) == 3
