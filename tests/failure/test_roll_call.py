"""Who is missing, found out over few links. Simulated."""

import asyncio
import random

import pytest

import aiocoll
from aiocoll.testing import Network, stall


def links(ctx):
    return len(ctx._comm.endpoint.wanted_channels)


def missing_and_links(size, late, frozen, timeout=10):
    async def rank(ctx):
        if ctx.rank in frozen:
            stall(ctx)
        if ctx.rank in late | frozen:
            return await asyncio.sleep(2 * timeout)
        with pytest.raises(aiocoll.CollectiveTimeoutError) as caught:
            await ctx.barrier(timeout=timeout, algorithm="dissemination")
        return set(caught.value.missing), links(ctx)

    return [result for result in Network().run(rank, size) if result]


@pytest.mark.parametrize("size", [2, 3, 8, 24, 65])
@pytest.mark.parametrize("seed", range(3))
def test_the_missing_are_named_over_two_links_for_each_doubling(size, seed):
    absent = random.Random(seed).sample(range(size), max(1, size // 6))
    for missing, count in missing_and_links(size, set(absent[1::2]), set(absent[::2])):
        assert missing == set(absent)
        assert count <= 2 * (size - 1).bit_length()


def test_a_rank_whose_neighbours_are_all_frozen_is_not_named():
    frozen = set(range(24)) - {0, 3}
    assert [missing for missing, _ in missing_and_links(24, set(), frozen)] == [frozen, frozen]


def test_the_log_line_needs_no_more_links_either(caplog):
    async def rank(ctx):
        await asyncio.sleep(32 * (ctx.rank == 7))
        await ctx.barrier(algorithm="dissemination")
        return links(ctx)

    assert max(Network().run(rank, 24)) <= 8
    assert len(caplog.messages) == 23
    assert all(": rank 7 did not make" in line for line in caplog.messages)


def test_a_deadline_just_after_the_log_line_does_not_spoil_it(caplog):
    assert missing_and_links(3, {2}, set(), timeout=31) == [({2}, 2)] * 2
    assert [line.partition(": ")[2][:7] for line in caplog.messages] == ["rank 2 "] * 2


def test_a_pair_that_cannot_link_and_never_needs_to_survives_a_roll_call():
    async def rank(ctx):
        fabric = network._run.fabric
        fabric.separates = lambda a, b: {a, b} == {0, 2}
        await asyncio.sleep(100 * (ctx.rank == 3))
        await ctx.allgather(ctx.rank, algorithm="ring")
        return (await ctx.allgather(ctx.rank, algorithm="ring")).tolist()

    network = Network()
    assert network.run(rank, 5) == [list(range(5))] * 5
