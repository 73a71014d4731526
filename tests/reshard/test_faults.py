"""Rank 0 sends, and ranks 1 to 3 form a chain, on links that take 0.3 s for the array."""

import asyncio

import numpy as np
import pytest

from aiocoll import AbortedError, AiocollError, CollectiveTimeoutError, PeerLostError, testing
from aiocoll._reshard import leader
from aiocoll.testing import Network
from support.groups import assert_usable, on_every_link
from support.resharding import assert_same_bits, box_of, shard, share, weights

pytestmark = pytest.mark.usefixtures("small_parts")
on_each_receiver = pytest.mark.parametrize("victim", [1, 2, 3])
NBYTES = weights(0).nbytes
RATE = NBYTES / 0.3


class Rank:
    def __init__(self, ctx):
        self.ctx, self.array = ctx, np.zeros_like(weights(0))

    async def plan(self, **options):
        role = "want" if self.ctx.rank else "have"
        self.reshard = await self.ctx.plan_reshard(**{role: {"w": self.array}}, **options)
        return self

    async def run(self, version, **options):
        if self.ctx.rank == 0:
            self.array[...] = weights(version)
        report = await self.reshard.run(**{"delta": True, "receiver_timeout": 2} | options)
        assert report.version == version
        assert_same_bits(self.array, weights(version))
        return report


def later(seconds, fault, *args):
    asyncio.get_running_loop().call_later(seconds, fault, *args)


@on_each_receiver
@pytest.mark.parametrize("moment", [0, 0.15])
def test_a_dead_receiver_fails_alone_and_at_once(victim, moment):
    async def rank(ctx):
        rank = await Rank(ctx).plan()
        await ctx.barrier()
        await asyncio.sleep(0.1)
        if ctx.rank == victim:
            later(moment, testing.kill, ctx)
        return await rank.run(1, receiver_timeout=99), await rank.run(2, receiver_timeout=99)

    network = Network(bandwidth=RATE)
    first, second = network.run(rank, 4)[0]
    assert first.failed == second.failed == [victim]
    assert first.bytes_sent < (1.9 if moment else 1.1) * NBYTES  # those behind go on from where they were
    assert second.bytes_sent < 0.04 * NBYTES
    assert network.elapsed < 2


