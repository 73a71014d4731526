"""Ranks that leave a run before their wave, and receivers that come long after theirs."""

import asyncio

import numpy as np
import pytest

import aiocoll
from aiocoll.testing import Network
from aiocoll_transports.protocol.matching import abandoned

WANTED = ["w0", "w1", "w1", "w0"]


def leave_early(leaver, after, seed=None):
    """Ranks 0 and 1 send. The last receiver is late, so that the others wait for their wave."""
    network = Network(latency="10ms", seed=seed)

    async def main(ctx):
        array = np.full(1000, float(ctx.rank < 2))
        arrays = (
            {"have": {f"w{ctx.rank}": array}} if ctx.rank < 2 else {"want": {WANTED[ctx.rank - 2]: array}}
        )
        plan = await ctx.plan_reshard(**arrays)
        await plan.run()
        await ctx.barrier()
        began = network.elapsed
        await asyncio.sleep(0.2 * (ctx.rank == 5))
        (outcome,) = await asyncio.gather(
            plan.run(timeout=after if ctx.rank == leaver else None), return_exceptions=True
        )
        assert network.elapsed - began < 2
        assert array.all() or plan.version is None
        await ctx.barrier()
        await asyncio.sleep(1)
        assert "holds" not in ctx.describe()
        return outcome, plan.version

    return network.run(main, 6)


@pytest.mark.slow
@pytest.mark.parametrize("leaver", [2, 3, 4])
def test_a_receiver_that_leaves_at_any_moment_holds_up_nobody(leaver):
    for step in range(12):
        results = leave_early(leaver, 0.1 + 0.02 * step, seed=step)
        assert [version for _, version in results[2:]].count(2) >= 3
        assert set(results[0][0].failed) <= {leaver}


@pytest.mark.slow
@pytest.mark.parametrize("leaver", [0, 1])
def test_a_sender_that_leaves_at_any_moment_holds_up_nobody(leaver):
    assert [version for _, version in leave_early(leaver, 0.1)[2:]] == [1] * 4
    for step in range(12):
        leave_early(leaver, 0.18 + 0.01 * step, seed=step)


def test_abandoned_requests_do_not_hide_a_missed_version(monkeypatch):
    monkeypatch.setattr(abandoned, "TAGS_KEPT", 20)

    async def main(ctx):
        plan = await ctx.plan_reshard(**{"want" if ctx.rank else "have": {"w": np.ones(10)}})
        if ctx.rank == 0:
            await plan.run(receiver_timeout=1)
            for request in range(50):
                ctx.abandon(1, request)
        else:
            await asyncio.sleep(5)
            with pytest.raises(aiocoll.AbortedError, match="did not get version 1"):
                await plan.run(timeout=1)
        assert (await plan.run()).version == 2

    Network().run(main, 2)
