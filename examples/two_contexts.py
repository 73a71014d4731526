"""Two contexts at work at once in each process: aiocoll run -n 2 examples/two_contexts.py

One carries a large gradient and the other small metrics. Each has an order of its own, so the two tasks
need not call in the same order on every rank, and the metrics do not queue behind the gradient.
"""

import asyncio

import numpy as np

import aiocoll


async def average_gradient(ctx):
    gradient = np.full(16_000_000, ctx.rank, np.float32)
    await ctx.allreduce(gradient, "mean")
    print(f"mean gradient: {gradient[-1]}")


async def report_losses(ctx):
    for step in range(1, 4):
        loss = (ctx.rank + 1) / step
        worst = await ctx.allreduce(loss, "max")
        print(f"worst loss at step {step}: {worst:.2f}")


async def main():
    async with aiocoll.connect(name="gradients") as gradients, aiocoll.connect(name="metrics") as metrics:
        await asyncio.gather(average_gradient(gradients), report_losses(metrics))


aiocoll.run(main())
