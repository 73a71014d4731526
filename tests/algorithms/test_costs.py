"""What algorithms send, where it goes, and the scratch that they take."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from aiocoll.algorithms import Span
from aiocoll.algorithms._registry import ALGORITHMS
from aiocoll.algorithms._topology import tour
from support.algorithms import Trial, every_algorithm, ranks_on, reducer_for, run_all


class Tapped:
    """A group that counts the bytes that it sends to other hosts."""

    def __init__(self, group, leaving):
        self.group, self.leaving = group, leaving

    def __getattr__(self, name):
        return getattr(self.group, name)

    def count(self, peer, src):
        if self.hosts[peer] != self.hosts[self.rank]:
            self.leaving[self.hosts[self.rank]] += src.nbytes

    def send(self, peer, src):
        self.count(peer, src)
        return self.group.send(peer, src)

    def multicast(self, peers, src):
        for peer in peers:
            self.count(peer, src)
        return self.group.multicast(peers, src)

    def exchange(self, to, src, *incoming):
        self.count(to, src)
        return self.group.exchange(to, src, *incoming)

    def subset(self, ranks):
        return Tapped(self.group.subset(ranks), self.leaving)


async def bytes_leaving_hosts(hosts, body, nbytes, *args):
    leaving = Counter()
    async with ranks_on(hosts) as contexts:
        await run_all(
            contexts,
            lambda group, buf: body(Tapped(group, leaving), buf, *args),
            lambda rank: [Span.of(np.ones(nbytes, np.uint8))],
            reducer_for("sum", np.uint8),
        )
    return [leaving[host] for host in range(len(set(hosts)))]


@pytest.mark.parametrize("hosts", ["abab", "abcabcabc", "abacabab", "baaaaab", "abcd", "aaa"])
async def test_hierarchical_sends_the_least_between_hosts(hosts):
    count = len(set(hosts))
    leaving = await bytes_leaving_hosts(hosts, ALGORITHMS["allreduce"]["hierarchical"], 3600)
    assert leaving == [2 * 3600 * (count - 1) // count] * count


async def test_a_ring_leaves_each_host_by_one_link():
    leaving = await bytes_leaving_hosts("abcabcabc", ALGORITHMS["allreduce"]["ring_chunked"], 900)
    assert leaving == [2 * 800] * 3


@pytest.mark.parametrize("root", range(6))
async def test_a_pipeline_enters_each_other_host_once(root):
    assert sum(await bytes_leaving_hosts("abcabc", ALGORITHMS["broadcast"]["pipeline"], 100, root)) == 200


def test_a_tour_keeps_hosts_together():
    hosts = (2, 0, 1, 0, 2, 2, 1)
    for first in range(len(hosts)):
        ranks, places = tour(hosts, first)
        assert [places[rank] for rank in ranks] == list(range(len(hosts)))
        assert ranks[0] == first
        assert sum(hosts[a] != hosts[b] for a, b in pairwise(ranks)) == 2


@pytest.mark.parametrize("size", [*range(1, 14), 16, 17])
async def test_the_double_tree_sends_at_most_twice_the_buffer(size):
    async with ranks_on(size) as contexts:
        await Trial(contexts, 100).allreduce(ALGORITHMS["allreduce"]["tree"])
        assert max(ctx.stats().bytes_sent for ctx in contexts) <= 2 * 800


async def test_a_tiny_allreduce_takes_little_scratch():
    async with ranks_on(8) as contexts:
        await Trial(contexts, 1).allreduce(ALGORITHMS["allreduce"]["shared_one_shot"])
        assert 0 < max(ctx._member.pool.used for ctx in contexts) <= 4096


@pytest.mark.parametrize(("op", "credit"), [("sum", False), (np.add, True)])
async def test_scratch_does_not_grow_with_the_buffer(op, credit):
    chunk_size, hosts = 512, "aabbb"
    for case in every_algorithm("allreduce", "reduce_scatter", "reduce", "scan"):
        async with ranks_on(hosts, chunk_size=chunk_size, credit=credit) as contexts:
            await Trial(contexts, 128 * chunk_size // 8, op=op).check(*case)
            assert max(ctx._member.pool.used for ctx in contexts) <= 32 * chunk_size, case
