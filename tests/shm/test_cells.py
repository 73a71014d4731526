"""A rank's cells: one copy for many readers, and readers that hold them up."""

import asyncio
import contextlib
import os
from unittest import mock

import numpy as np
import psutil
import pytest

import aiocoll
from aiocoll.testing import run_ranks
from aiocoll_transports.protocol.faults.departures import Departure
from aiocoll_transports.shm import segment
from aiocoll_transports.shm.heap import process_heap
from support import blocking
from support.groups import PATIENCE, assert_same, total, values
from support.links import POISON, KiB, MiB, pattern
from support.processes import stop
from support.shm import cell_bytes, shared_bytes


async def test_a_broadcast_is_copied_once_for_all_readers():
    async def main(ctx):
        await ctx.allgather_object(None)  # makes the links
        data = await ctx.broadcast(pattern(256 * KiB) * (ctx.rank == 0))
        assert_same(data, pattern(256 * KiB))
        return cell_bytes(ctx) // (64 * KiB)

    assert await run_ranks(main, 7, transport="shm") == [4, 0, 0, 0, 0, 0, 0]


async def hog_the_cells(ctx):
    hogs, last = range(1, ctx.size - 1), ctx.size - 1
    resume = await stop(ctx, hogs)
    if not ctx.rank:
        for hog in hogs:
            await ctx.send(pattern(900 * KiB, hog), hog, timeout=PATIENCE)
        assert cell_bytes(ctx) > 3.5 * MiB
        await ctx.send(pattern(4 * MiB), last, timeout=PATIENCE)
        resume()
    else:
        expected = pattern(900 * KiB, ctx.rank) if ctx.rank in hogs else pattern(4 * MiB)
        assert_same((await ctx.recv(src=0)).data, expected)
    await ctx.barrier()
    return shared_bytes()["rings"]


def test_stopped_readers_that_hold_every_cell_hold_up_nobody_and_the_rings_shrink_again():
    assert sum(aiocoll.spawn(hog_the_cells, 7, transport="shm")) < 1.5 * MiB


async def burst(ctx):
    resume = await stop(ctx, [1])
    if not ctx.rank:
        for seed in range(400):
            await ctx.send(pattern(2 * KiB, seed), 1)
        assert shared_bytes()["rings"] > 400 * KiB
        resume()
    for seed in range(400 * ctx.rank):
        assert_same((await ctx.recv(src=0)).data, pattern(2 * KiB, seed))
    for _ in range(3):
        await ctx.barrier()
        await asyncio.sleep(0.01)
    return shared_bytes()["rings"]


def test_a_ring_shrinks_after_a_burst_of_small_messages():
    assert sum(aiocoll.spawn(burst, 2, transport="shm")) < 100 * KiB


@pytest.mark.parametrize("nbytes", [1024, 16 * KiB + 1, 4 * MiB + 77])
async def test_copies_are_right_at_every_distance_within_a_page(nbytes):
    """The way of copying depends on the size, and on where the target lies against the source."""
    data, room = pattern(nbytes), np.empty(2 * nbytes + 8192, "u1")
    async with aiocoll.local_group(2, transport="shm", single_copy=False) as (first, second):
        for offset in [0, 1, 16, 31, 32, 63, 4095] * (1 if nbytes > MiB else 5):
            room[:], start = POISON, -room.ctypes.data % 4096 + offset
            out = room[start : start + 2 * nbytes]
            await asyncio.gather(first.allgather(data, out=out), second.allgather(data))
            assert_same(out, np.tile(data, 2))
            out[:] = POISON
            assert (room == POISON).all()


async def reuse_the_cells_of_a_rank_given_up(ctx):
    landing = np.zeros(200 * KiB, np.uint8)
    receiving = ctx.rank and ctx.recv(landing, 0)
    resume = await stop(ctx, [1])
    if not ctx.rank:
        await ctx.send(pattern(200 * KiB, 1), 1)
        ctx._comm.endpoint.lose(ctx._comm.channels[1].member, Departure("unusable", "is cut off"))
        await ctx.send(pattern(200 * KiB, 2), 2)
        resume()
    elif ctx.rank == 1:
        with pytest.raises((aiocoll.AbortedError, aiocoll.PeerLostError)):
            await receiving
    else:
        await receiving
        assert_same(landing, pattern(200 * KiB, 2))


def test_a_reader_that_was_given_up_is_not_handed_anothers_bytes():
    aiocoll.spawn(reuse_the_cells_of_a_rank_given_up, 3, transport="shm", progress="loop")


async def run_ahead(ctx):
    """Each rank is the root of its own tag, and makes all its broadcasts before it joins another's."""
    order = sorted(range(ctx.size), key=lambda root: (root - ctx.rank) % ctx.size)
    calls = {
        (root, turn): ctx.broadcast(pattern(100 * KiB, turn) * (root == ctx.rank), root, tag=root)
        for root in order
        for turn in range(60)
    }
    for (_, turn), call in reversed(calls.items()):
        assert_same(await call, pattern(100 * KiB, turn))


def test_roots_may_run_ahead_and_tags_come_in_any_order():
    aiocoll.spawn(run_ahead, 4, transport="shm", timeout=PATIENCE)


async def test_a_thousand_contexts_share_no_more_memory_and_take_no_descriptor():
    async with aiocoll.local_group(2, transport="shm") as group:
        process, made = psutil.Process(), []
        descriptors, resident = process.num_fds(), process.memory_info().rss
        for _ in range(1000):
            made += await asyncio.gather(*(ctx.split(0) for ctx in group))
        assert process.num_fds() == descriptors
        assert shared_bytes().total() < 256 * KiB + shared_bytes()["heap"]
        assert process.memory_info().rss - resident < 100 * KiB * len(made)
        await asyncio.gather(*(ctx.close() for ctx in made))


@contextlib.contextmanager
def one_mapping_for_each_file():
    """ThreadSanitizer goes by addresses, so it would not see that two mappings are the same memory."""
    heap, real = process_heap(), segment.Mapping
    heap.allocate(1)
    mapped = {os.fstat(heap.fileno()).st_ino: heap.mapping}

    def map_once(fd, size, _protection):
        return mapped.setdefault(os.fstat(fd).st_ino, real(fd, size, segment._WRITABLE))

    with (
        mock.patch.object(segment, "Mapping", map_once),
        mock.patch.object(segment.Rings, "close"),
        mock.patch.object(segment.PeerSegment, "close"),
    ):
        yield


def test_ranks_on_threads_hand_over_rings_cells_and_loans_without_a_race():
    def main(ctx):
        for count in [1, 300, 5000, 40_000, 400_000] * 4:
            for buffer in np.empty(count), ctx.empty(count, float):
                buffer[:] = values(ctx.rank, count)
                assert_same(ctx.allreduce(buffer), total(3, count))
                buffer[:] = values(ctx.rank, count)
                assert_same(ctx.broadcast(buffer, count % 3), values(count % 3, count))

    with one_mapping_for_each_file(), blocking.group(3, transport="shm", single_copy=False) as ranks:
        blocking.on_each(main, ranks)
