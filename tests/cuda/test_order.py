"""Each wait that orders the GPU's work, shown by holding a stream while the loop goes on."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

import aiocoll
from aiocoll.algorithms._registry import ALGORITHMS
from machine import (
    COUNTS,
    LONG,
    ROUTES,
    copy_later,
    cupy,
    first_to_be_used,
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
from support.groups import assert_same, run_strictly, total, values

pytestmark = pytest.mark.queues


@pytest.mark.parametrize("kind", ["stream", "event", "current"])
def test_wait(kind):
    async def main():
        stream, source, target = new_stream(), to_gpu(np.ones(9)), to_gpu(np.zeros(9))
        with holding(stream):
            copy_later(stream, target, source)
            with stream:
                given = {"stream": stream, "event": stream.record(), "current": None}[kind]
                waiting = asyncio.create_task(aiocoll.cuda.wait(given))
            cancelled = asyncio.create_task(aiocoll.cuda.wait(stream))
            await stays_pending(waiting, cancelled)
            cancelled.cancel()
            await asyncio.wait([cancelled])
        with holding(stream):  # what comes after the call is not waited for
            await waiting
        assert_same(to_host(target), np.ones(9))

    run_strictly(main())


@COUNTS
@ROUTES
@pytest.mark.parametrize("how", ["current", "given"])
def test_input_is_read_after_the_callers_stream(count, ipc, how):
    async def test(a, b):
        stream, late, buf = new_stream(), to_gpu(values(0, count)), to_gpu(np.zeros(count))
        other = to_gpu(values(1, count), 1)
        with holding(stream):
            copy_later(stream, buf, late)
            with stream if how == "current" else cupy.cuda.Stream.null:
                first = a.allreduce(buf, stream=stream if how == "given" else None)
            second = b.allreduce(other)
            await stays_pending(first, second)
        for result in await asyncio.gather(first, second):
            assert_same(to_host(result), total(2, count))

    pair(test, cuda_ipc=ipc)


@COUNTS
@ROUTES
def test_output_is_written_after_the_callers_stream(count, ipc):
    async def test(a, b):
        stream, buf, seen = new_stream(), to_gpu(np.ones(count)), to_gpu(np.zeros(count))
        source = to_gpu(values(1, count), 1)
        with holding(stream):
            copy_later(stream, seen, buf)
            calls = a.broadcast(buf, 1, stream=stream), b.broadcast(source, 1)
            await stays_pending(calls[0])
        await asyncio.gather(*calls)
        assert_same(to_host(seen), np.ones(count))
        assert_same(to_host(buf), values(1, count))

    pair(test, cuda_ipc=ipc)


@COUNTS
@ROUTES
@pytest.mark.parametrize("held", [0, 1], ids=["copy out", "copy in"])
@pytest.mark.parametrize("call", ["broadcast", "reduce"])
def test_each_step_waits_for_the_device(count, ipc, held, call):
    async def test(*contexts):
        bufs = [to_gpu(values(rank, count), rank) for rank in (0, 1)]
        root = int(call == "reduce")
        with holding(*own_streams(contexts[held], held)):
            calls = [getattr(ctx, call)(buf, root) for ctx, buf in zip(contexts, bufs, strict=True)]
            await stays_pending(*calls[held:])
            if ipc and count == LONG:  # the sender must keep its piece of the workspace
                assert not calls[0].done()
        await asyncio.gather(*calls)
        assert_same(to_host(bufs[1]), total(2, count) if root else values(0, count))

    pair(test, cuda_ipc=ipc)


@COUNTS
@ROUTES
def test_an_exchange_overwrites_nothing_before_it_is_sent(count, ipc):
    async def test(a, b):
        bufs = [to_gpu(values(rank, count), rank) for rank in (0, 1)]
        with holding(first_to_be_used(a, 0)):
            calls = [ctx.allreduce(bufs[ctx.rank], algorithm="recursive_doubling") for ctx in (a, b)]
            await stays_pending(*calls)
        for result in await asyncio.gather(*calls):
            assert_same(to_host(result), total(2, count))

    pair(test, cuda_ipc=ipc)


@pytest.mark.parametrize("call", ["allreduce", "broadcast", "reduce", "scan"])
def test_a_call_with_nothing_to_do_ends_after_its_stream(call):
    async def rank(ctx):
        stream, buf = new_stream(), await ctx.allreduce(to_gpu(np.ones(9)))
        with holding(stream):
            await stays_pending(operation := getattr(ctx, call)(buf, stream=stream))
        await operation

    run(rank, 1)


async def take_all(stream):
    async with stream:
        return {name: array async for name, array in stream}


@pytest.mark.parametrize("how", ["given", "current at the call", "current at the yield"])
def test_a_streamed_item_is_read_after_what_was_queued_before_its_yield(how):
    async def test(a, b):
        stream, late, buf = new_stream(), to_gpu(values(0, LONG)), to_gpu(np.zeros(LONG))

        def items():
            copy_later(stream, buf, late)
            with stream if how == "current at the yield" else cupy.cuda.Stream.null:
                yield "weights", buf

        with holding(stream):
            with stream if how == "current at the call" else cupy.cuda.Stream.null:
                sending = a.broadcast_stream(items(), stream=stream if how == "given" else None)
            tasks = [asyncio.create_task(take_all(end)) for end in (sending, b.broadcast_stream())]
            await stays_pending(*tasks)
        assert_same((await asyncio.gather(*tasks))[1]["weights"], values(0, LONG))

    pair(test)


@COUNTS
@pytest.mark.parametrize("how", ["given", "current at the call"])
def test_a_streamed_item_is_written_after_the_callers_stream(count, how):
    async def test(a, b):
        stream, buf, seen = new_stream(), to_gpu(np.ones(count)), to_gpu(np.zeros(count))
        with holding(stream):
            copy_later(stream, seen, buf)
            with cupy.cuda.Stream.null if how == "given" else stream:
                ends = [
                    a.broadcast_stream(None, 1, out={"w": buf}, stream=stream if how == "given" else None)
                ]
            ends.append(b.broadcast_stream({"w": values(1, count)}, 1))
            tasks = [asyncio.create_task(take_all(end)) for end in ends]
            await stays_pending(*tasks)
        await asyncio.gather(*tasks)
        assert_same(to_host(seen), np.ones(count))
        assert_same(to_host(buf), values(1, count))

    pair(test)


def test_another_librarys_array_follows_the_given_stream():
    async def test(a, b):
        stream, late, buf = new_stream(), to_gpu(values(0, 9)), to_gpu(np.zeros(9))
        foreign = SimpleNamespace(__dlpack__=buf.__dlpack__, __dlpack_device__=buf.__dlpack_device__)
        with holding(stream):
            copy_later(stream, buf, late)
            calls = a.allreduce(foreign, stream=stream), b.allreduce(values(1, 9))
            await stays_pending(*calls)
        assert_same((await asyncio.gather(*calls))[1], total(2, 9))

    pair(test)


def test_another_librarys_array_follows_the_stream_that_it_was_handed_over_on():
    async def rank(ctx):
        stream, buf = new_stream(), await ctx.allreduce(to_gpu(np.ones(9)))
        # A producer orders its work before the consumer's current stream, whatever `stream=` is.
        foreign = SimpleNamespace(
            __dlpack__=lambda **_: buf.__dlpack__(stream=-1), __dlpack_device__=buf.__dlpack_device__
        )
        with holding(stream):
            with stream:
                call = ctx.allreduce(foreign, stream=new_stream())
            await stays_pending(call)
        await call

    run(rank, 1)


FIRST_WRITES = {
    "copy": lambda ctx, out: ctx.allreduce(np.ones(2, out.dtype), out=out),
    "reduction": lambda ctx, out: ctx.reduce_scatter(np.ones(4, out.dtype), out=out, algorithm="ring"),
    "conversion": lambda ctx, out: ctx.allreduce(np.ones(2, out.dtype), out=out, accumulate="float32"),
    "unpacking": lambda ctx, out: ctx.broadcast_many([out[:1], out[1:]], 1),
}


@pytest.mark.parametrize("first_write", FIRST_WRITES)
@pytest.mark.overlap
def test_each_kind_of_step_follows_the_callers_stream(first_write):
    async def test(a, b):
        call, stream, ones = FIRST_WRITES[first_write], new_stream(), np.ones(2, np.float16)
        await asyncio.gather(call(a, to_gpu(ones)), call(b, ones.copy()))  # compiles the kernels
        out = to_gpu(0 * ones)
        with holding(stream):
            with stream:
                calls = call(a, out), call(b, ones)
            await stays_pending(calls[0])
            assert not to_host(out).any()
        await asyncio.gather(*calls)
        assert_same(to_host(out), ones)

    pair(test)


@pytest.mark.overlap
def test_a_new_result_follows_the_stream_whose_pool_it_came_from():
    async def test(a, b):
        stream = new_stream()
        with holding(stream), stream:
            calls = a.scatter(None, 1, like="cupy", stream=new_stream()), b.scatter(np.ones((2, 9)), 1)
            await stays_pending(calls[0])
        assert_same(to_host((await asyncio.gather(*calls))[0]), np.ones(9))

    pair(test)


@pytest.mark.overlap
def test_an_exchange_ends_only_once_its_source_has_been_read(monkeypatch):
    async def swap_and_overwrite(group, buf):
        peer, (mine, theirs) = 1 - group.rank, buf.split(2)
        await group.exchange(peer, mine, peer, theirs)
        await group.local(mine, theirs)

    monkeypatch.setitem(ALGORITHMS["allreduce"], "swap", swap_and_overwrite)

    async def test(a, b):
        with holding(first_to_be_used(a, 0)):
            calls = (
                a.allreduce(to_gpu(np.ones(8)), algorithm="swap"),
                b.allreduce(np.zeros(8), algorithm="swap"),
            )
            await stays_pending(*calls)
        assert_same((await asyncio.gather(*calls))[1], np.ones(8))

    pair(test)


@ROUTES
def test_a_chunk_that_is_changed_after_it_was_placed_is_sent_as_it_is_now(monkeypatch, ipc):
    async def add_double_and_swap(group, buf):
        peer, (mine, theirs) = 1 - group.rank, buf.split(2)
        await group.exchange(peer, mine, peer, theirs, theirs)
        await group.local(theirs, theirs, theirs)
        await group.exchange(peer, theirs, peer, mine)

    monkeypatch.setitem(ALGORITHMS["allreduce"], "double", add_double_and_swap)

    async def rank(ctx):
        buf = await ctx.allreduce(to_gpu(np.ones(8000), ctx.rank), algorithm="double")
        assert_same(to_host(buf), np.full(8000, 4.0))

    run(rank, 2, cuda_ipc=ipc)


@pytest.mark.overlap
def test_a_late_stream_holds_up_no_other_call():
    async def test(a, b):
        stream, bufs = new_stream(), [to_gpu(values(index % 2, LONG), index) for index in range(4)]
        with holding(stream):
            late = a.allreduce(bufs[0], stream=stream), b.allreduce(bufs[1])
            await asyncio.gather(a.allreduce(bufs[2], tag=1), b.allreduce(bufs[3], tag=1))
            assert not late[0].done()
        await asyncio.gather(*late)
        for buf in bufs:
            assert_same(to_host(buf), total(2, LONG))

    pair(test)


@pytest.mark.parametrize("cancelled", [False, True])
@pytest.mark.overlap
def test_a_later_send_does_not_overtake_one_that_waits_for_its_gpu(cancelled):
    async def test(a, b):
        stream, first, third = new_stream(), to_gpu(np.full(5, 0.0)), to_gpu(np.full(5, 2.0))
        with holding(stream):
            sends = [a.send(first, 1, stream=stream), a.send(np.full(5, 1.0), 1), a.send(third, 1)]
            await a.send(np.zeros(1), 1, tag="another")
            await stays_pending(*sends)
            if cancelled:
                sends.pop(0).cancel()
                await asyncio.gather(*sends)
        for expected in range(cancelled, 3):
            assert (await b.recv()).data[0] == expected
        await asyncio.gather(*sends)

    pair(test)


@pytest.mark.parametrize(
    ("algorithm", "overlaps"),
    [
        ("cuda_ring", False),
        ("cuda_ring_chunked", True),
        ("cuda_halving_doubling", False),
        ("cuda_halving_doubling_pipelined", True),
    ],
)
@pytest.mark.overlap
def test_pipelined_presets_use_the_network_while_local_work_is_unfinished(algorithm, overlaps):
    async def test(a, b):
        replicas = aiocoll.Replicas([to_gpu(values(rank, LONG)) for rank in (0, 1)])
        before = a.stats().bytes_sent
        # The streams take turns, so this one stops the local reduction after its first steps.
        streams = own_streams(a, 0)
        order = [a._member.gpu_runtime.gpus[0].next_stream() for _ in streams]
        with holding(order[-1]):
            calls = [a.allreduce(replicas, algorithm=algorithm)]
            calls.append(b.allreduce(values(2, LONG), algorithm=algorithm))
            if overlaps:
                await until(lambda: a.stats().bytes_sent > before)
            await stays_pending(*calls)
            assert (a.stats().bytes_sent > before) == overlaps
        await asyncio.gather(*calls)
        for replica in replicas:
            assert_same(to_host(replica), total(3, LONG))

    pair(test, cuda_streams=8, cuda_workspace_size="512KiB", chunk_size=8192)


@ROUTES
def test_one_kernel_reduces_a_chunk_and_places_it_for_the_next_send(knobs, ipc):
    async def rank(ctx):
        buf = to_gpu(values(ctx.rank, 40_000))
        await ctx.barrier()
        knobs.copies = knobs.launches = 0
        await ctx.barrier()
        await ctx.reduce_scatter(buf, algorithm="ring")
        await ctx.barrier()
        return knobs.copies, knobs.launches

    # Each rank copies out its first piece only, and has a kernel for each of three steps.
    assert run(rank, 4, cuda_ipc=ipc)[0] == (4, 12)
