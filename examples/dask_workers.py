"""Dask workers that find the mean of data which never leaves them: python examples/dask_workers.py"""

import numpy as np
from distributed import Client

import aiocoll.dask


async def mean(ctx, rows):
    shard = np.arange(ctx.rank * rows, (ctx.rank + 1) * rows)
    total, count = await ctx.allreduce_many([shard.sum(), shard.size])
    return total / count


if __name__ == "__main__":
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        aiocoll.dask.connect(client)
        for rank, result in enumerate(aiocoll.dask.run(client, mean, 1000)):
            print(f"rank {rank} has the mean {result}")
        aiocoll.dask.disconnect(client)