@on_every_link
@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_in_mid_message_on_real_links(run, victim, monkeypatch):
    monkeypatch.setattr(leader, "_GATHERING", 60)  # so that rank 1 relays, however busy the machine

    async def rank(ctx):
        rank = await Rank(ctx).plan()
        if ctx.rank == victim:
            testing.kill(ctx, after_bytes=NBYTES // 3)
        if victim:
            assert (await rank.run(1, receiver_timeout=None)).failed == ([] if ctx.rank else [victim])
        else:
            with pytest.raises((PeerLostError, AbortedError)):
                await rank.run(1, receiver_timeout=None)
            assert rank.reshard.version is None

    run(rank, 4)


@on_each_receiver
@pytest.mark.parametrize("how", ["stalls", "crawls", "is late"])
def test_a_slow_receiver_fails_alone_and_is_sent_everything_next_time(victim, how):
    async def rank(ctx):
        rank = await Rank(ctx).plan()
        if ctx.rank == victim:
            if how == "stalls":
                later(0.15, testing.stall, ctx)
                later(9, testing.resume, ctx)
            await asyncio.sleep(9 * (how == "is late"))
            # A stalled rank still receives, so it may hold the version that it was given up for.
            (outcome,) = await asyncio.gather(rank.run(1), return_exceptions=True)
            assert how == "stalls" or isinstance(outcome, AbortedError | CollectiveTimeoutError)
            assert rank.reshard.version == (None if isinstance(outcome, AiocollError) else 1)
            has_missed = rank.reshard.version is None
        else:
            assert (await rank.run(1)).failed == ([] if ctx.rank else [victim])
            has_missed = False
        await ctx.barrier()
        report = await rank.run(2, receiver_timeout=99)
        assert report.failed == []
        assert ctx.rank == 0 or round(report.bytes_received / NBYTES) == has_missed

    def bandwidth(src, dst):
        return RATE / 20 if how == "crawls" and dst == victim else RATE

    Network(bandwidth=bandwidth).run(rank, 4)


def test_a_relay_that_is_slow_to_send_fails_nobody():
    async def rank(ctx):
        return (await (await Rank(ctx).plan()).run(1)).failed

    assert Network(bandwidth=lambda src, dst: RATE / 20 if src == 1 else RATE).run(rank, 4) == [[]] * 4


def test_a_late_receiver_keeps_no_other_waiting_and_still_gets_a_delta():
    async def rank(ctx):
        rank, clock = await Rank(ctx).plan(), asyncio.get_running_loop().time
        await rank.run(1)
        await ctx.barrier()
        began = clock()
        await asyncio.sleep(5 * (ctx.rank == 1))
        report = await rank.run(2, receiver_timeout=9)
        assert report.bytes_received < 0.04 * NBYTES
        return clock() - began < 1, report.failed

    assert Network(bandwidth=RATE).run(rank, 4) == [(False, [])] * 2 + [(True, [])] * 2


@pytest.mark.parametrize("moment", [0.0005, 0.0015, 0.0025, 0.0035, 0.0045, 0.1, 0.303])
def test_what_a_broken_connection_loses_is_sent_again(moment):
    async def rank(ctx):
        rank = await Rank(ctx).plan()
        await ctx.barrier()
        if ctx.rank == 0:
            later(moment, network.reset)
        return (await rank.run(1)).failed

    network = Network(bandwidth=RATE, latency="1ms")
    assert network.run(rank, 4) == [[]] * 4


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_sender_that_dies_leaves_no_receiver_believing_in_a_version(victim, in_place):
    async def rank(ctx):
        rows = share(256, ctx.rank, 2) if ctx.rank < 2 else slice(None)
        first, second = (shard(weights(0), rows, blank=ctx.rank >= 2) for _ in range(2))
        plan = await ctx.plan_reshard(**{"have" if ctx.rank < 2 else "want": {"w": first}})
        await plan.run()
        if ctx.rank < 2:
            first.array[...] += 1
        if ctx.rank == victim:
            testing.kill(ctx, after_bytes=NBYTES // 4)
        with pytest.raises((PeerLostError, AbortedError)):
            await plan.run(out=None if in_place or ctx.rank < 2 else {"w": second})
        if ctx.rank >= 2:
            assert plan.version == (None if in_place else 1)
            assert np.array_equal(first.array, box_of(weights(0), first)) != in_place

    Network(bandwidth=RATE).run(rank, 4)


def test_a_sender_that_does_not_come_is_named():
    async def rank(ctx):
        plan = await ctx.plan_reshard(**{"have" if ctx.rank < 2 else "want": {"w": np.ones(3)}})
        await asyncio.sleep(9 * (ctx.rank == 1))
        with pytest.raises(AbortedError if ctx.rank else CollectiveTimeoutError) as caught:
            await plan.run(timeout=None if ctx.rank else 3)
        assert ctx.rank or caught.value.missing == [1]
        await assert_usable(ctx)
        assert (await plan.run()).version == 2

    Network().run(rank, 3)


def test_a_receiver_may_poll_for_the_next_version_and_wait_for_ever():
    async def rank(ctx):
        rank = await Rank(ctx).plan()
        if ctx.rank == 0:
            await asyncio.sleep(1000)
        for _ in range(5 * (ctx.rank == 1)):
            with pytest.raises(CollectiveTimeoutError, match="waited for rank 0"):
                await rank.run(1, timeout=1)
        return (await rank.run(1)).failed

    assert Network().run(rank, 3, timeout=5) == [[]] * 3


@on_each_receiver
def test_a_cancelled_run_fails_alone_and_writes_no_more(victim):
    async def rank(ctx):
        rank = await Rank(ctx).plan()
        if ctx.rank != victim:
            assert (await rank.run(1)).failed == ([] if ctx.rank else [victim])
            return
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(rank.run(1), 0.15)
        assert rank.reshard.version is None
        rank.array[...] = 7
        await asyncio.sleep(5)
        assert (rank.array == 7).all()

    Network(bandwidth=RATE).run(rank, 4)


def test_after_a_new_plan_only_a_newcomer_needs_everything():
    """The small arrays of two routes merge into one, and the newcomer's host changes the parts."""

    async def rank(ctx):
        def arrays(version):
            return {f"b{n}": weights(version)[n] for n in range(8)} | {"w": weights(version)}

        mine = {name: array for name, array in arrays(1).items() if ctx.rank != 2 or name < "b4"}
        role = {"want" if ctx.rank else "have": mine}
        old = await ctx.split(0 if ctx.rank < 3 else None)
        plan = old and await old.plan_reshard(**role)
        if plan:
            await plan.run()
            await old.close()
        if not (new := await ctx.split(None if ctx.rank == 2 else 0)):
            return None
        async with new:
            plan = await new.plan_reshard(**role, previous=plan)
            assert plan.version == (1 if ctx.rank == 1 else None)
            if ctx.rank == 0:
                mine.update(arrays(2))
            report = await plan.run(delta=True)
        assert report.version == 2
        for name, array in arrays(2).items():
            assert_same_bits(mine[name], array)
        return report.bytes_received / sum(array.nbytes for array in mine.values())

    _, kept, _, newcomer = Network().run(rank, 4, hosts="aaab")
    assert kept < 0.03
    assert newcomer == 1


def test_versions_go_on_after_a_shrink():
    async def rank(ctx):
        rank = await Rank(ctx).plan()
        await rank.run(1)
        await ctx.barrier()
        if ctx.rank == 1:
            testing.kill(ctx)
            return
        await rank.run(2)
        async with await ctx.shrink() as rank.ctx:
            await rank.plan(previous=rank.reshard)
            report = await rank.run(3)
        assert report.failed == []
        assert 0 < max(report.bytes_sent, report.bytes_received) < 0.04 * NBYTES

    Network().run(rank, 4)
