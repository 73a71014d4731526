"""An allreduce as one kernel on each GPU: its results, what stands in for it, and how its spinning ends."""

import asyncio
import gc
import logging
import os
import signal

import numpy as np
import pytest

import aiocoll
from aiocoll import algorithms, testing
from aiocoll.algorithms._registry import ALGORITHMS
from aiocoll_transports.devices.cuda.launch import Launch
from machine import (
    DEVICES,
    LONG,
    TYPES,
    awkward,
    check,
    holding,
    new_stream,
    own_streams,
    pair,
    run,
    stays_pending,
    to_gpu,
    to_host,
    until,
)
from support.calls import LAYOUTS, OPS, Case
from support.groups import assert_same, total, values

FORMS = ["cuda_one_shot", "cuda_two_shot"]
both_forms = pytest.mark.parametrize("form", FORMS)
spins = pytest.mark.queues


def routes(ctx):
    return {route for sent in ctx.stats().gpu_routes.values() for route in sent}


@pytest.fixture
def launches(monkeypatch):
    """The events behind the kernels that have been launched."""
    events, start = [], Launch.start
    monkeypatch.setattr(Launch, "start", lambda *args: (events.append(start(*args)), events[-1])[1])
    return events


async def assert_works(*contexts, form="cuda_two_shot"):
    calls = [ctx.allreduce(to_gpu(values(ctx.rank, LONG), ctx.rank), algorithm=form) for ctx in contexts]
    for ctx, result in zip(contexts, await asyncio.gather(*calls), strict=True):
        assert_same(to_host(result), total(ctx.size, LONG))
        assert "single_kernel" in routes(ctx)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_reduction_gives_all_ranks_the_bits_of_the_hosts_ring(dtype):
    ops = [op for op, (_, dtypes) in OPS.items() if isinstance(op, str) and dtype in map(np.dtype, dtypes)]
    widths = [None, "float32"] if dtype.name.endswith("float16") else [None]

    async def rank(ctx):
        data = awkward(dtype, ctx.rank)[:1001]
        for op, accumulate in [(op, width) for op in ops for width in widths]:
            expected = await ctx.allreduce(data[1:].copy(), op, accumulate=accumulate, algorithm="ring")
            for form in FORMS:
                # Only some ranks' buffers suit wide loads.
                buf = to_gpu(data, ctx.rank)[1:] if ctx.rank % 2 else to_gpu(data[1:], ctx.rank)
                await ctx.allreduce(buf, op, accumulate=accumulate, algorithm=form)
                assert to_host(buf).tobytes() == expected.tobytes(), (op, accumulate, form)
        assert routes(ctx) == {"single_kernel"}

    run(rank, 3)


