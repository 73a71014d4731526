import asyncio

import numpy as np
import pytest

import aiocoll
from aiocoll.testing import Network, kill, resume, run_ranks, stall


@pytest.fixture(params=["inproc", "shm", "tcp", "simulated"])
def run(request):
    if request.param == "simulated":
        return Network(seed=1).run
    return lambda *args, **options: asyncio.run(run_ranks(*args, transport=request.param, **options))


@pytest.mark.parametrize("after_bytes", [0, 5, "100K"])
def test_survivors_blame_the_killed_rank(run, after_bytes):
    both_have_failed = asyncio.Barrier(2)

    async def fn(ctx):
        if ctx.rank == 2:
            kill(ctx, after_bytes)
        with pytest.raises(aiocoll.PeerLostError, match="rank 2 is lost") as caught:
            await ctx.allreduce(np.ones(100_000))
        await both_have_failed.wait()  # a rank that leaves could be blamed too
        return caught.value.ranks

    results = run(fn, 3)
    assert results[:2] == [[2], [2]]
    assert isinstance(results[2], aiocoll.ClosedError)
    assert "killed" in str(results[2])


@pytest.mark.parametrize(("after_bytes", "sent"), [(1024, 1024), (1030, 1024), (4000, 4000), (4001, 4000)])
def test_a_kill_comes_after_so_many_bytes(after_bytes, sent):
    async def fn(ctx):
        if ctx.rank == 0:
            kill(ctx, after_bytes)
        while True:
            await (ctx.recv() if ctx.rank else ctx.send(np.zeros(2000, np.uint8), 1))

    network = Network()
    killed, survivor = network.run(fn, 2, return_exceptions=True)
    assert (type(killed), type(survivor)) == (aiocoll.ClosedError, aiocoll.PeerLostError)
    assert network.traffic(0).bytes == sent


@pytest.mark.parametrize("victim", [0, 1], ids=["first", "last"])
def test_a_kill_ends_calls_under_way_and_code_that_would_wait_for_ever(run, victim):
    errors = []

    async def fn(ctx):
        if ctx.rank == victim:
            operation = ctx.recv(src=victim)
            kill(ctx)
            errors.extend(await asyncio.gather(operation, return_exceptions=True))
            await asyncio.Event().wait()

    assert isinstance(run(fn, 2)[victim], asyncio.CancelledError)
    assert isinstance(errors[0], aiocoll.ClosedError)


def test_a_survivors_error_is_still_raised(run):
    async def fn(ctx):
        if ctx.rank == 0:
            kill(ctx)
        await ctx.barrier()

    with pytest.raises(aiocoll.PeerLostError) as caught:
        run(fn, 2)
    assert "Raised on rank 1." in caught.value.__notes__


def test_a_stalled_rank_is_missing_but_not_dead_even_if_its_code_has_ended(run):
    async def fn(ctx):
        if ctx.rank == 1:
            return stall(ctx)
        with pytest.raises(aiocoll.CollectiveTimeoutError) as caught:
            await ctx.barrier(timeout=0.05)
        return caught.value.missing

    assert run(fn, 2) == [[1], None]


@pytest.mark.parametrize("after_bytes", [0, 100_000])
def test_a_resumed_rank_has_lost_nothing(run, after_bytes):
    async def fn(ctx):
        if ctx.rank == 1:
            stall(ctx, after_bytes)
        operation = ctx.allreduce(np.arange(100_000))
        await asyncio.sleep(0.02)
        if ctx.rank == 1:
            assert not operation.done()
            resume(ctx)
        return await operation

    for result in run(fn, 3):
        assert np.array_equal(result, 3 * np.arange(100_000))


async def test_bad_arguments():
    with pytest.raises(TypeError, match="ctx=1 is not a Context"):
        kill(1)
    async with aiocoll.local_group(1) as (ctx,):
        with pytest.raises(ValueError, match="after_bytes=-1"):
            stall(ctx, -1)


@pytest.mark.parametrize("hosts", [[7, 7, 8], "aab", {0: "a", 1: "a", 2: "b"}, lambda rank: rank // 2])
async def test_hosts(hosts):
    async def fn(ctx):
        return ctx._member.hosts

    (names, *_) = await run_ranks(fn, 3, hosts=hosts)
    assert names[0] == names[1] != names[2]


async def test_hosts_reach_ranks_on_sockets():
    async def fn(ctx):
        return len(set(ctx._member.hosts.values()))

    assert await run_ranks(fn, 3, hosts="aab", transport="tcp") == [2] * 3


@pytest.mark.parametrize("hosts", [[0, 1], {1: 0, 2: 0, 3: 0}, 2, [[0], [1], [2]]])
async def test_bad_hosts(hosts):
    with pytest.raises((TypeError, ValueError), match="one host for each of the 3 ranks"):
        await run_ranks(lambda ctx: ctx.barrier(), 3, hosts=hosts)
