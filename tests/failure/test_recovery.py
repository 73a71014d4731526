"""`agree` and `shrink`."""

import asyncio
import os
import signal

import numpy as np
import pytest

import aiocoll
from aiocoll.testing import Network, kill, resume, stall
from aiocoll_transports.protocol.faults.departures import Departure
from support.groups import assert_usable, between_processes, on_every_link, values


def later(delay, action, *args):
    asyncio.get_running_loop().call_later(delay, action, *args)


@on_every_link
def test_agree_is_true_only_if_all_pass_true(run):
    async def rank(ctx):
        return [await ctx.agree(), await ctx.agree(ctx.rank != 2), await ctx.agree(np.True_, tag="x")]

    assert run(rank, 4) == [[True, False, True]] * 4
    assert run(rank, 1) == [[True, True, True]]


@on_every_link
def test_agree_fails_unfinished_calls_and_lines_up_its_tag_alone(run):
    async def rank(ctx):
        other_tag = ctx.allreduce(np.array(1), tag="other") if ctx.rank else None
        surplus = [ctx.allreduce(values(ctx.rank, 300_000)) for _ in range(ctx.rank)]
        await ctx.barrier(tag="all have called")
        assert await ctx.agree()
        for operation in surplus:
            with pytest.raises(aiocoll.AbortedError):
                await operation
        await assert_usable(ctx)
        return int(await (other_tag or ctx.allreduce(np.array(1), tag="other")))

    assert run(rank, 3) == [3, 3, 3]


@pytest.mark.parametrize("victims", [(0,), (0, 1), (0, 3), (2,), (0, 1, 2)])
def test_survivors_agree_whenever_coordinators_die(victims):
    answers = set()
    for seed in range(40):
        moments = np.random.default_rng(seed).uniform(0, 0.004, len(victims))

        async def rank(ctx, moments=moments):
            if ctx.rank in victims:
                later(moments[: victims.index(ctx.rank) + 1].sum(), kill, ctx)
            answer = await ctx.agree()
            async with await ctx.shrink() as smaller:
                await asyncio.sleep(0.1)
                return answer, smaller.parent_ranks

        results = Network(seed=seed).run(rank, 5, return_exceptions=True)
        survivors = sorted(set(range(5)) - set(victims))
        ((answer, members),) = {results[rank] for rank in survivors}
        assert set(members) >= set(survivors)
        answers.add(answer)
    assert answers == {True, False}


def test_an_answer_that_one_rank_has_acted_on_survives_its_coordinator():
    """Rank 0's commit reaches rank 2 alone. Rank 1 takes over, with no vote of rank 0's to go by."""

    async def rank(ctx):
        answer = await ctx.agree()
        if ctx.rank == 2:
            network.partition(0)
        await asyncio.sleep(60)
        return answer

    network = Network(latency=lambda src, dst: 0.01 if (src, dst) == (0, 1) else 1e-4)
    assert network.run(rank, 3) == [True] * 3


def test_a_vote_stands_when_its_caller_stops_waiting():
    async def rank(ctx):
        if ctx.rank == 0:
            ctx.agree().cancel()
        elif ctx.rank == 1:
            with pytest.raises(aiocoll.CollectiveTimeoutError) as caught:
                await ctx.agree(timeout=1)
            assert caught.value.missing == [2]
        else:
            await asyncio.sleep(5)
            assert await ctx.agree()
        return await ctx.agree(ctx.rank > 0)

    assert Network().run(rank, 3) == [False] * 3


def test_peers_hear_that_a_cancelled_shrink_left_the_new_context():
    async def rank(ctx):
        if ctx.rank == 1:
            ctx.shrink().cancel()
        else:
            async with await ctx.shrink() as new:
                with pytest.raises(aiocoll.PeerLostError, match="rank 1 gave up"):
                    await new.barrier()
        await assert_usable(ctx)

    Network().run(rank, 3)


@pytest.mark.parametrize("stuck", [0, 1])
def test_a_stuck_rank_is_excluded_and_refused_when_it_wakes(stuck):
    async def rank(ctx):
        if ctx.rank == stuck:
            stall(ctx)
            later(10, resume, ctx)
            await asyncio.sleep(11)
            for call in ctx.barrier, ctx.shrink, ctx.agree, lambda: ctx.send(b"x", 2):
                with pytest.raises(aiocoll.PeerLostError, match="excluded"):
                    await call()
            return None
        with pytest.raises(aiocoll.CollectiveTimeoutError) as caught:
            await ctx.barrier(timeout=1)
        async with await ctx.shrink(exclude=caught.value.missing if ctx.rank == 2 else ()) as new:
            await assert_usable(new)
            await asyncio.sleep(20)
            return new.parent_ranks

    results = Network().run(rank, 4)
    del results[stuck]
    assert results == [tuple(rank for rank in range(4) if rank != stuck)] * 3


