"""Counts what a large broadcast over RDMA costs the host: bytes copied, work requests, and registrations.

It needs an RDMA device. Counts, unlike times, are the same on Soft-RoCE as on an adapter.
"""

import math

import click
import numpy as np

import aiocoll
from aiocoll._settings.units import parse_size

MiB = 1 << 20
MOST_REQUESTS_PER_MIB = 4
BYTES_PER_REGISTRATION = 16 * MiB
ORDINARY, FIRST, AGAIN = "np.empty", "ctx.empty", "ctx.empty again"


def totals(ctx):
    """The links' counters, and the registrations of the adapter that has made the most."""
    links = [channel.link for channel in ctx._comm.channels if channel.link]
    links = [link for link in links if link.transport == "rdma"]
    registrations = max(rail.domain.registered for link in links for rail in link.rails)
    return np.append(np.sum([link.counters() for link in links], axis=0), registrations)


async def count_broadcasts(ctx, nbytes):
    ramp, spent = np.arange(nbytes // 4, dtype=np.uint32), {}
    lasting = ctx.empty(ramp.shape, ramp.dtype)
    await ctx.alltoall(np.zeros(ctx.size))  # makes every link, and so posts its first receives
    for name, buf in {ORDINARY: np.empty_like(ramp), FIRST: lasting, AGAIN: lasting}.items():
        buf[:] = ramp if ctx.rank == 0 else 0
        await ctx.barrier()
        before = totals(ctx)
        await ctx.broadcast(buf, algorithm="pipeline")  # as between hosts, though these ranks share one
        spent[name] = totals(ctx) - before
        if not np.array_equal(buf, ramp):
            raise SystemExit(f"rank {ctx.rank} got a wrong result")
    await ctx.barrier()
    return spent


@click.command(help=__doc__)
@click.option("--ranks", type=click.IntRange(2, 64), default=3, show_default=True)
@click.option("--size", default="64M", show_default=True, help="Of the buffer.")
def main(ranks, size):
    nbytes = parse_size(size, "--size")
    by_rank = aiocoll.spawn(count_broadcasts, ranks, nbytes, transport="rdma")
    rows = [(name, rank, *spent[name]) for name in by_rank[0] for rank, spent in enumerate(by_rank)]
    click.echo(
        "buffer           rank  bytes copied  bytes written  bytes landed  requests per MiB  registrations"
    )
    for name, rank, requests, copied, written, landed, staged, registrations in rows:
        click.echo(
            f"{name:15}  {rank:4}  {copied + staged:12,}  {written:13,}  {landed:12,}  "
            f"{requests * MiB / nbytes:16.2f}  {registrations:13}"
        )
    blocks = math.ceil(nbytes / BYTES_PER_REGISTRATION)
    for name, rank, _, copied, _, _, staged, registrations in rows:
        if copied or staged:
            raise SystemExit(
                "payload was copied on the host; is `ulimit -l` low, the buffer small, the adapter "
                "without memory windows, or rdma-core older than 41?"
            )
        if registrations > (most := 0 if name == AGAIN else blocks):
            raise SystemExit(f"rank {rank} made {registrations} registrations for {name}, not at most {most}")
    if max(requests for _, _, requests, *_ in rows) * MiB / nbytes > MOST_REQUESTS_PER_MIB:
        raise SystemExit(f"a rank needed more than {MOST_REQUESTS_PER_MIB} work requests per MiB")
    click.echo(
        f"no payload byte was copied, no rank needed over {MOST_REQUESTS_PER_MIB} work requests per MiB or "
        "one registration per 16 MiB, and ctx.empty stayed registered"
    )


if __name__ == "__main__":
    main()
