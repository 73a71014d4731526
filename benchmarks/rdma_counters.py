"""Counts what a large broadcast over RDMA costs the host: bytes copied, and work requests for each MiB.

It needs an RDMA device. Counts, unlike times, are the same on Soft-RoCE as on an adapter.
"""

import click
import numpy as np

import aiocoll
from aiocoll._settings.units import parse_size

MiB = 1 << 20
MOST_REQUESTS_PER_MIB = 4


def totals(ctx):
    links = [channel.link for channel in ctx._comm.channels if channel.link]
    return np.sum([link.counters() for link in links if link.transport == "rdma"], axis=0)


async def count_broadcast(ctx, nbytes):
    ramp = np.arange(nbytes // 4, dtype=np.uint32)
    buf = ramp.copy() if ctx.rank == 0 else np.zeros_like(ramp)
    await ctx.alltoall(np.zeros(ctx.size))  # makes every link, and so posts its first receives
    await ctx.barrier()
    before = totals(ctx)
    await ctx.broadcast(buf, algorithm="pipeline")  # as between hosts, though these ranks share one
    spent = totals(ctx) - before
    if not np.array_equal(buf, ramp):
        raise SystemExit(f"rank {ctx.rank} got a wrong result")
    await ctx.barrier()
    return spent


@click.command(help=__doc__)
@click.option("--ranks", type=click.IntRange(2, 64), default=3, show_default=True)
@click.option("--size", default="64M", show_default=True, help="Of the buffer.")
def main(ranks, size):
    nbytes = parse_size(size, "--size")
    rows = aiocoll.spawn(count_broadcast, ranks, nbytes, transport="rdma")
    click.echo("rank  bytes copied  bytes written  bytes landed  work requests per MiB, receives included")
    for rank, (requests, copied, written, landed, _) in enumerate(rows):
        click.echo(f"{rank:4}  {copied:12,}  {written:13,}  {landed:12,}  {requests * MiB / nbytes:.2f}")
    if any(copied or staged for _, copied, _, _, staged in rows):
        raise SystemExit("payload was copied on the host; is `ulimit -l` low, or the buffer small?")
    if max(requests for requests, *_ in rows) * MiB / nbytes > MOST_REQUESTS_PER_MIB:
        raise SystemExit(f"a rank needed more than {MOST_REQUESTS_PER_MIB} work requests per MiB")
    click.echo(
        f"no payload byte was copied, and no rank needed over {MOST_REQUESTS_PER_MIB} requests per MiB"
    )


if __name__ == "__main__":
    main()
