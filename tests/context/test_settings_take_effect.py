"""Results are the same under most settings, so other tests would not notice if one were ignored."""

import asyncio
import socket

import numpy as np
import psutil
import pytest

import aiocoll
from aiocoll.testing import run_ranks
from support.groups import assert_usable, between_processes, on_every_link


async def transport_to_the_other(ctx):
    return ctx.transport_to(1 - ctx.rank)


async def segments_of_a_ring(ctx):
    """The sizes of the pieces that an operation of the user's is handed."""
    sizes = set()

    def add(a, b, out):
        sizes.add(out.nbytes)
        np.add(a, b, out)

    await ctx.allreduce(np.ones(1024, np.uint8), add, algorithm="ring_chunked")
    return sizes


@on_every_link
def test_transport(run):
    assert run(transport_to_the_other, 2) == [run.transport] * 2


@between_processes
def test_transport_and_chunk_size_reach_spawned_ranks(transport):
    async def rank(ctx):
        return await transport_to_the_other(ctx), await segments_of_a_ring(ctx)

    assert aiocoll.spawn(rank, 2, transport=transport, chunk_size=64) == [(transport, {64})] * 2


@pytest.mark.parametrize(("chunk_size", "nbytes"), [(None, 512), (256, 256), ("64B", 64)])
async def test_chunk_size(chunk_size, nbytes):
    assert await run_ranks(segments_of_a_ring, 2, chunk_size=chunk_size) == [{nbytes}] * 2


async def test_pool_size():
    async def kept(ctx):
        await ctx.allreduce(np.ones(10_000), np.add)
        return ctx._member.pool.used

    assert await run_ranks(kept, 2, pool_size=0) == [0, 0]
    assert all(0 < used <= 2**20 for used in await run_ranks(kept, 2, pool_size="1MiB"))


async def test_liveness_timeout_is_on_every_socket_that_the_kernel_probes():
    def timeouts():
        process = psutil.Process()
        connections = getattr(process, "net_connections", None) or process.connections  # before psutil 6
        for found in connections("tcp"):
            with socket.fromfd(found.fd, found.family, found.type) as sock:
                if sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE):
                    yield found.laddr, sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) / 1000

    before = set(timeouts())
    async with aiocoll.local_group(2, transport="tcp", liveness_timeout=1000) as group:
        await asyncio.gather(*map(assert_usable, group))
        added = set(timeouts()) - before
    # The other half carry data. They are probed too, but must outlast a peer that reads nothing.
    limited = [seconds for _, seconds in added if seconds]
    assert 2 * len(limited) == len(added) >= 4
    assert all(500 < seconds <= 1000 for seconds in limited), added
