"""Adds up one array from each rank: aiocoll run -n 4 examples/hello.py"""
import numpy as np
import aiocoll

async def main():
    async with aiocoll.connect() as ctx:
        total = await ctx.allreduce(np.arange(3) + ctx.rank)
        print(f"rank {ctx.rank} of {ctx.size} has the sum {total}")

aiocoll.run(main())
