"""What a call costs in events, and how ranks find out whether all of them can take a GPU's large chunks."""

import asyncio
import ctypes

import numpy as np
import pytest

import aiocoll
from aiocoll import testing
from aiocoll._settings import CHUNK_SIZE
from aiocoll.algorithms._registry import ALGORITHMS
from aiocoll_transports.devices.cuda.driver import using
from aiocoll_transports.protocol.matching.ledger import DEFAULT_TAG
from aiocoll_transports.protocol.surveys import Survey
from aiocoll_transports.protocol.wire import notes
from machine import LONG, check, own_streams, pair, run, stays_pending, to_gpu, to_host
from support.calls import REDUCING, Case
from support.groups import assert_same, total, values

MiB = 2**20


@pytest.mark.parametrize(
    "options",
    [{}, {"cuda_ipc": False}, {"hosts": ["a", "b"], "transport": "tcp"}],
    ids=["mapped", "staged", "two hosts"],
)
def test_a_bucket_of_ddps_takes_at_most_20_events_and_makes_none(knobs, options):
    async def rank(ctx):
        buf, counts = to_gpu(np.ones(25 * MiB // 4, np.float32), ctx.rank), []
        for _ in range(4):
            await ctx.barrier()
            before = knobs.events_recorded, knobs.events_made
            await ctx.barrier()
            await ctx.allreduce(buf)
            await ctx.barrier()
            counts.append((knobs.events_recorded - before[0], knobs.events_made - before[1]))
        assert (to_host(buf) == 16).all()
        return counts

    recorded, made = zip(*run(rank, 2, **options)[0], strict=True)
    assert max(recorded) <= 2 * 20
    assert min(made) == 0


def test_a_step_lets_go_of_the_gil_only_to_launch(knobs):
    async def test(*contexts):
        bufs = [to_gpu(np.ones(LONG), rank) for rank in (0, 1)]
        knobs.reset()
        await asyncio.gather(*(ctx.allreduce(bufs[ctx.rank]) for ctx in contexts))
        assert 0 < knobs.gil_releases <= knobs.launches + knobs.copies

    pair(test)


def test_our_streams_have_the_highest_priority():
    async def test(a, b):
        least, greatest, priority = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        with using(0) as driver:
            driver.cuCtxGetStreamPriorityRange(ctypes.byref(least), ctypes.byref(greatest))
            for stream in own_streams(a, 0):
                assert not driver.cuStreamGetPriority(ctypes.c_void_p(stream.ptr), ctypes.byref(priority))
                assert priority.value == greatest.value != least.value

    pair(test)


@pytest.fixture
def seen(monkeypatch):
    """By rank, the chunk size that the algorithm "look" was given."""
    sizes = {}

    async def look(group, buf, *root):
        sizes[group.rank] = group.chunk_size

    for collective in "allreduce", "broadcast":
        monkeypatch.setitem(ALGORITHMS[collective], "look", look)
    return sizes


@pytest.mark.parametrize(
    ("size", "on_host"), [(2, []), (2, [1]), (5, []), (5, [0]), (5, [3]), (6, [1, 2, 5])]
)
@pytest.mark.parametrize("late", ["host", "gpu", None])
def test_all_ranks_come_to_the_same_size(seen, size, on_host, late):
    async def rank(ctx):
        is_on_host = ctx.rank in on_host
        if late == ("host" if is_on_host else "gpu"):
            await asyncio.sleep(0.01 * ctx.rank)
        await ctx.allreduce(np.ones(LONG) if is_on_host else to_gpu(np.ones(LONG)), algorithm="look")
        await ctx.barrier()

    run(rank, size, transport="tcp")
    assert seen == dict.fromkeys(range(size), CHUNK_SIZE if on_host else 8 * MiB // max(2, size - 1))


def test_a_given_size_stands_and_a_small_buffer_asks_nobody(seen):
    run(lambda ctx: ctx.allreduce(to_gpu(np.ones(LONG)), algorithm="look"), 2, chunk_size=CHUNK_SIZE)
    assert seen == {0: CHUNK_SIZE, 1: CHUNK_SIZE}

    async def test(a, b):
        await a.allreduce(to_gpu(np.ones(9)), algorithm="look")

    pair(test)


@pytest.mark.parametrize("on_host", [(), (0,), (2,)])
def test_every_call_that_asks(on_host):
    calls = [*sorted(REDUCING), "broadcast", "broadcast_many", "allgather"]
    cases = [Case(call, shape=(3, 40_001), out=out) for call in calls for out in (False, True)]
    run(lambda ctx: check(ctx, cases, on_host), 3)


@pytest.mark.parametrize("transport", ["inproc", "tcp"])
def test_a_root_on_the_host_may_have_left_before_it_is_asked(transport):
    async def rank(ctx):
        if ctx.rank == 0:
            await ctx.broadcast(values(0, 40_000))
            return await ctx.close()
        while not ctx._comm.departed:
            await asyncio.sleep(0.002)
        return assert_same(to_host(await ctx.broadcast(to_gpu(np.zeros(40_000)))), values(0, 40_000))

    run(rank, 2, transport=transport)


@pytest.mark.parametrize("place", [to_gpu, np.copy])
def test_a_late_rank_keeps_the_questions_that_came_early(place):
    async def test(a, b):
        await stays_pending(*(calls := [a.allreduce(to_gpu(values(0, LONG))) for _ in range(3)]))
        for result in await asyncio.gather(*calls, *(b.allreduce(place(values(1, LONG))) for _ in calls)):
            assert_same(to_host(result), total(2, LONG))

    pair(test, max_unmatched=4)


def test_the_answer_of_a_rank_whose_call_is_over_does_not_replace_its_number():
    async def test(a, b):
        survey = Survey(7)
        for least in 5, 0:
            survey.hear(notes.Survey(0, b"c0", 0, 0, 0, least))
        call = a._comm.begin(DEFAULT_TAG, b"survey")
        survey.run(a._comm, call, call.finish)
        assert survey.least == 5

    pair(test)


def test_a_call_that_waits_for_an_answer_fails_as_any_other():
    async def test(a, b):
        buf = to_gpu(values(0, LONG))
        with pytest.raises(aiocoll.CollectiveTimeoutError) as timeout:
            await a.allreduce(buf, timeout=0.3)
        assert timeout.value.missing == [1]
        with pytest.raises(aiocoll.AbortedError):
            await b.allreduce(to_gpu(values(1, LONG), 1))

        for result in await asyncio.gather(a.allreduce(buf), b.barrier(), return_exceptions=True):
            assert isinstance(result, aiocoll.MismatchError)

        await asyncio.gather(a.allreduce(buf), b.allreduce(to_gpu(values(1, LONG), 1)))
        assert_same(to_host(buf), total(2, LONG))

        await stays_pending(call := a.allreduce(buf))
        await b.close()
        with pytest.raises(aiocoll.PeerLostError):
            await call

    pair(test)


def test_a_death_ends_the_wait():
    async def test(a, b):
        await stays_pending(call := a.allreduce(to_gpu(values(0, LONG))))
        testing.kill(b)
        with pytest.raises(aiocoll.PeerLostError):
            await call

    pair(test)