@pytest.mark.parametrize(("size", "goes_on"), [(4, []), (5, [2, 3, 4])])
def test_only_a_majority_outlives_a_partition_unless_told_to(size, goes_on):
    async def rank(ctx):
        network.partition([0, 1])
        try:
            new = await ctx.shrink()
        except aiocoll.PeerLostError as error:
            refusal, new = error, await ctx.shrink(quorum=False)
        else:
            refusal = None
        async with new:
            await assert_usable(new)
            return refusal and refusal.ranks, list(new.parent_ranks)

    network = Network()
    sides = [[0, 1], list(range(2, size))]
    assert network.run(rank, size) == [
        (None if rank in goes_on else sides[rank < 2], sides[rank >= 2]) for rank in range(size)
    ]


@pytest.mark.slow
@between_processes
def test_a_minority_goes_on_when_the_rest_have_exited_one_after_another(transport):
    async def rank(ctx):
        original = ctx.rank
        while ctx.size > 1:
            await assert_usable(ctx)
            assert await ctx.agree()
            if ctx.rank < max(1, ctx.size - 2):
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(aiocoll.PeerLostError):
                await ctx.barrier()
            while (ctx := await ctx.shrink()) and not await ctx.agree():
                pass
        return original

    assert aiocoll.spawn(rank, 5, transport=transport, return_exceptions=True)[4] == 4


async def test_bad_arguments():
    async with aiocoll.connect() as ctx:
        with pytest.raises(ValueError, match="a rank in exclude=3 is out of range"):
            ctx.shrink([3])
        with pytest.raises(TypeError, match="tag must be"):
            ctx.agree(tag=1.5)
        with pytest.raises(ValueError, match="min=2 and max=1"):
            ctx.grow(2, 1)
        with pytest.raises(ValueError, match="met at no store"):
            ctx.grow()
        assert await ctx.agree()


def test_ranks_that_shrink_differently_are_told():
    async def rank(ctx):
        with pytest.raises(aiocoll.MismatchError, match=r"quorum=True.* rank 1 called shrink\(quorum=False"):
            await ctx.shrink(quorum=ctx.rank == 0)

    Network().run(rank, 2)


@pytest.mark.parametrize(("size", "goes_on"), [(2, []), (4, []), (3, [1, 2]), (5, [2, 3, 4])])
def test_excluding_the_far_side_of_a_partition_makes_no_majority(size, goes_on):
    async def rank(ctx):
        network.partition(list(range(size // 2)))
        with pytest.raises(aiocoll.CollectiveTimeoutError) as caught:
            await ctx.barrier(timeout=1)
        async with await ctx.shrink(exclude=caught.value.missing) as new:
            return list(new.parent_ranks)

    network = Network()
    for number, result in enumerate(network.run(rank, size, return_exceptions=True)):
        assert result == goes_on if number in goes_on else "no majority" in str(result)


@on_every_link
def test_ranks_that_can_be_told_of_their_exclusion_count_against_no_majority(run):
    async def rank(ctx):
        if ctx.rank:
            with pytest.raises(aiocoll.PeerLostError, match="excluded"):
                await ctx.barrier()
            return None
        async with await ctx.shrink(exclude=[1, 2]) as new:
            return new.size

    assert run(rank, 3)[0] == 1


@pytest.mark.parametrize("leaver", [0, 3])
def test_nobody_waits_for_a_rank_that_excludes_itself(leaver):
    async def rank(ctx):
        if ctx.rank == leaver:
            with pytest.raises(aiocoll.PeerLostError, match="excluded"):
                await ctx.shrink(exclude=[leaver])
            return await asyncio.sleep(10)
        async with await ctx.shrink(timeout=1) as new:
            return new.size

    assert set(Network().run(rank, 6)) == {None, 5}


def test_a_rank_that_was_taken_for_lost_is_told_so():
    async def rank(ctx):
        if ctx.rank == 0:
            ctx._comm.depart(ctx._comm.channels[2], Departure("unusable", "cannot be linked to"))
        if ctx.rank == 2:
            with pytest.raises(aiocoll.PeerLostError, match="took rank 2 for lost"):
                await ctx.shrink()
        else:
            await (await ctx.shrink()).close()
            await asyncio.sleep(ctx.rank)
            await ctx.close()

    Network().run(rank, 3)
