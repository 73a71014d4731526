"""`send`, `recv` and `sendrecv` with GPU buffers, and large messages from the host to a GPU."""

import asyncio
import gc
import itertools
import tracemalloc
import weakref

import numpy as np
import pytest

import aiocoll
import machine
from aiocoll import testing
from aiocoll_transports.devices.memory import blocks
from aiocoll_transports.protocol.matching.ledger import MESSAGE
from machine import (
    ROUTES,
    SMALL_WORKSPACE,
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
    until_device_has_work,
)
from support.calls import LAYOUTS, laid_out
from support.groups import PATIENCE, assert_same, values
from support.links import turns

# Just large enough to be fetched, and a size of workspace that cuts it into five uneven parts.
FETCHED = (3, 7, 6301)
NBYTES = 8 * 3 * 7 * 6301
PARTS = {"cuda_workspace_size": "2MiB"}
SIDES = pytest.mark.parametrize("sides", ["gpu-gpu", "host-gpu", "gpu-host"])


def placed(sides, source, target):
    """A buffer for rank 0 to send, and one for rank 1 to receive into."""
    first, second = sides.split("-")
    return to_gpu(source) if first == "gpu" else source, to_gpu(target, 1) if second == "gpu" else target


def buffers(sides, seed=0):
    return placed(sides, values(seed, FETCHED), np.zeros(FETCHED))


async def cancel(operation):
    """As a task does that has yet to see the result, whether or not there is one."""
    (task := asyncio.create_task(operation)).cancel()
    await asyncio.wait([task])
    assert task.cancelled()


@pytest.mark.parametrize("shape", [(), (0, 3), (6, 5), FETCHED])
@pytest.mark.parametrize("workspace", [SMALL_WORKSPACE, "4MiB"])
def test_any_shape_and_strides(shape, workspace):
    async def rank(ctx):
        peer, expected = 1 - ctx.rank, values(1 - ctx.rank, shape)
        for layout in LAYOUTS[:: 1 - 2 * ctx.rank]:
            buf = to_gpu(laid_out(values(ctx.rank, shape), layout), ctx.rank)
            _, message = await asyncio.gather(ctx.send(buf, peer), ctx.recv(like=buf))
            assert (message.src, message.data.device) == (peer, buf.device)
            assert_same(to_host(message.data), expected)
            assert (await ctx.sendrecv(buf, peer, buf, peer)).data is buf
            assert_same(to_host(buf), expected)

    run(rank, 2, cuda_workspace_size=workspace)


@pytest.mark.parametrize("sides", ["gpu-gpu", "host-gpu", "gpu-host"])
@pytest.mark.parametrize("scattered", ["sender", "receiver", "both"])
@pytest.mark.parametrize("shape", [(3, 5), FETCHED])
def test_rows_of_a_gpu_or_for_one(sides, scattered, shape):
    source, target = placed(sides, values(0, shape), np.zeros(shape))
    taken, places = [None if scattered == other else [2, 0, 1] for other in ("receiver", "sender")]
    expected = np.zeros(shape)
    expected[places or ...] = values(0, shape)[taken or ...]

    async def rank(ctx):
        await (ctx.recv(target, 0, rows=places) if ctx.rank else ctx.send(source, 1, rows=taken))

    run(rank, 2, **PARTS)
    assert_same(target if sides.endswith("host") else to_host(target), expected)


def test_a_list_may_mix_gpus_and_the_host():
    async def rank(ctx):
        arrays = [values(1, 3, np.int8) * (1 - ctx.rank), values(2, (4, 2)) * (1 - ctx.rank)]
        arrays[ctx.rank] = to_gpu(arrays[ctx.rank], ctx.rank)
        await (ctx.recv_many(arrays) if ctx.rank else ctx.send_many(arrays, 1))
        return arrays

    on_host, on_gpu = run(rank, 2)[1]
    assert_same(on_host, values(1, 3, np.int8))
    assert_same(to_host(on_gpu), values(2, (4, 2)))


def test_blocks_cover_any_run_of_elements():
    array = np.arange(24).reshape(4, 1, 3, 2).T
    for start, stop in itertools.combinations(range(25), 2):
        flat = np.full(stop - start, -1)
        for block, slot in blocks(array, start, flat):
            slot[...] = block
        assert_same(flat, array.ravel()[start:stop])


