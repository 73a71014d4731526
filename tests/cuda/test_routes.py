"""Which way the bytes go, what `stats` says of that, and how much memory it takes."""

import asyncio
import gc
import threading

import numpy as np
import pytest

import aiocoll
import machine
from aiocoll_transports.devices.cuda import sharing
from aiocoll_transports.devices.cuda.arena import Arena
from aiocoll_transports.devices.memory import Origin
from aiocoll_transports.extents import find_lasting
from machine import (
    LONG,
    SMALL_WORKSPACE,
    cupy,
    holding,
    new_stream,
    run,
    stays_pending,
    to_gpu,
    to_host,
    until,
)
from support.groups import assert_same, run_strictly, total, values

NBYTES = 8 * 100_000


async def count_routes(ctx, fault=None):
    knobs, buf = machine.knobs, to_gpu(values(ctx.rank, NBYTES // 8), ctx.rank)
    if fault:
        setattr(knobs, fault, 1)
    await ctx.barrier()
    before = knobs and knobs.host_accesses
    await ctx.barrier()
    await ctx.allreduce(buf)
    await ctx.barrier()
    host_accesses = knobs and knobs.host_accesses - before
    await ctx.barrier()
    assert_same(to_host(buf), total(2, NBYTES // 8))
    stats = ctx.stats()
    assert stats.bytes_sent == stats.bytes_received == NBYTES
    return stats.gpu_routes[1 - ctx.rank], host_accesses


@pytest.mark.parametrize("fault", [None, "refuse_peers"])
def test_ranks_of_a_process_copy_nothing_to_the_host(knobs, fault):
    assert run(lambda ctx: count_routes(ctx, fault), 2) == [({"mapped": NBYTES}, 0)] * 2


def test_processes_of_a_host_copy_nothing_to_the_host(knobs):
    assert aiocoll.spawn(count_routes, 2) == [({"mapped": NBYTES}, 0)] * 2


def test_staging_takes_over_where_ipc_fails(knobs):
    for routes, host_accesses in aiocoll.spawn(count_routes, 2, "refuse_ipc"):
        assert routes == {"staged": NBYTES}
        assert host_accesses


SWITCH, HOST_BRIDGE, SOCKETS = 20, 30, 50  # as NVML numbers them


async def reduce_along(ctx, path):
    machine.knobs.path = path
    routes, host_accesses = await count_routes(ctx)
    return list(routes), bool(host_accesses), bool(machine.knobs.remote_loads)


@pytest.mark.parametrize(
    ("path", "across_bridges", "route", "kernels_read_the_peer"),
    [
        (0, False, "mapped", True),
        (SWITCH, False, "mapped", False),
        (HOST_BRIDGE, False, "staged", False),
        (SOCKETS, False, "staged", False),
        (SOCKETS, True, "mapped", False),
    ],
)
def test_the_route_suits_the_path_between_the_gpus(knobs, path, across_bridges, route, kernels_read_the_peer):
    results = run(lambda ctx: reduce_along(ctx, path), 2, cuda_across_bridges=across_bridges)
    assert results == [([route], route == "staged", kernels_read_the_peer)] * 2


def test_nor_do_the_kernels_of_processes_read_across_pcie(knobs):
    assert aiocoll.spawn(reduce_along, 2, SWITCH) == [(["mapped"], False, False)] * 2


def test_the_route_is_chosen_for_each_peer():
    async def rank(ctx):
        await ctx.alltoall(to_gpu(np.zeros((3, LONG), np.uint8)))
        return ctx.stats().gpu_routes

    assert run(rank, 3, hosts=["a", "a", "b"])[0] == {1: {"mapped": LONG}, 2: {"staged": LONG}}


@pytest.mark.parametrize("algorithm", ["ring", "ring_chunked", "tree", "recursive_doubling"])
def test_gpu_memory_stays_within_the_workspace(knobs, algorithm):
    async def rank(ctx):
        data = values(ctx.rank, (1500, 1000), np.float32)
        buf = to_gpu(data.T)
        await ctx.barrier()
        free = cupy.cuda.runtime.memGetInfo()[0]
        pooled = cupy.get_default_memory_pool().used_bytes()
        await ctx.barrier()
        await ctx.allreduce(buf, algorithm=algorithm)
        await ctx.allreduce(buf.T, "max", algorithm=algorithm)
        assert free - cupy.cuda.runtime.memGetInfo()[0] <= 2 * 2 * 2**20
        assert cupy.get_default_memory_pool().used_bytes() <= pooled
        assert_same(to_host(buf), total(2, (1500, 1000), np.float32).T)
        await ctx.barrier()

    run(rank, 2, cuda_workspace_size="2MiB")


def test_calls_give_back_their_room_and_closing_frees_it():
    async def rank(ctx):
        buf = to_gpu(values(ctx.rank, LONG))
        await asyncio.gather(*(ctx.allgather(buf) for _ in range(6)))
        mine = ctx._member.gpu_runtime.gpus[0]
        for arena in mine.workspace, mine.pinned:
            assert arena.take(np.empty(SMALL_WORKSPACE, np.uint8)) is not None
        return id(mine.workspace)

    workspaces = run(rank, 3, cuda_workspace_size=SMALL_WORKSPACE)
    gc.collect()
    assert not [
        item for item in gc.get_objects() if type(item) is sharing.Workspace and id(item) in workspaces
    ]


def test_pinned_memory_may_stay_registered_until_it_is_freed():
    async def rank(ctx):
        await ctx.allreduce(to_gpu(values(ctx.rank, LONG)))
        arena = ctx._member.gpu_runtime.gpus[0].allocate_pinned(NBYTES)
        address, piece = arena.address, arena.take(np.empty(100, np.uint8))
        del arena
        assert find_lasting(address, NBYTES).nbytes == NBYTES
        del piece
        assert find_lasting(address, 1) is None

    run(rank, 2)


def test_a_rank_takes_nothing_on_the_gpus_of_its_peers():
    async def rank(ctx):
        for op in "sum", np.add:
            await ctx.allreduce(to_gpu(values(ctx.rank, LONG), ctx.rank), op)
        assert list(ctx._member.gpu_runtime.gpus) == [ctx.rank % machine.DEVICES]

    run(rank, 2)


async def unmap_while_the_gpu_is_busy(ctx):
    await ctx.allreduce(to_gpu(values(ctx.rank, LONG)))
    with holding(new_stream()):
        ctx._member.gpu_runtime._regions.clear()
        await until(lambda: any(thread.name == "aiocoll cuda free" for thread in threading.enumerate()))
        await stays_pending()


def test_the_loop_turns_while_unmapping_waits_for_the_gpu(knobs):
    aiocoll.spawn(unmap_while_the_gpu_is_busy, 2)


async def uses_of_the_first_gpu(_):
    cupy.cuda.Device(1).use()
    bufs = [to_gpu(values(rank, (LONG, 2)).T, 1) for rank in (0, 1)]
    # On a thread that has not used CUDA, as the loop of the blocking API has not.
    await asyncio.to_thread(run, lambda ctx: ctx.allreduce(bufs[ctx.rank], "avg"), 2)
    return machine.knobs.uses[0]


def test_a_process_on_the_second_gpu_makes_no_context_on_the_first(knobs):
    assert aiocoll.spawn(uses_of_the_first_gpu, 1) == [0]


def test_a_workspace_that_another_process_may_have_mapped_is_reused_and_not_freed():
    async def rank(ctx):
        await ctx.allreduce(to_gpu(values(ctx.rank, LONG)))
        return ctx._member.gpu_runtime.gpus[0].workspace.address

    def addresses():
        return set(run(rank, 2, transport="shm", cuda_workspace_size="6MiB"))

    first = addresses()
    gc.collect()
    run_strictly(until(lambda: set(sharing._vacant[0, 6 * 2**20]) == first))
    assert addresses() == first


def test_the_workspaces_of_ranks_that_have_gone_are_let_go():
    async def rank(ctx):
        buf = to_gpu(values(ctx.rank, LONG))
        await ctx.broadcast(buf, 2, algorithm="one_to_all")
        await ctx.barrier()
        if ctx.rank == 2:
            return None
        await until(lambda: ctx._comm.channels[2].closed)
        await (ctx.send(to_gpu(np.ones(2**18)), 0) if ctx.rank else ctx.recv(like=buf))
        return [channel.member for channel, *_ in ctx._member.gpu_runtime._regions]

    assert run(rank, 3)[0] == [1]


def test_an_arena_never_lends_a_byte_twice():
    arena, random, lent = Arena(2**20, 2**16, Origin(0)), np.random.default_rng(0), []
    for size in random.integers(1, 9000, 500):
        if (piece := arena.take(np.empty(size, np.uint8))) is None:
            del lent[random.integers(len(lent))]
        else:
            assert not any(np.shares_memory(piece, other) for other in lent)
            lent.append(piece)
    del piece, lent[:]
    assert arena.take(np.empty(2**16, np.uint8)) is not None
