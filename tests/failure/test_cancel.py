"""A call that is cancelled or times out frees its buffers, fails its peers, and leaves the context usable."""

import asyncio
import contextlib
import logging
import math
import random

import numpy as np
import pytest

import aiocoll
from aiocoll.testing import Network
from aiocoll_transports.protocol.faults import watch
from support.clock import count_time_in_turns
from support.groups import (
    LARGE,
    assert_same,
    assert_usable,
    between_processes,
    on_every_link,
    total,
    values,
)


async def by_its_method(operation):
    assert operation.cancel()


async def by_a_task_that_never_ran(operation):
    task = asyncio.create_task(operation)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def by_closing(operation):
    operation.close()


async def by_wait_for(operation):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(operation, 0.01)


async def by_asyncio_timeout(operation):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await operation


@on_every_link
@pytest.mark.parametrize("count", [4, LARGE])
def test_peers_that_wait_now_or_later_are_aborted(run, count):
    async def rank(ctx):
        for cancel in by_its_method, by_a_task_that_never_ran, by_closing, by_wait_for, by_asyncio_timeout:
            if ctx.rank == 3:
                await ctx.recv(src=1)
            operation = ctx.allreduce(values(ctx.rank, count))
            if ctx.rank == 1:
                await cancel(operation)
                await ctx.send(0, 3)
            else:
                with pytest.raises(aiocoll.AbortedError, match="rank 1 cancelled it") as caught:
                    await operation
                assert caught.value.rank == 1
            await assert_usable(ctx)

    run(rank, 5)


async def cancel_in_mid_transfer(ctx):
    dice, mine, expected = random.Random(0), values(ctx.rank, 4 * LARGE), total(ctx.size, 4 * LARGE)
    cancelled = 0
    for attempt in range(6):
        buf, out, turns = mine.copy(), np.empty_like(mine), dice.randrange(8)
        operation = ctx.allreduce(buf, out=out)
        if ctx.rank == attempt % ctx.size:
            for _ in range(turns):
                await asyncio.sleep(0)
            cancelled += operation.cancel()
        with contextlib.suppress(asyncio.CancelledError, aiocoll.AbortedError):
            assert np.array_equal(await operation, expected)
        assert np.array_equal(buf, mine)
        buf[:] = out[:] = -1
        await assert_usable(ctx)
        assert (out == -1).all()
    return cancelled


@on_every_link
def test_buffers_are_free_after_a_cancel_in_mid_transfer(run):
    assert sum(run(cancel_in_mid_transfer, 3))


async def cancel_receives(ctx):
    counts = [3, 20_000, LARGE] * 3
    if ctx.rank == 0:
        for number, count in enumerate(counts):
            await ctx.send(values(number, count), 1)
    elif ctx.rank == 1:
        for number, count in enumerate(counts):
            for turns in range(number % 5):
                buf = np.empty(count)
                task = asyncio.create_task(ctx.recv(buf if number % 2 else None, 0))
                for _ in range(turns):
                    await asyncio.sleep(0)
                if not task.cancel():
                    message = task.result()
                    break
                await asyncio.wait([task])
                buf[:] = -1
            else:
                message = await ctx.recv(src=0, timeout=20)
            assert np.array_equal(message.data, values(number, count))
    await ctx.barrier()


@on_every_link
def test_a_cancelled_recv_loses_no_message(run):
    run(cancel_receives, 2)


@between_processes
def test_cancelling_in_real_processes(transport):
    async def rank(ctx):
        await cancel_receives(ctx)
        return await cancel_in_mid_transfer(ctx)

    assert sum(aiocoll.spawn(rank, 3, transport=transport, timeout=20))


async def test_a_message_that_came_but_lost_to_the_cancel_is_put_back():
    async with aiocoll.local_group(2) as (sender, receiver):
        operation = receiver.recv(src=0)
        task = asyncio.create_task(operation)
        await asyncio.sleep(0)
        sends = [sender.send(np.arange(n), 1) for n in (3, 4)]
        assert task.cancel()
        await asyncio.wait([task])
        assert [len((await receiver.recv(timeout=20)).data) for _ in sends] == [3, 4]
        await asyncio.gather(*sends)


async def test_a_message_whose_recv_was_seen_to_be_done_is_not_put_back():
    async with aiocoll.local_group(2) as (sender, receiver):
        buf = np.zeros(1, int)
        await asyncio.gather(sender.send(np.array([1]), 1), sender.send(np.array([2]), 1))
        operation = receiver.recv(buf)
        assert operation.done()
        buf[0] = -1
        operation.close()
        assert (await receiver.recv()).data == 2


