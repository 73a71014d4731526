"""`plan_reshard` with buffers on a GPU."""

import asyncio

import numpy as np
import pytest

from aiocoll import Shard
from machine import copy_later, holding, new_stream, pair, run, stays_pending, to_gpu, to_host
from support.resharding import assert_same_bits, box_of, shard, share, weights


@pytest.mark.parametrize("on_gpus", [(0, 1, 2, 3, 4), (0, 3), (1, 2, 4)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_deltas_into_alternating_sets_through_a_relay(on_gpus, dtype):
    async def rank(ctx):
        def placed(part):
            array = to_gpu(part.array, ctx.rank) if ctx.rank in on_gpus else part.array
            return {"w": Shard(array, offset=part.offset, global_shape=part.global_shape)}

        if ctx.rank < 2:
            index = slice(None), share(384, ctx.rank, 2)
            plan = await ctx.plan_reshard(have=(have := placed(shard(weights(0), *index))))
        else:
            rows = share(256, ctx.rank % 2, 2)
            sets = [placed(shard(weights(0), rows, dtype=dtype, blank=True)) for _ in range(2)]
            plan = await ctx.plan_reshard(want=sets[0])
        for version, turn in enumerate([0, 1, 1, 0]):
            if ctx.rank < 2:
                have.update(placed(shard(weights(version), *index)))
            report = await plan.run(delta=True, out=None if ctx.rank < 2 else sets[turn])
            if ctx.rank >= 2:
                part = sets[turn]["w"]
                assert_same_bits(to_host(part.array), box_of(weights(version), part).astype(dtype))
                assert (report.bytes_received < 0.05 * part.array.nbytes) == (version > 0)

    run(rank, 5)


@pytest.mark.parametrize("keep_copy", [True, False])
def test_a_run_follows_its_stream(keep_copy):
    async def test(a, b):
        source, target, trained = to_gpu(weights(0)), to_gpu(weights(0), 1), to_gpu(weights(1))
        plans = await asyncio.gather(a.plan_reshard({"w": source}), b.plan_reshard(None, {"w": target}))
        with holding(stream := new_stream()):
            copy_later(stream, source, trained)
            runs = [plans[0].run(stream=stream, keep_copy=keep_copy), plans[1].run()]
            await stays_pending(*(tasks := [asyncio.create_task(each) for each in runs]))
        await asyncio.gather(*tasks)
        assert_same_bits(to_host(target), weights(1))

    pair(test)
