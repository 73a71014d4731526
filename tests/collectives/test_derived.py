import asyncio

import numpy as np
import pytest

from aiocoll import (
    AbortedError,
    ClosedError,
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
    local_group,
)
from aiocoll.testing import run_ranks
from support.groups import PATIENCE, assert_usable, on_every_link


def open_contexts(ctx):
    return len(ctx._member.endpoint.open_comms())


@on_every_link
def test_split_groups_by_color_and_orders_by_key(run):
    async def rank(ctx):
        part = await ctx.split(["a", 7, "a", None, "a", 7][ctx.rank], [5, 0, -1, 0, 5, None][ctx.rank])
        if part is None:
            return None
        async with part, await part.split(0, -part.rank) as mirrored:
            assert (await part.allgather(np.array(ctx.rank))).tolist() == list(part.parent_ranks)
            assert mirrored.parent_ranks == tuple(reversed(range(part.size)))
            await assert_usable(mirrored)
            assert ctx.parent_ranks is None
            return part.rank, part.parent_ranks

    a, b = (2, 0, 4), (1, 5)
    assert run(rank, 6) == [(1, a), (0, b), (0, a), None, (2, a), (1, b)]


@on_every_link
def test_subgroup_needs_only_its_members_and_no_new_link(run):
    async def rank(ctx):
        await ctx.barrier(algorithm="all_to_all")
        links = {channel: channel.link for channel in ctx._member.endpoint.wanted_channels}
        if ctx.rank != 1:
            async with await ctx.subgroup([3, 0, 2]) as sub:
                assert (await sub.allgather(np.array(ctx.rank))).tolist() == [3, 0, 2]
                assert sub.parent_ranks == (3, 0, 2)
        assert links == {channel: channel.link for channel in ctx._member.endpoint.wanted_channels}
        await assert_usable(ctx)

    run(rank, 4)


async def test_each_new_context_has_an_id_and_an_order_of_its_own():
    async def rank(ctx):
        calls = [
            lambda: ctx.split(0, tag="a"),
            lambda: ctx.split(0, tag="b"),
            lambda: ctx.subgroup([0, 1], tag="a"),
            lambda: ctx.subgroup([0, 1], tag="b"),
        ]
        order = slice(None, None, -1 if ctx.rank else 1)
        made = await asyncio.gather(*[call() for _ in range(2) for call in calls[order]])
        made = made[:4][order] + made[4:][order]
        sums = [each.allreduce(np.array(number)) for number, each in list(enumerate(made))[order]]
        assert [int(total) for total in await asyncio.gather(*sums)][order] == list(range(0, 16, 2))
        await asyncio.gather(*(each.close() for each in made))
        return [each._comm.context for each in [ctx, *made]]

    first, second = await run_ranks(rank, 2, timeout=PATIENCE)
    assert first == second
    assert len(set(first)) == 9


@on_every_link
def test_a_new_context_outlives_its_parent(run):
    async def rank(ctx):
        async with await ctx.split(0) as part:
            await ctx.close()
            with pytest.raises(ClosedError):
                ctx.subgroup([ctx.rank])
            await assert_usable(part)

    run(rank, 3)


@pytest.mark.parametrize(
    "derive", [lambda c: c.split(0), lambda c: c.subgroup(range(3))], ids=["split", "subgroup"]
)
@pytest.mark.parametrize("turns", [0, 1, 2, 3, 5, 8, "all"])
@pytest.mark.parametrize("late", [0, 1, 2])
async def test_cancelling_leaks_no_context_and_leaves_no_peer_waiting(derive, turns, late):
    async def rank(ctx):
        if ctx.rank == late:
            await asyncio.sleep(0.001)
        operation = derive(ctx)
        if ctx.rank == 0:
            for _ in range(0 if turns == "all" else turns):
                await asyncio.sleep(0)
            while turns == "all" and not operation.done():
                await asyncio.sleep(0)
            task = asyncio.create_task(operation)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        else:
            with pytest.raises((AbortedError, PeerLostError), match="rank 0"):
                await use(operation)
        assert open_contexts(ctx) == 1
        await assert_usable(ctx)
        await use(derive(ctx))

    async def use(operation):
        async with await operation as made:
            await assert_usable(made)

    await run_ranks(rank, 3, timeout=PATIENCE)


async def test_a_subgroup_that_is_refused_or_times_out_leaves_nothing_open():
    async with local_group(3) as (ctx, other, _):
        for ranks, kind, text in [
            (2, TypeError, "not a list of ranks"),
            ([0, 3], ValueError, r"ranks\[1\]=3 is out of range"),
            ([0, 1, 1], ValueError, "twice"),
            ([1, 2], ValueError, "lacks this rank"),
        ]:
            with pytest.raises(kind, match=text):
                ctx.subgroup(ranks)
        with pytest.raises(ValueError, match="timeout"):
            ctx.subgroup([0, 1], timeout=-1)
        with pytest.raises(AbortedError):
            await other.subgroup([0, 1])
        with pytest.raises(CollectiveTimeoutError):
            await ctx.subgroup([0, 2], timeout=0.01)
        assert open_contexts(ctx) == open_contexts(other) == 1


async def test_subgroups_with_fresh_tags_leave_nothing_behind():
    async def rank(ctx):
        for request in range(1100 * (ctx.rank != 1)):
            async with await ctx.subgroup([2, 0], tag=f"request {request}") as pair:
                assert pair.parent_ranks == (2, 0)
        return len(ctx._splitter._ids_given) + sum(
            len(comm.lanes()) for comm in ctx._member.endpoint.open_comms()
        )

    assert max(await run_ranks(rank, 3, timeout=PATIENCE)) < 100


@pytest.mark.parametrize("tag", [0, "other"])
async def test_subgroups_in_different_orders_mismatch_and_all_closes_with_the_parent(tag):
    async with local_group(2) as (first, second):
        calls = first.subgroup([0, 1], tag=tag), second.subgroup([1, 0], tag=tag)
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, MismatchError)
            assert "subgroup([1, 0]" in str(error)
        first.abort()
    assert open_contexts(first) == open_contexts(second) == 0
