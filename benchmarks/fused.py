"""Times one allreduce_many against an allreduce for each array, in interleaved rounds."""

import statistics
import time

import click
import numpy as np

import aiocoll


async def one_by_one(ctx, arrays):
    for array in arrays:
        await ctx.allreduce(array)


async def fused(ctx, arrays):
    await ctx.allreduce_many(arrays)


async def seconds_for(ctx, method, arrays):
    await ctx.barrier()
    rank, start = ctx.rank, time.perf_counter()
    for index, array in enumerate(arrays):
        array.fill(index % 1000 + rank)
    await method(ctx, arrays)
    elapsed = await ctx.allreduce(np.array(time.perf_counter() - start), "max")
    for index, array in enumerate(arrays):
        if (array != ctx.size * (index % 1000) + sum(range(ctx.size))).any():
            raise SystemExit(f"{method.__name__} returned a wrong result")
    return float(elapsed)


async def race(ctx, count, elements, rounds):
    arrays = [np.empty(elements, np.float32) for _ in range(count)]
    times = [
        [await seconds_for(ctx, method, arrays) for method in (one_by_one, fused)] for _ in range(rounds + 1)
    ]
    return times[1:]  # the first round dials and warms up


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--ranks", type=click.IntRange(1, 64), default=2)
@click.option("--arrays", "count", type=click.IntRange(1), default=1000)
@click.option("--elements", type=click.IntRange(1), default=1024, help="Of float32, in each array.")
@click.option("--rounds", type=click.IntRange(1), default=31)
@click.option("--transport", type=click.Choice(["tcp", "shm"]), default="tcp")
def main(ranks, count, elements, rounds, transport):
    times = aiocoll.spawn(race, ranks, count, elements, rounds, transport=transport)[0]
    separate, together = (statistics.median(column) * 1e3 for column in zip(*times, strict=True))
    ratios = [slow / fast for slow, fast in times]
    click.echo(
        f"{count} arrays of {4 * elements} bytes, {ranks} ranks, {transport}, medians of {rounds} rounds"
    )
    click.echo(f"one by one      {separate:8.2f} ms\nallreduce_many  {together:8.2f} ms")
    click.echo(
        f"ratio           {statistics.median(ratios):8.2f}    (from {min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    main()
