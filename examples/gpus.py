"""One process drives every GPU of the machine, with a context for each: python examples/gpus.py"""

import asyncio

import cupy
import numpy as np

import aiocoll


async def train(ctx):
    await aiocoll.cuda.warm_up("float32", device=ctx.rank)  # or else the first call loads the kernels

    # The current device and stream belong to the thread, so no `await` goes inside these blocks.
    with cupy.cuda.Device(ctx.rank):
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream:
            gradient = cupy.asarray(np.full(1_000_000, ctx.rank + 1, np.float32))

    await ctx.allreduce(gradient, "mean", stream=stream)  # starts once the stream has filled the gradient
    print(f"GPU {ctx.rank}: mean {gradient[:1].get()[0]}, sent {ctx.stats().gpu_routes}")


async def main():
    async with aiocoll.local_group(cupy.cuda.runtime.getDeviceCount()) as contexts:
        await asyncio.gather(*map(train, contexts))


aiocoll.run(main())