@spins
@both_forms
@pytest.mark.parametrize("size", [2, 3, 4])
def test_lengths_around_the_edges_of_slices_and_pieces(form, size):
    piece = 512 * 1024 // 8 // 4

    async def rank(ctx):
        for count in 1, 3, 4 * size + 1, 2047, piece - 1, piece, piece + 1, 2 * piece + 3, 5 * piece + 5:
            room = to_gpu(np.full(count + 8, -1, np.int32), ctx.rank)
            source = to_gpu(data := np.arange(count, dtype=np.int32) * (ctx.rank + 1), ctx.rank)
            await ctx.allreduce(source, out=room[4:-4], algorithm=form)
            expected = np.arange(count, dtype=np.int32) * (size * (size + 1) // 2)
            assert_same(to_host(room), np.pad(expected, 4, constant_values=-1))
            assert_same(to_host(source), data)
        assert routes(ctx) == {"single_kernel"}

    run(rank, size, cuda_workspace_size="512KiB")


@both_forms
def test_a_mean_into_out_is_one_launch_on_each_gpu_and_no_copy(knobs, form):
    async def test(*contexts):
        bufs = [to_gpu(np.full(3_000_000, 1 + 2 * rank, np.float16), rank) for rank in (0, 1)]
        outs = [to_gpu(np.zeros(3_000_000, np.float16), rank) for rank in (0, 1)]
        before = [ctx.stats().bytes_sent for ctx in contexts]
        knobs.launches = knobs.copies = 0
        await asyncio.gather(
            *(ctx.allreduce(bufs[ctx.rank], "avg", out=outs[ctx.rank], algorithm=form) for ctx in contexts)
        )
        assert (knobs.launches, knobs.copies) == (DEVICES, 0)
        for ctx in contexts:
            assert (to_host(outs[ctx.rank]) == 2).all()
            assert ctx.stats().bytes_sent - before[ctx.rank] == 6_000_000

    pair(test)


@both_forms
def test_strides_replicas_and_many_arrays(form):
    cases = [Case("allreduce", form, shape=(5, 301), layouts=(layout,), out=True) for layout in LAYOUTS]
    cases += [Case("allreduce", form, "float16", "avg", replicas=3), Case("allreduce_many", form)]

    async def rank(ctx):
        await check(ctx, cases)
        assert routes(ctx) == {"single_kernel"}

    run(rank, 3)


async def in_a_process(ctx):
    for form in FORMS:
        await assert_works(ctx, form=form)


@spins
def test_between_processes():
    aiocoll.spawn(in_a_process, 3, cuda_workspace_size="1MiB")


@spins
def test_ranks_on_threads_of_their_own(tmp_path):
    async def rank(number):
        async with aiocoll.connect(rank=number, size=3, store=f"file://{tmp_path}/store") as ctx:
            await in_a_process(ctx)

    async def main(_):
        await asyncio.gather(*(asyncio.to_thread(asyncio.run, rank(number)) for number in range(3)))

    run(main, 1)


def test_auto_does_not_take_it():
    async def rank(ctx):
        for count in 9, LONG:
            await ctx.allreduce(to_gpu(np.ones(count), ctx.rank))
        return routes(ctx)

    assert run(rank, 2)[0] == {"staged", "mapped"}


def test_a_program_that_registered_its_name_keeps_it(monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "allreduce", dict(ALGORITHMS["allreduce"]))

    @algorithms.register("allreduce", "cuda_one_shot")
    async def nothing(group, buf):
        pass

    results = run(lambda ctx: ctx.allreduce(to_gpu(np.ones(9), ctx.rank), algorithm="cuda_one_shot"), 2)
    assert_same(to_host(results[0]), np.ones(9))


OBSTACLES = {
    "rank 1 has cuda_ipc off, or a buffer that is not on one GPU": {},
    "rank 0 has cuda_ipc off": {"cuda_ipc": False},
    "its ranks are on several hosts": {"hosts": ["a", "a", "b"]},
    "its op runs on the host": {},
    "rank 2 has no room in its workspace": {},
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_where_it_cannot_run_a_ring_gives_the_same_bits_and_says_why_once(reason, launches, caplog):
    data = [np.random.default_rng(rank).standard_normal(5000, np.float32) for rank in range(3)]

    async def rank(ctx):
        await ctx.allreduce(to_gpu(np.ones(1), ctx.rank))
        workspace = ctx._member.gpu_runtime.gpus[ctx.rank % DEVICES].workspace
        taken = ctx.rank == 2 and "no room" in reason and workspace.take(np.empty(workspace.nbytes, np.uint8))
        for form in FORMS:
            buf = data[1].copy() if ctx.rank == 1 and "rank 1" in reason else to_gpu(data[ctx.rank], ctx.rank)
            await ctx.allreduce(buf, np.add if "op runs" in reason else "sum", algorithm=form)
            assert_same(to_host(buf), data[0] + data[1] + data[2])
        del taken

    with caplog.at_level(logging.WARNING, "aiocoll"):
        run(rank, 3, **OBSTACLES[reason])
    assert not launches
    assert [reason in record.message for record in caplog.records] == [True] * 3


@pytest.mark.parametrize("obstacle", ["refuse_peers", "path"])
def test_nor_does_it_run_between_gpus_that_are_not_mapped(knobs, obstacle, launches, caplog):
    setattr(knobs, obstacle, 50)
    results = run(lambda ctx: ctx.allreduce(to_gpu(np.ones(9), ctx.rank), algorithm=FORMS[0]), 2)
    assert_same(to_host(results[0]), np.full(9, 2.0))
    assert not launches
    assert "cannot map the others' workspaces" in caplog.text


def test_nor_where_its_blocks_could_not_all_be_resident(knobs, caplog):
    results = run(lambda ctx: ctx.allreduce(to_gpu(np.ones(9)), algorithm=FORMS[0]), 5)
    assert_same(to_host(results[0]), np.full(9, 5.0))
    assert "more ranks share a GPU than it has multiprocessors" in caplog.text


@pytest.mark.parametrize("theirs", [{"op": "max"}, {"algorithm": FORMS[1]}, {"algorithm": "auto"}])
def test_a_mismatch_launches_nothing(theirs, launches):
    async def test(a, b):
        options = {"algorithm": FORMS[0]}
        calls = (
            a.allreduce(to_gpu(np.ones(9)), **options),
            b.allreduce(to_gpu(np.ones(9)), **options | theirs),
        )
        for result in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(result, aiocoll.MismatchError)
        assert not launches
        await assert_works(a, b)

    pair(test)


@spins
def test_nothing_is_launched_before_every_rank_and_its_stream_has_come(launches):
    async def test(a, b):
        stream, bufs = new_stream(), [to_gpu(values(rank, 9)) for rank in (0, 1)]
        await stays_pending(first := a.allreduce(bufs[0], algorithm=FORMS[0]))
        with holding(stream):
            await stays_pending(first, second := b.allreduce(bufs[1], algorithm=FORMS[0], stream=stream))
            assert not launches
        await asyncio.gather(first, second)
        assert_same(to_host(bufs[1]), total(2, 9))

    pair(test)


def test_a_late_rank_holds_up_no_other_call():
    async def test(a, b):
        await stays_pending(late := a.allreduce(to_gpu(np.ones(9)), tag=1, algorithm=FORMS[0]))
        await assert_works(a, b)
        await asyncio.gather(late, b.allreduce(to_gpu(np.ones(9), 1), tag=1, algorithm=FORMS[0]))

    pair(test)


@spins
@both_forms
@pytest.mark.parametrize("ending", ["own cancel", "peer's cancel", "timeout", "death", "abort"])
@pytest.mark.overlap
def test_a_spinning_kernel_is_ended(form, ending, launches):
    if DEVICES < 2:
        pytest.skip("ranks of one process and GPU share a kernel, so neither can be kept waiting")

    async def test(a, b):
        bufs = [to_gpu(values(rank, LONG), rank) for rank in (0, 1)]
        with holding(*own_streams(b, 1)):
            mine = a.allreduce(bufs[0], algorithm=form, timeout=2 if ending == "timeout" else None)
            theirs = b.allreduce(bufs[1], algorithm=form)
            await until(lambda: len(launches) == 2)
            await stays_pending(mine)
            assert not any(event.settled() for event in launches)
            act, error = {
                "own cancel": (mine.cancel, asyncio.CancelledError),
                "peer's cancel": (theirs.cancel, aiocoll.AbortedError),
                "timeout": (lambda: None, TimeoutError),
                "death": (lambda: testing.kill(b), aiocoll.PeerLostError),
                "abort": (a.abort, aiocoll.ClosedError),
            }[ending]
            act()
            with pytest.raises(error):
                await mine
            assert [event.settled() for event in launches if event.device == 0] == [True]
            await stays_pending(theirs)  # its kernel is still queued
        assert isinstance((await asyncio.gather(theirs, return_exceptions=True))[0], BaseException)
        if ending not in ("death", "abort"):
            await assert_works(a, b)

    pair(test)


@spins
def test_a_kernel_ends_by_the_timeout_though_the_loop_is_stuck_behind_it(knobs, monkeypatch):
    def start_and_synchronize(*args, start=Launch.start):
        (
            event := start(*args)
        ).block()  # as another task's synchronize() would, before the next rank's launch
        return event

    async def test(a, b):
        with monkeypatch.context() as patch:
            patch.setattr(Launch, "start", start_and_synchronize)
            bufs = [to_gpu(values(rank, LONG), rank) for rank in (0, 1)]
            calls = [ctx.allreduce(bufs[ctx.rank], algorithm=FORMS[1], timeout=0.5) for ctx in (a, b)]
            results = await asyncio.gather(*calls, return_exceptions=True)
        assert all(isinstance(result, aiocoll.AiocollError) for result in results)
        assert any("kernel did not come to run" in str(result) for result in results)
        await assert_works(a, b)

    pair(test)


@spins
@pytest.mark.overlap
def test_a_gpu_is_given_one_such_kernel_at_a_time(launches):
    async def test(*contexts):
        bufs = [[to_gpu(values(rank, 9), rank) for rank in (0, 1)] for _ in range(2)]
        with holding(*own_streams(contexts[0], 0)):
            calls = [
                ctx.allreduce(bufs[tag][ctx.rank], tag=tag, algorithm=FORMS[0])
                for tag in (0, 1)
                for ctx in contexts
            ]
            await until(lambda: len(launches) >= min(2, DEVICES))
            await stays_pending(*calls)
            assert len(launches) == min(2, DEVICES)
        for result in await asyncio.gather(*calls):
            assert_same(to_host(result), total(2, 9))

    pair(test)


@pytest.mark.overlap
def test_an_outbox_is_not_reused_while_a_peer_may_still_trust_it(knobs, launches):
    async def test(a, b):
        bufs = [to_gpu(values(rank, 9), rank) for rank in (0, 1)]
        workspace, everything = a._member.gpu_runtime.gpus[0].workspace, np.empty(2**20, np.uint8)
        with holding(*own_streams(b, 1)):
            mine, theirs = (ctx.allreduce(bufs[ctx.rank], algorithm=FORMS[0]) for ctx in (a, b))
            await until(lambda: len(launches) == 2)
            testing.stall(b)
            mine.cancel()
            await asyncio.gather(mine, return_exceptions=True)
            await stays_pending()
            gc.collect()
            assert workspace.take(everything) is None
            testing.resume(b)
        await asyncio.gather(theirs, return_exceptions=True)
        await until(lambda: workspace.take(everything) is not None)

    pair(test, cuda_workspace_size=2**20)


async def outlive_a_peer(ctx):
    await assert_works(ctx)
    if ctx.rank == 2:
        Launch.start = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(aiocoll.PeerLostError):
        await assert_works(ctx)
    async with await ctx.shrink() as rest:
        await assert_works(rest)
    return "recovered"


@spins
def test_a_process_that_dies_instead_of_launching():
    assert aiocoll.spawn(outlive_a_peer, 3, return_exceptions=True)[:2] == ["recovered"] * 2


@spins
@pytest.mark.overlap
def test_a_rank_that_gives_up_a_shared_launch_fails_it_for_all(launches):
    async def test(*contexts):
        bufs = [to_gpu(values(rank, LONG)) for rank in (0, 1)]
        with holding(*own_streams(contexts[0], 0)):
            calls = [ctx.allreduce(bufs[ctx.rank], algorithm=FORMS[1]) for ctx in contexts]
            await until(lambda: launches)
            calls[1].cancel()
            await stays_pending(*calls)
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert list(map(type, results)) == [aiocoll.AbortedError, asyncio.CancelledError]
        assert len(launches) == 1
        await assert_works(*contexts)

    pair(test)


@spins
@pytest.mark.parametrize("cancels", [False, True])
def test_many_calls_in_different_orders_neither_hang_nor_spoil_each_other(cancels):
    async def rank(ctx):
        random, succeeded = np.random.default_rng(ctx.rank), 0
        for _ in range(4):
            bufs, calls = [to_gpu(values(ctx.rank, 20_000 + tag), ctx.rank) for tag in range(8)], {}
            for tag in random.permutation(8).tolist():
                calls[tag] = ctx.allreduce(bufs[tag], tag=tag, algorithm=FORMS[tag % 2])
            if cancels:
                await asyncio.sleep(random.random() / 20)
                calls[random.integers(8)].cancel()
            results = await asyncio.gather(*calls.values(), return_exceptions=cancels)
            for tag, result in zip(calls, results, strict=True):
                if not isinstance(result, aiocoll.AbortedError | asyncio.CancelledError):
                    assert_same(to_host(result), total(3, 20_000 + tag))
                    succeeded += 1
            await ctx.barrier(tag="round")
        assert routes(ctx) == {"single_kernel"}
        return succeeded

    assert min(run(rank, 3, cuda_workspace_size="1MiB")) >= (20 if cancels else 32)