@on_every_link
def test_messages_time_out_and_a_send_that_did_is_withdrawn(run):
    async def rank(ctx):
        if ctx.rank == 0:
            for call in lambda **kw: ctx.send(np.zeros(LARGE), 1, **kw), ctx.recv:
                with pytest.raises(aiocoll.CollectiveTimeoutError, match="waited for rank 1") as caught:
                    await call(timeout=0.01)
                assert caught.value.missing == [1]
            await ctx.send(np.arange(3), 1)
        await ctx.barrier()
        if ctx.rank == 1:
            assert_same((await ctx.recv()).data, np.arange(3))

    run(rank, 2)


@on_every_link
def test_missing_names_who_never_called_and_not_who_waited_for_them(run):
    async def rank(ctx):
        count_time_in_turns()
        await asyncio.gather(*(ctx.sendrecv(0, peer, src=peer) for peer in range(ctx.size)))
        await ctx.barrier()
        if ctx.rank in (2, 5):
            await ctx.recv(src=0)
            with pytest.raises(aiocoll.AbortedError, match="timed out"):
                await ctx.allreduce(np.zeros(8), algorithm="ring_chunked")
        else:
            with pytest.raises(aiocoll.CollectiveTimeoutError, match="ranks 2, 5 did not") as caught:
                await ctx.allreduce(np.zeros(8), algorithm="ring_chunked", timeout=0.2)
            assert caught.value.missing == [2, 5]
            if ctx.rank == 0:
                await asyncio.gather(ctx.send(0, 2), ctx.send(0, 5))
        await assert_usable(ctx)

    run(rank, 6)


async def test_only_collectives_have_the_contexts_timeout():
    count_time_in_turns()
    async with aiocoll.local_group(2, timeout=0.02) as (early, late):
        patient = [early.recv(), early.barrier(tag="patient", timeout=math.inf)]
        with pytest.raises(TimeoutError, match=r"barrier #0 timed out after 0.02 s: rank 1 did not"):
            await early.barrier()
        await asyncio.gather(*patient, late.send(0, 0), late.barrier(tag="patient", timeout=20))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_data_that_came_while_the_loop_was_blocked_beats_the_deadline(transport):
    async with aiocoll.local_group(2, transport=transport) as (sender, receiver):
        clock = count_time_in_turns()
        # In a task that is asleep by then: a fresh await would poll the link before any timer ran.
        operation = asyncio.create_task(receiver.recv(src=0, timeout=0.1))
        await asyncio.sleep(0.002)
        sent = sender.send(7, 1)
        clock.skip(0.15)
        assert (await operation).data == 7
        await sent


async def test_a_long_wait_logs_one_line_that_says_who_is_missing(monkeypatch, caplog):
    count_time_in_turns()
    monkeypatch.setattr(watch, "LOG_AFTER", 0.1)
    async with aiocoll.local_group(3) as (first, second, late):
        waiting = [first.barrier(), second.barrier()]
        await asyncio.sleep(0.35)
        await asyncio.gather(*waiting, late.barrier())
    assert sorted(caplog.messages) == [
        f"rank {rank} has waited 0.1 s in barrier #0: rank 2 did not make the call, or did not answer"
        for rank in (0, 1)
    ]


async def test_a_rank_whose_own_loop_was_blocked_does_not_blame_the_others(monkeypatch, caplog):
    monkeypatch.setattr(watch, "LOG_AFTER", 0.1)
    async with aiocoll.local_group(3, transport="tcp") as (first, second, late):
        clock = count_time_in_turns()
        waiting = [first.barrier(), second.barrier()]
        await asyncio.sleep(0.002)
        clock.skip(0.15)
        while len(caplog.messages) < 2:
            await asyncio.sleep(0.01)
        await asyncio.gather(*waiting, late.barrier())
    assert all(": rank 2 did not" in message for message in caplog.messages)


def test_logging_is_silent_until_the_program_sets_it_up(capfd):
    async def rank(ctx):
        count_time_in_turns()
        watch.LOG_AFTER = 0.01
        async with aiocoll.local_group(2) as (early, _):
            for _ in range(2):
                with contextlib.suppress(TimeoutError):
                    await early.barrier(timeout=0.2)
                logging.basicConfig()

    aiocoll.spawn(rank, 1)
    (line,) = capfd.readouterr().err.splitlines()
    assert "rank 0 has waited 0.01 s in barrier #1: rank 1" in line


def test_a_rank_that_did_its_part_and_closed_is_not_missing():
    async def rank(ctx):
        if ctx.rank == 0:
            with pytest.raises(aiocoll.CollectiveTimeoutError) as caught:
                await ctx.gather(1, timeout=1)
            return caught.value.missing
        await (ctx.gather(1) if ctx.rank == 1 else asyncio.sleep(5))
        return await ctx.close()

    assert Network().run(rank, 3)[0] == [2]
