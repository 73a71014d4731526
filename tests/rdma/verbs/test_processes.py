"""Whole jobs over RDMA, each rank in a process of its own."""

import asyncio
import gc
import os
import pickle
import random
import resource
import runpy
import signal
import time
from unittest import mock

import numpy as np
import psutil
import pytest

import aiocoll
from aiocoll import algorithms
from aiocoll._buffers import shared
from aiocoll_transports.rdma import link as rdma_link
from aiocoll_transports.rdma.memory import Memory, registrations
from support.calls import CALLS, Case, check
from support.commands import ROOT
from support.groups import LARGE, assert_usable, total, values
from support.links import POISON, MiB, pattern
from support.net import until
from support.rdma import forked, grant_all, link_to, two_adapters

NOBODY = 65534


def counted(ctx, name):
    links = [link_to(ctx, peer) for peer in range(ctx.size) if peer != ctx.rank]
    return sum(getattr(link.counters(), name) for link in links if link is not None)


async def check_allreduce(ctx, nbytes, **keywords):
    ramp = np.arange(nbytes // 4, dtype=np.int32)
    result = await ctx.allreduce(ramp + ctx.rank, **keywords)
    result -= sum(range(ctx.size))
    ramp *= ctx.size
    assert np.array_equal(result, ramp)


def test_every_call_and_algorithm():
    cases = [
        Case(call, algorithm, shape=(7, 3), root=1)
        for call, collective in CALLS.items()
        for algorithm in algorithms.names(collective)
    ]
    large = ["reduce", "scan", "reduce_scatter", "broadcast", "allgather", "gather", "scatter", "alltoall"]
    cases += [Case(call, dtype="int64", shape=(140_001,), root=2) for call in large]

    async def rank(ctx):
        await check(ctx, *cases)
        assert counted(ctx, "bytes_written") > 0
        return {ctx.transport_to((ctx.rank + step) % ctx.size) for step in (1, 2)}

    assert forked(rank, 3) == [{"rdma"}] * 3


# Beyond 20 MiB a buffer is registered in several blocks, and 3 ranks cut it across their bounds.
@pytest.mark.parametrize(("size", "large"), [(2, 10 * MiB), (3, 22 * MiB), (4, 8 * MiB)])
def test_ring_and_rabenseifner(size, large):
    async def rank(ctx):
        for algorithm in "ring_chunked", "rabenseifner":
            for nbytes in 4, 100_004, large:
                await check_allreduce(ctx, nbytes, algorithm=algorithm)
        assert counted(ctx, "bytes_staged") > 0
        assert counted(ctx, "bytes_landed") > 0
        assert counted(ctx, "bytes_copied") < MiB
        await check_allreduce(ctx, 2 * MiB, algorithm="ring")

    forked(rank, size)


def test_concurrent_contexts_and_more_messages_than_targets():
    async def rank(ctx):
        contexts = [ctx, await ctx.split(0), await ctx.split(0, -ctx.rank)]
        await asyncio.gather(
            *(check_allreduce(each, 3 * MiB, tag=tag) for each in contexts for tag in (0, 1))
        )
        sent = [pattern(MiB + 1, seed) for seed in range(18)]
        if ctx.rank == 0:
            await asyncio.gather(*(ctx.send(data, 1) for data in sent))
        else:
            messages = await asyncio.gather(*(ctx.recv(src=0) for _ in sent))
            assert all(np.array_equal(got.data, data) for got, data in zip(messages, sent, strict=True))
        await ctx.barrier()
        for each in contexts[1:]:
            await each.close()

    forked(rank, 2)


def test_two_adapters_share_the_writes():
    async def rank(ctx):
        rails = link_to(ctx, 1 - ctx.rank).rails
        before = rails[1].posted
        await check_allreduce(ctx, 16 * MiB, algorithm="ring_chunked")
        await ctx.barrier()
        # Half of a rank's 16 writes, as many receives, and two requests for each 4 MiB granted.
        assert rails[1].posted - before == 8 + 8 + 2 * 2
        return [str(rail.port) for rail in rails]

    assert forked(rank, 2, rdma_device=two_adapters()) == [two_adapters()] * 2


def test_a_mismatch_and_a_cancellation_leave_the_context_usable():
    async def rank(ctx):
        with pytest.raises(aiocoll.MismatchError):
            await ctx.allreduce(np.zeros(LARGE + (ctx.rank == 1)))
        await assert_usable(ctx)

        buf = np.ones(24 * MiB, np.uint8)
        before = counted(ctx, "bytes_written")
        call = asyncio.ensure_future(ctx.allreduce(buf, algorithm="ring_chunked"))
        while ctx.rank == 0 and counted(ctx, "bytes_written") == before:
            await asyncio.sleep(0)
        if ctx.rank == 0:
            call.cancel()
        with pytest.raises(aiocoll.AbortedError if ctx.rank else asyncio.CancelledError):
            await call
        buf[:] = POISON
        await check_allreduce(ctx, 4 * MiB)
        assert buf.min() == POISON

    forked(rank, 3)


def test_receives_that_are_cancelled_again_and_again_on_two_adapters():
    stream = np.tile(pattern(3 * MiB + 7), 3)
    messages = [stream[5:200_000], stream[1:], stream[7 : MiB + 8], stream[3 : 4 * MiB + 6]]

    async def rank(ctx):
        peer, chance, given_back = 1 - ctx.rank, random.Random(ctx.rank), []

        async def receive_all(tag):
            for expected in messages:
                for patience in chance.expovariate(100), chance.expovariate(20), None:
                    given_back.append(landing := np.zeros_like(expected))
                    try:
                        await asyncio.wait_for(ctx.recv(landing, peer, tag=tag), patience)
                        assert np.array_equal(landing, expected)
                        break
                    except TimeoutError:
                        assert patience is not None
                    finally:
                        landing[:] = POISON

        sends = [ctx.send(message, peer, tag=tag) for tag in (0, 1) for message in messages]
        await asyncio.gather(receive_all(0), receive_all(1), *sends)
        await ctx.barrier()
        assert all(landing.min() == POISON for landing in given_back)
        return len(given_back) - 2 * len(messages)

    assert sum(forked(rank, 2, rdma_device=two_adapters())) > 0, "nothing was cancelled"


def test_a_killed_rank_is_noticed_by_those_that_only_receive_and_they_shrink():
    async def rank(ctx):
        await ctx.alltoall(np.zeros(ctx.size))
        if ctx.rank == 2:
            for peer in 0, 1, 3:
                await ctx.send(np.array(time.monotonic()), peer)
            for peer in 0, 1, 3:
                await ctx.recv(src=peer)
            os.kill(os.getpid(), signal.SIGKILL)
        last_word = (await ctx.recv(src=2)).data
        receiving = ctx.recv(np.empty(LARGE), 2)
        await ctx.send(last_word, 2)
        with pytest.raises(aiocoll.PeerLostError) as caught:
            await receiving
        print(f"rank {ctx.rank} noticed within {time.monotonic() - last_word:.2f} s")
        assert "its connection closed" in str(caught.value)  # rather than an adapter's slow retries
        assert caught.value.ranks == [2]
        async with await ctx.shrink() as survivors:
            assert np.array_equal(await survivors.allreduce(values(survivors.rank, LARGE)), total(3, LARGE))

    forked(rank, 4, victim=2, liveness_timeout=3000)  # so no timeout can be what notices


def test_a_kill_in_mid_write():
    async def rank(ctx):
        call = ctx.broadcast(np.ones(32 * MiB, np.uint8), 1)
        if ctx.rank == 1:
            while not counted(ctx, "bytes_written"):
                await asyncio.sleep(0)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(aiocoll.PeerLostError):
            await call
        return registrations()

    assert forked(rank, 2, victim=1)[0] == 0


async def stopped(pid):
    process = psutil.Process(pid)
    await until(lambda: process.status() == psutil.STATUS_STOPPED)
    return process


def test_a_recv_is_cancelled_although_its_sender_is_stopped():
    data = pattern(5 * MiB)

    async def rank(ctx):
        pids = await ctx.allgather_object(os.getpid())
        if ctx.rank == 0:
            sending = ctx.send(data, 1)
            os.kill(os.getpid(), signal.SIGSTOP)
            await sending
            return
        sender, before = await stopped(pids[0]), registrations()
        landing = np.zeros_like(data)
        receiving = asyncio.ensure_future(ctx.recv(landing, 0))
        await until(lambda: len(link_to(ctx, 0).targets.all()) == 2)
        assert len(grant_all(ctx)) == 2
        receiving.cancel()
        with pytest.raises(asyncio.CancelledError):
            await receiving
        left = registrations()
        sender.resume()
        assert left == before
        assert np.array_equal((await ctx.recv(src=0)).data, data)
        assert not landing.any()

    forked(rank, 2, before=lambda: setattr(rdma_link, "REVOKE_PATIENCE", 0.1))


def test_a_sender_that_is_out_of_credit_sleeps():
    async def rank(ctx):
        pids = await ctx.allgather_object(os.getpid())
        if ctx.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
            assert [int((await ctx.recv(src=0)).data) for _ in range(50)] == list(range(50))
            return
        receiver = await stopped(pids[1])
        sends = [ctx.send(np.array(number), 1) for number in range(50)]
        await asyncio.sleep(0.1)
        try:
            # While the reactor is awake, each turn of the loop has a callback of its waiting.
            await until(lambda: not asyncio.get_running_loop()._ready)
            assert not sends[-1].done()
        finally:
            receiver.resume()
        await asyncio.gather(*sends)

    forked(rank, 2, run=asyncio.run)


def limited_to(nbytes):
    def drop_privileges():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (nbytes, nbytes))
        if os.getuid() == 0:
            os.setuid(NOBODY)

    return drop_privileges


