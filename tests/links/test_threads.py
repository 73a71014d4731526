"""The loop, the progress thread and blocking callers at one engine. `make test-threads` finds their races."""

import asyncio
import contextlib
import threading
import time

import numpy as np
import pytest

from aiocoll import AbortedError, AiocollError
from support.blocking import group, on_each
from support.links import LINKS, POISON, KiB, MiB, channel_of, check_books, check_delivery, pattern, settle

# Those that the thread can drive.
ON_PLAIN_LINKS = pytest.mark.parametrize("link", ["shm", "lending", "tcp", "tiny", "striped"])


@contextlib.asynccontextmanager
async def linked(link):
    async with LINKS[link](progress="auto") as (a, b):
        await check_delivery(a, b, 1)
        yield a, b


def block_until(condition):
    """The loop does not turn meanwhile, so whatever happens is the thread's doing."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the thread has not taken over"
        time.sleep(0)


def hand_to_the_thread(a, b):
    """Returns the buffers and calls of a transfer that the thread has begun, and may have finished."""
    data, landing = pattern(4 * MiB), np.zeros(4 * MiB, np.uint8)
    calls = a.send(data, 1), b.recv(landing, 0)
    block_until(lambda: landing[0])
    return data, landing, *calls


@ON_PLAIN_LINKS
async def test_the_loop_makes_calls_while_the_thread_moves_others(link):
    async with linked(link) as (a, b):
        for _ in range(3):
            data, landing, *calls = hand_to_the_thread(a, b)
            sums = [np.full(count, 1 + ctx.rank) for count in (1, 300, 40_000) for ctx in (a, b)]
            calls += [ctx.allreduce(buffer) for ctx, buffer in zip([a, b] * 3, sums, strict=True)]
            block_until(lambda: landing[-1])  # noqa: B023
            await asyncio.gather(*calls)
            assert np.array_equal(landing, data)
            assert all((buffer == 3).all() for buffer in sums)
        await check_books(a, b)


async def test_the_thread_takes_over_after_brisk_calls_and_after_a_pause():
    async with linked("shm") as (a, b):
        for pause in 0, 0.05:
            for _ in range(2000):
                calls = a.barrier(), b.barrier()
                for call in calls:
                    await call
            await asyncio.sleep(pause)
            data, landing, *calls = hand_to_the_thread(a, b)
            await asyncio.gather(*calls)
            assert np.array_equal(landing, data)


@ON_PLAIN_LINKS
async def test_the_thread_lets_go_of_a_cancelled_send(link):
    async with linked(link) as (a, b):
        data, landing, sending, receiving = hand_to_the_thread(a, b)
        sending.cancel()
        await asyncio.gather(sending, return_exceptions=True)
        data[:] = POISON
        with contextlib.suppress(AbortedError):
            await receiving
        assert POISON not in landing
        await check_books(a, b)


@ON_PLAIN_LINKS
async def test_the_thread_lets_go_of_a_cancelled_recv(link):
    async with linked(link) as (a, b):
        data, landing, sending, receiving = hand_to_the_thread(a, b)
        is_cancelled = receiving.cancel()
        await asyncio.gather(receiving, return_exceptions=True)
        received, landing[:] = landing.copy(), POISON
        assert np.array_equal((await b.recv(src=0)).data if is_cancelled else received, data)
        await sending
        await settle(a, b)
        assert (landing == POISON).all()


@ON_PLAIN_LINKS
@pytest.mark.parametrize("ending", ["cut", "abort"])
async def test_a_link_ends_under_the_thread(link, ending):
    async with linked(link) as (a, b):
        data, landing, *calls = hand_to_the_thread(a, b)
        channel_of(b).link.end("it was cut") if ending == "cut" else b.abort()
        sent, received = await asyncio.gather(*calls, return_exceptions=True)
        assert sent is None or isinstance(sent, AiocollError)
        assert isinstance(received, AiocollError) or np.array_equal(landing, data)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_blocking_callers_take_turns_with_the_thread_and_an_onlooker(transport):
    def work(job):
        ctx, tag = job
        for step, count in enumerate([1, 3 * KiB, 200 * KiB] * 4):
            buffer = np.full(count, 1 + ctx.rank, np.int32)
            if step % 2:
                ctx.allreduce(buffer, tag=tag)
            else:
                future = ctx.allreduce(buffer, tag=tag, wait=False)
                block_until(future.done)
                future.result()
            assert (buffer == 3).all()

    def look_on():
        while not is_over.wait(0.001):
            ranks[0].stats()
            ranks[1].describe()

    is_over = threading.Event()
    with group(2, transport=transport, progress="auto") as ranks:
        (onlooker := threading.Thread(target=look_on)).start()
        try:
            on_each(work, [(ctx, tag) for ctx in ranks for tag in range(3)])
        finally:
            is_over.set()
            onlooker.join()
