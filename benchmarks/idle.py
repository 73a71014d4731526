"""Measures how much of a core a rank uses while it waits in an allreduce for a late peer."""

import asyncio
import time

import click
import numpy as np

import aiocoll


async def wait_for_rank_0(ctx, seconds):
    buf = np.zeros(1024, np.float32)
    await ctx.allreduce(buf)  # so that dialling is not counted
    wall, cpu = time.perf_counter(), time.process_time()
    if ctx.rank == 0:
        await asyncio.sleep(seconds)
    await ctx.allreduce(buf)
    return (time.process_time() - cpu) / (time.perf_counter() - wall)


@click.command(help=__doc__)
@click.option(
    "--seconds", type=click.FloatRange(0, 500), default=3, show_default=True, help="How late it is."
)
def main(seconds):
    for transport in "shm", "tcp":
        _, share = aiocoll.spawn(wait_for_rank_0, 2, seconds, transport=transport)
        click.echo(f"{transport}: a waiting rank uses {share:.2%} of a core")


if __name__ == "__main__":
    main()