@pytest.fixture
def _imported():
    """All that a job imports on use, since another user may not be able to read it."""

    async def job():
        async with aiocoll.local_group(2, transport="rdma") as contexts:
            await asyncio.gather(*(ctx.barrier() for ctx in contexts))

    aiocoll.run(job())


@pytest.mark.usefixtures("_imported")
def test_a_user_with_a_limit_of_8_mib():
    async def rank(ctx):
        assert os.getuid() != 0
        # The second makes a link while the first holds what it may.
        await asyncio.gather(
            check_allreduce(ctx, 10 * MiB, algorithm="ring_chunked"), ctx.alltoall(np.zeros(ctx.size), tag=1)
        )
        return counted(ctx, "bytes_copied")

    assert min(forked(rank, 4, before=limited_to(8 * MiB))) > 10 * MiB


@pytest.mark.usefixtures("_imported")
def test_a_limit_too_low_for_the_slots():
    with pytest.raises(AssertionError, match=r"TransportError: .*`ulimit -l` allows 64 KiB in all; raise"):
        forked(assert_usable, 2, before=limited_to(64 << 10))


def test_ten_thousand_messages_leave_nothing_behind():
    async def rank(ctx):
        small, large = np.zeros(64, np.uint8), np.zeros(MiB + 16, np.uint8)
        usage = []
        for _ in range(10):
            for buf in [small] * 999 + [large]:
                await (ctx.recv(buf, 0) if ctx.rank else ctx.send(buf, 1))
            await ctx.barrier()
            usage.append((psutil.Process().memory_info().rss, registrations()))
        return usage

    for usage in forked(rank, 2, before=gc.freeze):
        memory, registered = zip(*usage, strict=True)
        assert set(registered) == {1}
        assert np.median(np.diff(memory)) < 16_000  # a leak shows in every round, a growing heap in a few
        assert memory[-1] - memory[1] < 4 * MiB


