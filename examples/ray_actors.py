"""Ray actors that average their weights: python examples/ray_actors.py

It joins the cluster that RAY_ADDRESS names, or else starts a local one.
"""

import asyncio

import numpy as np
import ray

import aiocoll.ray


@ray.remote
class Learner(aiocoll.ray.Member):
    def __init__(self, start):
        self.weights = np.full(3, float(start))

    async def average(self):
        return await aiocoll.ray.context().allreduce(self.weights, "mean")


async def main():
    learners = [Learner.remote(start) for start in (1, 2)]
    await aiocoll.ray.connect(learners)
    for rank, weights in enumerate(await asyncio.gather(*(each.average.remote() for each in learners))):
        print(f"rank {rank} has the weights {weights}")
    await aiocoll.ray.disconnect(learners)


if __name__ == "__main__":
    ray.init(include_dashboard=False)
    aiocoll.run(main())