@SIDES
@pytest.mark.parametrize("transport", ["inproc", "shm", "tcp"])
def test_gpu_and_cpu_ranks_mix_and_count_only_the_payload(sides, transport):
    async def rank(ctx):
        source, target = placed(sides, values(0, FETCHED), laid_out(np.zeros(FETCHED), "stepped"))
        for buf in target, None:
            if ctx.rank:
                assert_same(to_host((await ctx.recv(buf, like=target)).data), values(0, FETCHED))
            else:
                await ctx.send(source, 1)
        return ctx.stats()

    sender, receiver = run(rank, 2, transport=transport, **PARTS)
    assert (sender.bytes_sent, sender.bytes_received) == (2 * NBYTES, 0)
    assert (receiver.bytes_sent, receiver.bytes_received) == (0, 2 * NBYTES)
    route = {"gpu-gpu": "mapped", "gpu-host": "staged"}.get(sides)
    assert sender.gpu_routes == ({1: {route: 2 * NBYTES}} if route else {})


def test_to_oneself():
    async def rank(ctx):
        message = await ctx.sendrecv(to_gpu(values(0, FETCHED)), 0)
        assert_same(to_host(message.data), values(0, FETCHED))

    run(rank, 1, **PARTS)


async def pass_on(ctx):
    knobs, buf = machine.knobs, to_gpu(values(ctx.rank, FETCHED), ctx.rank)
    before = knobs.host_accesses
    await (ctx.recv(buf) if ctx.rank else ctx.send(buf, 1))
    assert knobs.host_accesses == before
    assert_same(to_host(buf), values(0, FETCHED))
    return ctx.stats().gpu_routes


def test_processes_of_a_host_copy_nothing_to_the_host(knobs):
    assert aiocoll.spawn(pass_on, 2, **PARTS) == [{1: {"mapped": NBYTES}}, {}]


@SIDES
@pytest.mark.parametrize("call", ["send", "broadcast"])
def test_staging_takes_host_memory_for_a_few_parts_only(sides, call):
    async def test(a, b):
        source, target = placed(sides, values(0, 2**21), np.zeros(2**21))
        tracemalloc.start()
        try:
            if call == "send":
                await asyncio.gather(a.send(source, 1), b.recv(target))
            else:
                await asyncio.gather(*(ctx.broadcast(buf) for ctx, buf in ((a, source), (b, target))))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < source.nbytes / 3  # a peer may run ahead by its 4 MiB of credit
        assert_same(to_host(target), values(0, 2**21))

    pair(test, cuda_ipc=False, chunk_size="16MiB", **PARTS)


@pytest.mark.parametrize(("sides", "held"), [("gpu-gpu", 0), ("gpu-gpu", 1), ("host-gpu", 1)])
@pytest.mark.overlap
def test_parts_arrive_while_another_is_being_copied(sides, held):
    async def test(*contexts):
        source, target = buffers(sides)
        with holding(first_to_be_used(contexts[held], held)):
            calls = contexts[0].send(source, 1), contexts[1].recv(target)
            await until(lambda: to_host(target).any())
            await stays_pending(*calls)
        await asyncio.gather(*calls)
        assert_same(to_host(target), values(0, FETCHED))

    pair(test, cuda_ipc=False, **PARTS)


@ROUTES
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_both_ends_follow_their_streams(ipc, layout):
    async def test(a, b):
        source, target, seen = (to_gpu(laid_out(np.zeros(FETCHED), layout)) for _ in range(3))
        late, writing, reading = to_gpu(laid_out(values(0, FETCHED), layout)), new_stream(), new_stream()
        with holding(reading):
            with holding(writing):
                copy_later(writing, source, late)
                copy_later(reading, seen, target)
                calls = a.send(source, 1, stream=writing), b.recv(target, stream=reading)
                await stays_pending(*calls)
            await stays_pending(*calls)
        await asyncio.gather(*calls)
        assert not to_host(seen).any()
        assert_same(to_host(target), values(0, FETCHED))

    pair(test, cuda_ipc=ipc, **PARTS)


@pytest.mark.parametrize("posted_first", ["sends", "receives"])
def test_messages_of_every_form_keep_their_order(posted_first):
    async def test(a, b):
        arrays = [values(seed, FETCHED if seed % 3 else 5) for seed in range(6)]
        posts = {
            "sends": lambda: [a.send(to_gpu(x) if index % 2 else x, 1) for index, x in enumerate(arrays)],
            "receives": lambda: [b.recv(like="cupy" if index < 4 else None) for index in range(6)],
        }
        calls = {posted_first: posts.pop(posted_first)()}
        await turns(50)
        calls |= {name: post() for name, post in posts.items()}
        await asyncio.gather(*calls["sends"])
        for message, array in zip(await asyncio.gather(*calls["receives"]), arrays, strict=True):
            assert_same(to_host(message.data), array)

    pair(test, **PARTS)


