import pytest

import aiocoll
from aiocoll.testing import Network


def test_a_rank_is_excluded_from_a_context_that_it_does_not_have_yet():
    async def rank(ctx):
        async with await ctx.shrink() as made:
            if ctx.rank == 2:
                with pytest.raises(aiocoll.PeerLostError, match="excluded"):
                    await made.barrier()
                return None
            async with await made.shrink([2]) as rest:
                return rest.parent_ranks

    # Rank 1's word reaches rank 2 before rank 0's decision does.
    network = Network(latency=lambda src, dst: 0.1 if {src, dst} == {0, 2} else 0.001)
    assert network.run(rank, 3) == [(0, 1), (0, 1), None]
