"""A silent partition between real processes, in network namespaces."""

import asyncio
import subprocess
import time

import pytest

import aiocoll
from support.groups import PATIENCE, assert_usable, values
from support.hosts import Cluster

CUT_OFF = 2


async def be_rank(rank, store, unplug):
    options = {"token": "test", "liveness_timeout": 2, "timeout": 2 * PATIENCE}
    async with aiocoll.connect(store, rank=rank, size=4, **options) as ctx:
        await assert_usable(ctx)
        assert ctx.transport_to(rank ^ 1) == "tcp"
        await ctx.barrier()
        began, buf = time.monotonic(), values(rank, 2_000_000)
        with pytest.raises(aiocoll.PeerLostError) as lost:  # noqa: PT012
            await ctx.barrier()  # past this one, every rank is ready for the error
            if rank == CUT_OFF:
                asyncio.get_running_loop().call_later(0.1, subprocess.run, unplug)
            while True:
                await ctx.allreduce(buf, "max")
        noticed_after = time.monotonic() - began
        try:
            smaller = await ctx.shrink()
        except aiocoll.PeerLostError as error:
            return lost.value.ranks, noticed_after, str(error)
        async with smaller:
            await assert_usable(smaller)
            return lost.value.ranks, noticed_after, smaller.parent_ranks


@pytest.mark.slow
def test_the_majority_goes_on_and_the_minority_is_told_why_it_cannot():
    with Cluster(4) as cluster:
        store, unplug = f"tcp://{cluster.address(0)}:29500", cluster.unplug_command(CUT_OFF)
        started = [cluster.start(rank, be_rank, rank, store, unplug) for rank in range(4)]
        results = [result() for result in started]
    print("noticed after", [f"{seconds:.1f} s" for _, seconds, _ in results])
    assert "ranks 0-1, 3 cannot be reached but may be alive" in results.pop(CUT_OFF)[2]
    assert [(lost, survivors) for lost, _, survivors in results] == [([CUT_OFF], (0, 1, 3))] * 3