def test_a_small_send_does_not_wait_for_its_recv():
    async def test(a, b):
        await a.send(to_gpu(values(0, 2**17)), 1)
        assert_same((await b.recv()).data, values(0, 2**17))

    pair(test)


def test_fetching_needs_no_credit():
    async def test(a, b):
        source, target = buffers("gpu-gpu")
        for ctx in a, b:
            channel = ctx._comm.channels[1 - ctx.rank]
            while channel.credit > 400:
                await ctx.send(np.zeros(min(channel.credit - 400, 2**19), np.uint8), 1 - ctx.rank, tag="idle")
            assert channel.credit < 256
        await asyncio.gather(a.send(source, 1), b.recv(target))
        assert_same(to_host(target), values(0, FETCHED))

    pair(test, **PARTS)


@pytest.mark.overlap
def test_a_cancelled_recv_loses_no_message():
    async def test(a, b):
        buf = to_gpu(np.zeros(50))
        with holding(*own_streams(a, 0)):
            receiving = asyncio.create_task(a.recv(buf))
            await b.send(values(1, 50), 0)
            await until_device_has_work(a)
            receiving.cancel()
        await asyncio.wait([receiving])
        assert receiving.cancelled()
        assert_same((await a.recv()).data, values(1, 50))

    pair(test)


@SIDES
@ROUTES
def test_a_recv_cancelled_at_any_moment_loses_no_message(sides, ipc):
    async def test(a, b):
        source, target = buffers(sides)
        for wait in itertools.count():
            sends = a.send(source, 1), a.send(np.arange(3), 1)
            receiving = b.recv(target)
            await turns(wait * wait)
            was_done = sends[0].done()
            await cancel(receiving)
            assert_same(to_host((await b.recv(like=[target, None][wait % 2])).data), values(0, FETCHED))
            assert_same((await b.recv()).data, np.arange(3))
            await asyncio.gather(*sends)
            if was_done:
                break

    pair(test, cuda_ipc=ipc, **PARTS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_message_is_put_back_from_the_gpu_once_its_sender_has_gone(layout):
    async def test(a, b):
        source, target = placed("gpu-gpu", values(0, FETCHED), laid_out(np.zeros(FETCHED), layout))
        receiving = b.recv(target)
        await a.send(source, 1)
        await cancel(receiving)
        assert_same((await b.recv()).data, values(0, FETCHED))

    pair(test, **PARTS)


@pytest.mark.overlap
def test_a_recv_cancelled_in_mid_transfer_frees_the_senders_room():
    async def test(a, b):
        source, target = buffers("gpu-gpu")
        workspace, everything = a._member.gpu_runtime.gpus[0].workspace, np.empty(2**21, np.uint8)
        with holding(*own_streams(b, 1)):
            sending, receiving = a.send(source, 1), asyncio.create_task(b.recv(target))
            await until_device_has_work(b)
            assert workspace.take(everything) is None
            receiving.cancel()
            await until(lambda: workspace.take(everything) is not None)
            await stays_pending(sending, receiving)
        await asyncio.wait([receiving])
        await asyncio.gather(sending, b.recv(target))
        assert_same(to_host(target), values(0, FETCHED))

    pair(test, **PARTS)


@SIDES
def test_a_send_cancelled_at_any_moment_arrives_whole_or_not_at_all(sides):
    async def test(a, b):
        for wait in itertools.count():
            source, target = buffers(sides, wait)
            sending, receiving = a.send(source, 1), b.recv(target)
            await turns(wait * wait)
            was_done = not sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)
            await a.send(np.arange(3), 1)
            try:
                await receiving
                assert_same(to_host(target), values(wait, FETCHED))
            except aiocoll.AbortedError as error:
                assert (error.rank, was_done) == (0, False)
            assert_same((await b.recv()).data, np.arange(3))
            if was_done:
                break

    pair(test, **PARTS)


def test_a_send_cancelled_before_its_recv_is_withdrawn():
    async def test(a, b):
        with pytest.raises(TimeoutError, match="it waited for rank 1"):
            await a.send(buffers("gpu-gpu")[0], 1, timeout=0.01)
        await a.send(np.arange(3), 1)
        assert_same((await b.recv()).data, np.arange(3))

    pair(test)


