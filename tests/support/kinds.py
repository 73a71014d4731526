"""Every call that allocates its result, for any kind of array."""

import numpy as np

import aiocoll
from support.groups import total, values


async def allocating_calls(ctx, make, like, dtype=np.float32, rows=1000):
    """(call, result, expected) for each. `make` turns a NumPy array into an input of the kind."""
    rank, size = ctx.rank, ctx.size
    ranks, is_root, before, after = range(size), rank == 0, (rank - 1) % size, (rank + 1) % size

    def of(rank, *shape):
        return values(rank, shape or rows, dtype)

    mine, table, uneven = make(of(rank)), make(of(rank, size, rows)), make(of(rank, rows + rank))
    stacked, joined = np.stack([of(r) for r in ranks]), np.concatenate([of(r, rows + r) for r in ranks])
    dealt, my_sum = (
        np.stack([of(r, size, rows)[rank] for r in ranks]),
        total(size, (size, rows), dtype)[[rank]],
    )
    yield "allgather", await ctx.allgather(mine), stacked
    yield "alltoall", await ctx.alltoall(table), dealt
    yield "reduce_scatter", await ctx.reduce_scatter(table), my_sum
    for piece in await ctx.reduce_scatter(aiocoll.Replicas([table, table])):
        yield "reduce_scatter of replicas", piece, my_sum * 2
    yield "allgatherv", (await ctx.allgatherv(uneven)).data, joined
    yield "alltoallv", (await ctx.alltoallv(table, [1] * size)).data, dealt
    gathered, ragged = await ctx.gather(mine), await ctx.gatherv(uneven)
    if is_root:
        yield "gather", gathered, stacked
        yield "gatherv", ragged.data, joined
    source, counts, asked = (table, [1] * size, None) if is_root else (None, None, like)
    yield "scatter", await ctx.scatter(source, like=asked), of(0, size, rows)[rank]
    yield "scatterv", await ctx.scatterv(source, counts, like=asked), of(0, size, rows)[[rank]]
    yield "sendrecv", (await ctx.sendrecv(mine, after, None, before)).data, of(before)
    receiving = ctx.recv(src=before, like=like)
    await ctx.send(mine, after)
    yield "recv", (await receiving).data, of(before)
    items = {"fused": of(0), "alone": of(0, 600_000)}
    async with ctx.broadcast_stream(
        {k: make(v) for k, v in items.items()} if is_root else None, like=like
    ) as stream:
        async for name, array in stream:
            yield "broadcast_stream", array, items[name]
