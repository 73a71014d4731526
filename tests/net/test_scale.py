"""Start-up with many ranks: links, and descriptors."""

import re
import resource

import pytest

import aiocoll
from aiocoll.testing import Network
from support.net import descriptors, free_port


@pytest.mark.parametrize("size", [5, 32, 100])
def test_a_barrier_opens_two_links_for_each_doubling(size):
    counts = Network().run(count_links, size, hosts=range(size))
    assert max(counts) <= 2 * (size - 1).bit_length()


async def count_links(ctx):
    await ctx.barrier()
    return len(ctx._comm.endpoint.wanted_channels)


async def test_too_few_descriptors_are_refused_with_the_limit_and_the_need():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = descriptors() + 100
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        with pytest.raises(aiocoll.RendezvousError, match=f"the limit is {limit}; run `ulimit -n") as refused:
            await aiocoll.connect(f"127.0.0.1:{free_port()}", rank=0, size=500, connect_timeout=5)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert 2 * 499 < int(re.search(r"needs (\d+)", str(refused.value))[1]) < 2 * 499 + limit
