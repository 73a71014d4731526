"""Faults that cut only some links, and ranks that exclude each other, on the simulated network."""

import asyncio
import itertools

import pytest

import aiocoll
from aiocoll.testing import Network
from support.groups import assert_same, assert_usable, values

LIVENESS = 30
A_FEW_SECONDS = 5


def play(size, fault, seed=None):
    """For each rank, the error that its collectives met, and its new group or why it has none."""
    network = Network(seed=seed)

    async def main(ctx):
        await ctx.alltoall(values(0, size))
        await ctx.barrier()
        if ctx.rank == 0:
            asyncio.get_running_loop().call_later(0.01, fault, network)
        with pytest.raises(aiocoll.PeerLostError) as lost:  # noqa: PT012
            while True:
                await ctx.allreduce(values(ctx.rank, 10))
                await asyncio.sleep(0.1)
        assert LIVENESS <= network.elapsed < LIVENESS + A_FEW_SECONDS
        try:
            async with await ctx.shrink() as smaller:
                await assert_usable(smaller)
                assert network.elapsed < LIVENESS + 2 * A_FEW_SECONDS
                return lost.value, smaller.parent_ranks
        except aiocoll.PeerLostError:
            return lost.value, None

    return zip(*network.run(main, size, liveness_timeout=LIVENESS), strict=True)


def without(size, *outcasts):
    survivors = tuple(rank for rank in range(size) if rank not in outcasts)
    return tuple(None if rank in outcasts else survivors for rank in range(size))


@pytest.mark.parametrize("way", ["src", "dst"], ids=["mute", "deaf"])
@pytest.mark.parametrize(("size", "victim"), [(3, 0), (3, 2), (4, 1), (5, 0), (8, 3)])
def test_the_others_go_on_without_a_host_that_is_cut_off_one_way(size, victim, way):
    errors, groups = play(size, lambda network: network.block(**{way: victim}), seed=size)
    assert groups == without(size, victim)
    assert [error.ranks for rank, error in enumerate(errors) if rank != victim] == [[victim]] * (size - 1)


@pytest.mark.parametrize(
    ("size", "pair"), [(size, pair) for size in (3, 4, 5) for pair in itertools.permutations(range(size), 2)]
)
def test_of_two_ranks_that_cannot_reach_each_other_only_the_higher_is_left_out(size, pair):
    errors, groups = play(size, lambda network: network.block(*pair), seed=sum(pair))
    assert groups == without(size, max(pair))
    assert all(set(error.ranks) < set(pair) for error in errors)


def test_a_rank_that_has_lost_several_is_left_out_rather_than_they():
    assert list(play(6, lambda network: network.block(0, [1, 2, 3])))[1] == without(6, 0)


def test_two_ranks_alone_cannot_tell_which_of_them_should_go_on():
    assert list(play(2, lambda network: network.block(0, 1)))[1] == (None, None)


def test_one_ranks_word_cuts_no_healthy_link():
    network = Network()

    async def main(ctx):
        pairs = {rank: await ctx.subgroup([rank, 2]) for rank in (0, 1) if ctx.rank in (rank, 2)}
        await ctx.agree()
        await asyncio.sleep(1)
        network.block(0, 1)
        await asyncio.sleep(2 * LIVENESS)
        with pytest.raises(aiocoll.PeerLostError, match="stopped answering"):
            await ctx.barrier()
        for rank, pair in pairs.items():
            await assert_usable(pair)
            peer = rank + 2 - ctx.rank
            assert_same((await ctx.sendrecv(values(ctx.rank, 9), peer, None, peer)).data, values(peer, 9))
            await pair.close()

    network.run(main, 3, liveness_timeout=LIVENESS)


@pytest.mark.parametrize("lead", [0, 0.0004, 0.0009, 0.0011, 0.0025, -0.0009, -0.0011])
@pytest.mark.parametrize("sides", ["ab", "abb", "aab", "aabb", "abba", "ababb"])
@pytest.mark.parametrize("slow", [0.001, 0.3], ids=["even", "one way slow"])
def test_of_sides_that_exclude_each_other_exactly_one_goes_on(sides, lead, slow):
    def latency(src, dst):
        return {"aa": 1e-5, "bb": 1e-5, "ab": 0.001, "ba": slow}[sides[src] + sides[dst]]

    network = Network(latency=latency)

    async def main(ctx):
        await ctx.alltoall(values(0, ctx.size))
        await asyncio.sleep(10 - network.elapsed + lead * (sides[ctx.rank] == "a"))
        try:
            smaller = await ctx.shrink([rank for rank, side in enumerate(sides) if side != sides[ctx.rank]])
        except aiocoll.PeerLostError:
            return None
        async with smaller:
            await assert_usable(smaller)
            return sides[ctx.rank]

    assert len(set(network.run(main, len(sides))) - {None}) == 1
