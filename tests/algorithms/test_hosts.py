"""`hierarchical` and `auto` on many hosts, on the simulated network, whose times are exact."""

import asyncio

import numpy as np
import pytest

from aiocoll.testing import Network


def simulate(algorithm, count, hosts, **options):
    """Virtual seconds of an allreduce of `count` elements, once the links are made; and the network."""
    network = Network(latency="20us", bandwidth="100Gbit/s", local_latency="1us", local_bandwidth="10GiB/s")
    index = np.arange(count, dtype=np.int32)
    expected = index * len(hosts) + sum(range(len(hosts)))

    async def fn(ctx):
        ctx._comm.link_to_all()
        await asyncio.sleep(1)
        assert np.array_equal(await ctx.allreduce(index + ctx.rank, algorithm=algorithm), expected)

    network.run(fn, len(hosts), hosts=hosts, pool_size=0, **options)
    return network.elapsed - 1, network


@pytest.mark.parametrize("chunk_size", [64, 2000, 1 << 20], ids=["ring", "blocks", "whole"])
@pytest.mark.parametrize("host_count", [5, 6, 7, 11])
def test_any_number_of_hosts_send_the_least(host_count, chunk_size):
    hosts = [*range(host_count)] * 2 + [1]
    for count in 3, 1001:
        _, network = simulate("hierarchical", count, hosts, chunk_size=chunk_size)
        assert network.traffic(between_hosts=True).bytes == 2 * 4 * count * (host_count - 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hosts", "count", "rivals"),
    [
        ([rank // 4 for rank in range(48)], 1 << 18, ["rabenseifner", "ring_chunked"]),
        ([rank % 4 for rank in range(32)], 1 << 14, ["rabenseifner", "recursive_doubling"]),
        ([*range(24)], 1 << 18, ["halving_doubling", "ring_chunked"]),
    ],
    ids=["many hosts", "crowded hosts", "a host each"],
)
def test_auto_beats_the_flat_algorithms(hosts, count, rivals):
    assert simulate("auto", count, hosts)[0] < min(simulate(rival, count, hosts)[0] for rival in rivals)
