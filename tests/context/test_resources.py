"""What a long-lived program must not run out of."""

import asyncio
import gc
import logging
import random
import socket
import sys
import threading
import urllib.parse
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest

import aiocoll
from aiocoll.testing import run_ranks
from support.groups import (
    LARGE,
    LOOPS,
    PATIENCE,
    assert_usable,
    between_processes,
    on_every_link,
    run_strictly,
    values,
)


async def reuse_tags_in_racing_orders(ctx):
    """Enough calls for several renumberings, which find calls in flight, held messages and failures."""
    shared, own = random.Random(0), random.Random(ctx.rank + 1)
    straggler = ctx.allreduce(np.array([ctx.rank]), tag="straggler") if ctx.rank else None

    async def use(tag, calls):
        for number, cancels in calls:
            if own.random() < 0.3:
                await asyncio.sleep(0)
            operation = ctx.allreduce(np.array([number * (ctx.rank + 1)]), tag=tag)
            if cancels and ctx.rank == number % ctx.size and operation.cancel():
                continue
            try:
                assert await operation == number * ctx.size * (ctx.size + 1) // 2
            except aiocoll.AbortedError:
                assert cancels

    for _ in range(50):
        work = [
            (tag, [(shared.randrange(10**6), shared.random() < 0.02) for _ in range(shared.randrange(1, 9))])
            for tag in shared.sample(range(60), 20)
        ]
        own.shuffle(work)
        await asyncio.gather(*(use(*item) for item in work))
    assert await (straggler or ctx.allreduce(np.array([0]), tag="straggler")) == sum(range(ctx.size))
    assert ctx._comm.epoch >= 2


@on_every_link
def test_renumbering_keeps_results_right(run):
    run(reuse_tags_in_racing_orders, 3)


@pytest.mark.slow
@between_processes
def test_renumbering_in_real_processes(transport):
    aiocoll.spawn(reuse_tags_in_racing_orders, 3, transport=transport, timeout=PATIENCE)


def live_blocks():
    """Without Python's own caches of URLs and attribute names, which are bounded but slow to fill."""
    urllib.parse.clear_cache()
    (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
    gc.collect()
    gc.collect()  # the free-threaded build puts off freeing some of what the first has found
    return sys.getallocatedblocks()


@pytest.mark.parametrize("count", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
@pytest.mark.timeout(600)
async def test_fresh_tags_leave_memory_flat(count):
    async with aiocoll.local_group(2) as (first, second):

        async def use(numbers):
            buffers = np.zeros((2, 1))
            for number in numbers:
                tag = f"request {number}"
                for operation in (
                    first.allreduce(buffers[0], tag=tag),
                    second.allreduce(buffers[1], tag=tag),
                    *((first.send(0, 1, tag=tag), second.recv(tag=tag)) if number % 4 == 0 else ()),
                ):
                    await operation

        await use(range(-3000, 0))
        before = live_blocks()
        await use(range(count))
        # A tag that is kept takes six blocks; those since the last renumbering or two are.
        assert live_blocks() - before < 20_000


async def test_a_loop_that_is_never_idle_lets_go_of_closed_contexts():
    async with aiocoll.local_group(2) as busy:

        async def keep_busy(ctx):
            while await ctx.broadcast(np.array(not finished.is_set())):
                pass

        finished = asyncio.Event()
        working = asyncio.gather(*map(keep_busy, busy))
        async with aiocoll.local_group(2) as contexts:
            await asyncio.gather(*map(assert_usable, contexts))
            endpoint = weakref.ref(contexts[0]._member.endpoint)
        del contexts
        for _ in range(20):
            await asyncio.sleep(0)
        gc.collect()
        kept = endpoint()
        finished.set()
        await working
    assert kept is None


def holdings():
    blocks, process = live_blocks(), psutil.Process()
    return blocks, {
        "descriptors": process.num_fds(),
        "tasks": len(asyncio.all_tasks()),
        "threads": threading.active_count(),
        "shared mappings": Path("/proc/self/maps").read_text().count(" rw-s "),
    }


@pytest.mark.parametrize("cycles", [30, pytest.param(500, marks=pytest.mark.slow)])
@on_every_link
def test_connecting_and_closing_leaves_nothing_behind(run, cycles):
    async def rank(ctx):
        await assert_usable(ctx)
        if ctx.rank == 1:
            ctx.abort()

    async def main():
        for cycle in range(-10, cycles):
            if cycle == 0:
                blocks_before, before = holdings()
            await run_ranks(rank, 2, transport=run.transport)
        blocks_after, after = holdings()
        assert after == before
        assert blocks_after - blocks_before < 1000 + cycles

    run_strictly(main(), run.loop)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("ending", ["close", "abort", "neither"])
def test_an_embedded_store_frees_its_port_with_its_last_context(loop, ending):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()

    async def main(last_turns):
        joining = [aiocoll.connect(f"tcp://127.0.0.1:{address[1]}", rank=rank, size=2) for rank in range(2)]
        for ctx in await asyncio.gather(*joining):
            if ending == "close":
                await ctx.close()
            elif ending == "abort":
                ctx.abort()
        for _ in range(last_turns):
            await asyncio.sleep(0)

    for last_turns in range(4):
        run_strictly(main(last_turns), loop)
        socket.create_server(address).close()


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("transport", ["inproc", "shm", "tcp"])
def test_asyncios_debug_mode_has_nothing_to_say(transport, loop, caplog):
    async def rank(ctx):
        await ctx.allreduce(values(ctx.rank, LARGE))
        await asyncio.wait_for(ctx.sendrecv(0, (ctx.rank + 1) % 3), PATIENCE)
        ctx.recv().cancel()
        with pytest.raises(aiocoll.MismatchError):
            await ctx.allreduce(np.zeros(ctx.rank))

    async def main():
        asyncio.get_running_loop().slow_callback_duration = PATIENCE  # that would measure the machine
        await run_ranks(rank, 3, transport=transport)

    with caplog.at_level(logging.WARNING):
        run_strictly(main(), loop, debug=True)
    assert not caplog.messages
