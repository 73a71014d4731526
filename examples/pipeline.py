"""A pipeline over several contexts: aiocoll run -n 4 examples/pipeline.py

The ranks form a grid. Each lane passes batches from stage to stage on a context of its own, while the
ranks of each stage, one from every lane, add up what they have seen on another.
"""

import asyncio

import numpy as np

import aiocoll

STAGES, BATCHES = 2, 3


async def work(lane, stage):
    totals = []
    for batch in range(BATCHES):
        if lane.rank == 0:
            activations = np.full(4, batch + stage.rank, np.float32)
        else:
            activations = (await lane.recv(src=lane.rank - 1)).data
        activations = 2 * activations + 1  # this stage's layer
        # Under way from here, and awaited only after the last batch.
        totals.append(stage.allreduce(activations.sum()))
        if lane.rank < lane.size - 1:
            await lane.send(activations, lane.rank + 1)
    return [int(total) for total in await asyncio.gather(*totals)]


async def main():
    async with aiocoll.connect() as ctx:
        lane_number, stage_number = divmod(ctx.rank, STAGES)
        async with ctx.split(lane_number) as lane, ctx.split(stage_number) as stage:
            totals = await work(lane, stage)
            if stage.rank == 0:
                print(f"stage {stage_number} on ranks {list(stage.parent_ranks)} saw {totals}")


aiocoll.run(main())
