"""Cancelling at every stage: the buffer is free when the call ends, and the link lives."""

import asyncio

import numpy as np
import pytest

from aiocoll import AbortedError
from support.links import (
    MAX_EAGER,
    POISON,
    KiB,
    check_books,
    check_delivery,
    on_every_link,
    pattern,
    settle,
    turns,
)

EAGER_OR_OFFERED = pytest.mark.parametrize("nbytes", [300 * KiB + 1, MAX_EAGER + 1], ids=["eager", "offered"])


def stages(ctx):
    """Ever more turns of the loop, in each of which the reactor makes a single round."""
    ctx._comm.reactor.slice_ns = 0
    count = 0
    while True:
        yield count
        count += 1 + count * (count > 3)


async def cancel_after(count, operation):
    """Cancel on every turn from `count` on. Returns whether that came in time."""
    task = asyncio.ensure_future(operation)
    await turns(count)
    while not task.done():
        task.cancel()
        await turns(1)
    if not task.cancelled():
        task.result()
    return task.cancelled()


@EAGER_OR_OFFERED
@on_every_link
async def test_a_cancelled_send_reads_its_buffer_no_more(a, b, nbytes):
    for count in stages(a):
        data, landing = pattern(nbytes), np.zeros(nbytes, np.uint8)
        receiving = b.recv(landing, 0)
        cancelled = await cancel_after(count, a.send(data, 1))
        data[:] = POISON
        await settle(a, b)
        try:
            await receiving
        except AbortedError:
            assert cancelled
            assert POISON not in landing
        else:
            assert np.array_equal(landing, pattern(nbytes))
        await check_books(a, b)
        if not cancelled:
            break


@EAGER_OR_OFFERED
@on_every_link
async def test_a_cancelled_recv_writes_no_more_and_loses_no_message(a, b, nbytes):
    data = pattern(nbytes)
    for count in stages(a):
        landing = np.zeros(nbytes, np.uint8)
        receiving = b.recv(landing, 0)
        sends = [a.send(data, 1), a.send(pattern(5), 1)]
        cancelled = await cancel_after(count, receiving)
        received = landing.copy()
        landing[:] = POISON
        if cancelled:
            await turns(count % 3)
            received = (await b.recv(src=0)).data
        assert np.array_equal(received, data)
        assert np.array_equal((await b.recv(src=0)).data, pattern(5))
        await asyncio.gather(*sends)
        assert (landing == POISON).all()
        if not cancelled:
            break


@on_every_link
async def test_a_recv_that_has_its_message_can_still_be_cancelled(a, b):
    receiving = b.recv(src=0)
    await a.send(pattern(100), 1)
    await settle(a, b)
    assert receiving.done()
    assert await cancel_after(0, receiving)
    assert np.array_equal((await b.recv(src=0)).data, pattern(100))


@on_every_link
async def test_a_cancelled_reduction_leaves_both_buffers_alone(a, b):
    for count in stages(a):
        buffers = [pattern(600 * KiB, rank) // 4 for rank in (0, 1)]
        first, second = (ctx.allreduce(buffers[ctx.rank]) for ctx in (a, b))
        cancelled = await cancel_after(count, first)
        buffers[0][:] = POISON
        (outcome,) = await asyncio.gather(second, return_exceptions=True)
        assert outcome is buffers[1] or (cancelled and isinstance(outcome, AbortedError))
        assert buffers[1].max() < 128
        buffers[1][:] = POISON
        await check_books(a, b)
        assert all((buffer == POISON).all() for buffer in buffers)
        if not cancelled:
            break


@on_every_link
async def test_sends_that_nobody_receives_are_withdrawn(a, b):
    a._comm.reactor.slice_ns = 0
    offers = [a.send(pattern(MAX_EAGER + 1), 1) for _ in range(3)]
    await settle(a, b)
    for offer in offers:
        assert await cancel_after(0, offer)
    await settle(a, b)
    await check_delivery(a, b, 10)
