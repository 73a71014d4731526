"""Tests of your own distributed code, with faults injected. Run them with `pytest test_with_faults.py`."""

import numpy as np
import pytest

import aiocoll
from aiocoll.testing import kill


async def train_step(ctx, weights, gradient):
    """The code under test. A step that fails must leave the weights as they were."""
    mean = await ctx.allreduce(gradient, "mean", out=np.empty_like(gradient))
    weights -= 0.5 * mean


@pytest.mark.ranks(1, 2, 5)
async def test_a_step_follows_the_mean_gradient(ctx):
    weights = np.zeros(10)
    await train_step(ctx, weights, np.full(10, 4.0 * ctx.rank))
    assert (weights == 1 - ctx.size).all()


@pytest.mark.ranks(4, seeds=10)
async def test_a_death_in_mid_step_leaves_the_weights_alone(ctx):
    weights = np.zeros(100_000)
    if ctx.rank == 2:
        kill(ctx, after_bytes="100K")
    with pytest.raises(aiocoll.PeerLostError) as caught:
        await train_step(ctx, weights, np.ones(100_000))
    assert caught.value.ranks == [2]
    assert not weights.any()


@pytest.mark.ranks(4, seeds=3)
async def test_a_partition_fails_the_step_on_both_sides(ctx, network):
    network.partition([0, 1], [2, 3])
    with pytest.raises(aiocoll.PeerLostError):
        await train_step(ctx, np.zeros(10), np.ones(10))
    assert network.elapsed == pytest.approx(30, abs=1)  # virtual seconds: the test takes milliseconds