@SIDES
def test_a_buffer_that_does_not_fit_fails_both_ends(sides):
    async def test(a, b):
        source, target = placed(sides, values(0, FETCHED), np.zeros(FETCHED[::-1]))
        for error in await asyncio.gather(a.send(source, 1), b.recv(target), return_exceptions=True):
            assert isinstance(error, aiocoll.MismatchError)

    pair(test)


@pytest.mark.parametrize(("sides", "failing"), [("gpu-host", 0), ("host-gpu", 1), ("gpu-gpu", 1)])
@pytest.mark.overlap
def test_a_failed_gpu_fails_both_ends(knobs, sides, failing):
    async def test(*contexts):
        source, target = buffers(sides)
        with holding(*own_streams(contexts[failing], failing)):
            calls = contexts[0].send(source, 1, timeout=PATIENCE), contexts[1].recv(target, timeout=PATIENCE)
            await until_device_has_work(contexts[failing])
            knobs.error[failing] = 700
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(errors[failing], aiocoll.DeviceError)
        assert isinstance(errors[1 - failing], aiocoll.AbortedError)

    pair(test, **PARTS)


@SIDES
@pytest.mark.parametrize("transport", ["inproc", "tcp"])
def test_both_ends_may_close_at_once(sides, transport):
    async def rank(ctx):
        buf = buffers(sides)[ctx.rank]
        if ctx.rank:
            await ctx.recv(buf)
            ctx.abort()
        else:
            await asyncio.gather(ctx.send(buf, 1), ctx.close())
        assert_same(to_host(buf), values(0, FETCHED))

    run(rank, 2, transport=transport)


def test_closing_refuses_what_it_was_fetching():
    async def test(a, b):
        stream, bufs = new_stream(), [to_gpu(np.zeros(FETCHED)) for _ in range(4)]
        with holding(stream):
            sends = a.send(bufs[0], 1), b.send(bufs[1], 0)
            receives = a.recv(bufs[2], stream=stream), b.recv(bufs[3], stream=stream)
            await stays_pending(*sends, *receives)
            await asyncio.wait_for(asyncio.gather(a.close(), b.close()), PATIENCE)
        errors = await asyncio.gather(*sends, *receives, return_exceptions=True)
        assert list(map(type, errors)) == [aiocoll.PeerLostError] * 2 + [aiocoll.ClosedError] * 2

    pair(test, close_timeout=60)


@SIDES
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("ending", [testing.kill, aiocoll.Context.abort])
@pytest.mark.overlap
def test_a_peer_that_goes_in_mid_transfer(sides, victim, ending):
    async def test(*contexts):
        source, target = buffers(sides)
        on_gpu = int(isinstance(target, cupy.ndarray))
        with holding(*own_streams(contexts[on_gpu], on_gpu)):
            calls = contexts[0].send(source, 1), contexts[1].recv(target)
            await until_device_has_work(contexts[on_gpu])
            ending(contexts[victim])
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(errors[1 - victim], aiocoll.PeerLostError)
        assert errors[1 - victim].ranks == [victim]

    pair(test, **PARTS)


@pytest.mark.parametrize("transport", ["inproc", "shm", "tcp"])
def test_receives_from_anyone_cancelled_at_random_lose_nothing_and_leave_nothing(transport):
    count = 6

    async def rank(ctx):
        random = np.random.default_rng(ctx.rank)

        def somewhere(array):
            return to_gpu(array, ctx.rank) if random.random() < 0.7 else array

        outgoing = [somewhere(values(ctx.rank + 3 * index, FETCHED)) for index in range(count)]
        sends, taken = [ctx.send(buf, index % 3) for index, buf in enumerate(outgoing)], [0, 0, 0]
        buffers = list(map(weakref.ref, outgoing))
        while sum(taken) < count:
            buffers.append(weakref.ref(buf := somewhere(np.zeros(FETCHED))))
            receiving = ctx.recv(buf)
            if random.random() < 0.6:
                await turns(random.integers(80))
                await cancel(receiving)
                continue
            src = (await receiving).src
            assert_same(to_host(buf), values(src + 3 * (ctx.rank + 3 * taken[src]), FETCHED))
            taken[src] += 1
        await asyncio.gather(*sends)
        await ctx.barrier()
        assert not any(tag.startswith(MESSAGE) for tag in ctx._comm.lanes())
        assert not any(channel.unmatched for channel in ctx._comm.channels)
        return buffers

    buffers = run(rank, 3, transport=transport, **PARTS)
    gc.collect()
    assert not [ref for refs in buffers for ref in refs if ref() is not None]
