"""A broken connection is not a death: on the simulated network, and on real sockets that are reset."""

import asyncio
import random

import numpy as np
import pytest

import aiocoll
from aiocoll.testing import Network, kill
from support.groups import LARGE, Setup, assert_same, assert_usable, persist, values
from support.net import make_tls
from support.sabotage import Saboteur


async def outcome_of(recv):
    try:
        return (await recv).data
    except aiocoll.DataLostError as error:
        return error


@pytest.mark.parametrize("size", [2, 3, 5])
def test_a_collective_that_lost_data_fails_and_its_retry_succeeds(size):
    network = Network(latency="1ms")

    async def main(ctx):
        await ctx.barrier()
        if ctx.rank == 0:
            asyncio.get_running_loop().call_later(0.0015, network.reset, 0, 1)
        errors = await persist(ctx, LARGE)
        async with await ctx.shrink() as same:
            assert same.size == size
        return errors

    for (error,) in network.run(main, size):
        assert isinstance(error, aiocoll.DataLostError)
        assert error.rank in (0, 1)
        assert "connection broke and was replaced; call agree, and try again" in str(error)


def test_calls_that_had_no_data_on_the_way_notice_nothing():
    network = Network(latency="1ms")

    async def main(ctx):
        for _ in range(10):
            barrier, agreement = ctx.barrier(), ctx.agree(tag=1)
            await asyncio.sleep(0.0005 + 0.0003 * ctx.rank)
            network.reset()
            await barrier
            assert await agreement
        await asyncio.sleep(1)
        await assert_usable(ctx)

    network.run(main, 4)


@pytest.mark.parametrize("into", [True, False], ids=["into a buffer", "allocating"])
@pytest.mark.parametrize("posted", [True, False], ids=["posted", "held"])
def test_a_lost_message_is_an_error_in_its_place(posted, into):
    network, lengths = Network(latency="1ms"), [5, 7, 0, 100_000, 3]

    async def main(ctx):
        await ctx.barrier()
        if ctx.rank == 0:
            for index, length in enumerate(lengths):
                if index in (1, 4):
                    await asyncio.sleep(0.1)
                await ctx.send(values(index, length), 1)
                if index == 3:
                    network.reset()
            return await ctx.barrier()
        await asyncio.sleep(0 if posted else 1)
        got = [await outcome_of(ctx.recv(np.empty(length) if into else None)) for length in lengths]
        with pytest.raises(TimeoutError):
            await ctx.recv(timeout=1)
        await ctx.barrier()
        return got

    first, small, empty, large, last = network.run(main, 2)[1]
    for index, data in (0, first), (2, empty), (4, last):
        assert_same(data, values(index, lengths[index]))
    assert [(type(error), error.rank) for error in (small, large)] == [(aiocoll.DataLostError, 0)] * 2


def test_a_cancelled_recv_leaves_the_loss_for_the_next():
    network = Network(latency="1ms")

    async def main(ctx):
        await ctx.barrier()
        if ctx.rank == 0:
            await ctx.send(np.arange(3), 1)
            network.reset()
            await asyncio.sleep(0.1)
            await ctx.send(np.arange(4), 1)
        else:
            unseen = ctx.recv()
            await asyncio.sleep(1)
            with pytest.raises(asyncio.CancelledError):
                unseen.throw(asyncio.CancelledError())
            seen = ctx.recv()
            assert isinstance(await outcome_of(seen), aiocoll.DataLostError)
            seen.close()
            assert_same(await outcome_of(ctx.recv()), np.arange(4))
        await ctx.barrier()

    network.run(main, 2)


def test_a_sendrecv_whose_message_is_lost_still_sends_its_own():
    network = Network(latency="1ms")

    async def main(ctx):
        await ctx.barrier()
        if ctx.rank == 0:
            await ctx.send(np.arange(3), 1)
            network.reset()
            await asyncio.sleep(1)
            assert_same((await ctx.recv()).data, values(1, LARGE))
        else:
            with pytest.raises(aiocoll.DataLostError):
                await ctx.sendrecv(values(1, LARGE), 0, None, 0)

    network.run(main, 2)


def test_what_was_sent_before_a_close_is_accounted_for():
    network = Network(latency="1ms")

    async def main(ctx):
        await ctx.barrier()
        if ctx.rank == 0:
            await ctx.send(np.arange(3), 1)
            await ctx.send(np.arange(0), 1)
            network.reset()
            await ctx.close()
            return
        assert isinstance(await outcome_of(ctx.recv()), aiocoll.DataLostError)
        assert len(await outcome_of(ctx.recv())) == 0
        with pytest.raises(aiocoll.PeerLostError, match="closed its context"):
            await ctx.recv(src=0)

    network.run(main, 2)


def test_tags_are_still_forgotten_after_resets_in_the_middle_of_sweeps():
    network = Network(seed=1)

    async def main(ctx):
        for tag in range(1, 4):
            await ctx.barrier(tag=tag)
            ctx._comm.sweep_due()
            for _ in range(10):
                await asyncio.sleep(0.001)
                network.reset(ctx.rank)
            await asyncio.sleep(1)
        return ctx._comm.epoch

    assert network.run(main, 3) == [3] * 3


def test_a_refused_redial_is_a_death_at_once():
    network = Network(latency="1ms")

    async def main(ctx):
        await ctx.barrier()
        if ctx.rank == 1:
            network.reset()
            kill(ctx)
            return
        with pytest.raises(aiocoll.PeerLostError, match="rank 1 is lost: its connection was reset"):
            await ctx.barrier()
        assert network.elapsed < 0.02

    network.run(main, 2)


def test_a_redial_waits_for_the_network_up_to_the_timeout():
    def run(outage):
        network = Network()

        async def main(ctx):
            await ctx.barrier()
            if ctx.rank == 0:
                network.reset()
                network.partition(0)
                asyncio.get_running_loop().call_later(outage, network.heal)
            await ctx.barrier()
            await ctx.barrier()

        return network.run(main, 2, liveness_timeout=5, return_exceptions=True), network.elapsed

    assert run(4.9) == ([None, None], pytest.approx(4.9, abs=0.01))
    errors, elapsed = run(60)
    assert all(isinstance(error, aiocoll.PeerLostError) for error in errors)
    assert elapsed == pytest.approx(5, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["plain", "streams", "tls"])
def test_messages_on_real_sockets_come_once_or_fail_in_their_place(options, tmp_path):
    """Resets cut frames of every kind at any byte, both ways at once."""
    rng, count = random.Random(options), 400
    lengths = [rng.choice([0, 3, 3, 3, 5000, 30_000, 300_000]) for _ in range(count)]
    options = {"plain": {}, "streams": {"tcp_streams": 3}, "tls": {"tls": make_tls(tmp_path)}}[options]

    async def send_all(ctx):
        for index, length in enumerate(lengths):
            await ctx.send(np.full(length, index), 1 - ctx.rank)
            if index % 40 == 20:
                saboteur.reset(8, rng)

    async def main(ctx):
        sending, lost = asyncio.create_task(send_all(ctx)), 0
        for index, length in enumerate(lengths):
            got = await outcome_of(ctx.recv(np.empty(length, int) if index % 2 else None))
            if isinstance(got, Exception):
                lost += 1
            else:
                assert_same(got, np.full(length, index))
        await sending
        await persist(ctx, LARGE)
        return lost

    with Saboteur() as saboteur:
        assert 0 < sum(Setup("tcp", "uvloop")(main, 2, **options)) < 2 * count