def test_the_benchmark_finds_no_copy_unless_there_is_one(monkeypatch, capsys):
    def spawn(fn, size, nbytes, **options):
        return forked(lambda ctx: fn(ctx, nbytes), size, **options)

    monkeypatch.setattr(aiocoll, "spawn", spawn)
    main = runpy.run_path(str(ROOT / "benchmarks/rdma_counters.py"))["main"]
    main(["--size", "32M"], standalone_mode=False)
    assert "no payload byte was copied" in capsys.readouterr().out
    with (
        mock.patch.object(shared, "declare_lasting"),
        pytest.raises(SystemExit, match="1 registrations for ctx"),
    ):
        main(["--ranks", "2", "--size", "2M"], standalone_mode=False)
    with pytest.raises(SystemExit, match="payload was copied"):
        main(["--ranks", "2", "--size", "64K"], standalone_mode=False)


def test_a_forked_child_leaves_the_link_alone():
    async def rank(ctx):
        await check_allreduce(ctx, 3 * MiB)
        link, both = link_to(ctx, 1 - ctx.rank), np.full(2, ctx.rank, np.uint8)
        window = link.share(Memory(both.ctypes.data, 2))
        if not (child := os.fork()):
            del link, window
            gc.collect(1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        handles = await ctx.allgather_object(window.handle, codec=pickle)
        await link.put(window, 0, handles[1 - ctx.rank], 1, 1)
        await check_allreduce(ctx, 3 * MiB)
        assert list(both) == [ctx.rank, 1 - ctx.rank]

    forked(rank, 2)
