"""Depths, windows and streams follow each rank's own measurements and settings, and change no result."""

import asyncio
import ctypes

import numpy as np
import pytest

import aiocoll
from aiocoll.testing import Network
from aiocoll_transports.net import tcp_info, widening
from aiocoll_transports.net.trial import Trial
from support.groups import PATIENCE, assert_same, assert_usable
from support.links import LINKS, channel_of, check_delivery, streams_to, stripes_of
from support.net import until

MiB = 1 << 20


@pytest.mark.parametrize("collective", ["allreduce", "broadcast"])
def test_a_long_link_is_filled(collective):
    network, nbytes = Network(latency="40ms", bandwidth=125e6), 64 * MiB

    async def main(ctx):
        await ctx.barrier()
        await asyncio.sleep(1)
        began = network.elapsed
        await getattr(ctx, collective)(np.zeros(nbytes // 4, np.float32))
        return network.elapsed - began

    assert max(network.run(main, 2)) < 1.5 * nbytes / 125e6


@pytest.mark.parametrize("algorithm", ["ring_chunked", "halving_doubling", "tree", "hierarchical", "bcube"])
@pytest.mark.parametrize("accumulate", [None, "float32"], ids=["recorded", "stepped"])
def test_ranks_that_differ_in_depth_get_the_same_bits(algorithm, accumulate):
    async def main(ctx, depths):
        ctx._member.endpoint.in_flight = depths[ctx.rank] * 256
        buf = np.random.default_rng(ctx.rank).standard_normal(20_000).astype(np.float16)
        return await ctx.allreduce(buf, algorithm=algorithm, accumulate=accumulate)

    def run(*depths):
        return Network(seed=1).run(lambda ctx: main(ctx, depths), 4, hosts="aabb", chunk_size=256)

    expected = run(0, 0, 0, 0)[0]
    for result in run(0, 200, 7, 31):
        assert_same(result, expected)


def allocated_bytes():
    class Counts(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Counts
    fields = mallinfo().fields
    return fields[4] + fields[7]  # in mappings of their own, and in the heap


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[128 << 10] * 320, [40 * MiB]], ids=["many", "one"])
def test_a_deepened_call_keeps_to_its_scratch(lengths):
    buffers = [[np.ones(length, np.float32) for length in lengths] for _ in range(2)]

    async def main(ctx):
        ctx._member.endpoint.in_flight = 64 * MiB
        await ctx.barrier()
        before = most = allocated_bytes()
        call = asyncio.ensure_future(ctx.allreduce_many(buffers[ctx.rank], compress="int8"))
        while not call.done():
            most = max(most, allocated_bytes())
            await asyncio.sleep(0.01)
        await call
        return most - before

    assert 8 * MiB < max(Network(latency="40ms").run(main, 2, pool_size=4096)) < 2 * 64 * MiB


def test_windows_grow_within_their_bounds():
    async def main(ctx):
        await ctx.alltoall(np.zeros(ctx.size))
        await asyncio.sleep(10)
        return sorted(channel.window // MiB for channel in ctx._member.endpoint.wanted_channels)

    for windows in Network(latency="100ms", bandwidth="100Gbit/s").run(main, 7):
        assert windows == [4, 20, 64, 64, 64, 64]


@pytest.mark.parametrize(
    ("first", "second", "streams"), [(3, 3, 3), (5, 2, 2), ("auto", 4, 4), (16, " Auto", 16)]
)
async def test_the_smaller_number_of_streams_holds(first, second, streams, tmp_path):
    options = {"size": 2, "transport": "tcp", "advertise": "127.0.0.1", "timeout": PATIENCE}
    store = (tmp_path / "store").as_uri()

    async def be_rank(rank, setting):
        async with aiocoll.connect(store, rank=rank, tcp_streams=setting, **options) as ctx:
            contexts[rank] = ctx
            await until(lambda: stripes_of(ctx) == streams)
            await ctx.barrier()
            await check_delivery(ctx, contexts[1 - rank], 3 * MiB) if rank else None
            await assert_usable(ctx)
            return stripes_of(ctx)

    contexts = {}
    assert await asyncio.gather(be_rank(0, first), be_rank(1, second)) == [streams] * 2


@pytest.mark.parametrize("setting", [0, 17, "many", 1.5])
async def test_a_bad_number_of_streams_is_refused(setting):
    with pytest.raises((ValueError, TypeError), match="tcp_streams"):
        await aiocoll.connect(size=1, tcp_streams=setting)


async def test_each_end_changes_how_many_streams_it_uses_while_frames_flow():
    async with LINKS["streams"]() as (a, b):
        for most in 1, 3, 2, 16, 1:
            calls = asyncio.gather(check_delivery(a, b, 3 * MiB), check_delivery(b, a, 3 * MiB + 1))
            await asyncio.sleep(0)
            channel_of(a).link.connection.send_over(most)
            await calls
            before = [tcp_info.read(sock).bytes_acked for sock in streams_to(a, 1)]
            await check_delivery(a, b, 3 * MiB)
            after = [tcp_info.read(sock).bytes_acked for sock in streams_to(a, 1)]
            assert sum(np.subtract(after, before) > MiB // 2) == min(most, 3)


@pytest.mark.parametrize(("rates", "is_kept"), [([60, 100, 100], True), ([15, 50, 25], False)])
def test_streams_are_kept_only_if_they_carry_more(rates, is_kept):
    trial = Trial()
    for rate in 25, 25, 25:
        assert not trial.favours_several
        trial.observe(rate * MiB // 4, [0.25], 0.25)
    for rate in rates:  # of three links that take turns
        assert trial.favours_several
        trial.observe(rate * MiB // 4, [0.08] * 3, 0.25)
    trial.observe(1000 * MiB, [1.0], 1.0)
    assert trial.favours_several == is_kept


async def test_a_widening_that_fails_as_it_is_forgotten_leaves_the_next_alone(monkeypatch):
    async def dial(*_):
        try:
            await asyncio.Future()
        except asyncio.CancelledError:  # as a TaskGroup does, one of whose tasks has just failed
            raise ConnectionResetError from None

    monkeypatch.setattr(widening, "dial", dial)
    async with LINKS["tcp"]() as (a, _):
        connector, member = a._member.meeting.connector, channel_of(a).member
        flows = connector._flows[member]
        connector._widen(member, flows, 2)
        await asyncio.sleep(0)
        forgotten = connector._widenings[member]
        connector.forget(member)
        connector._widen(member, flows, 2)
        await forgotten
        assert member in connector._widenings
