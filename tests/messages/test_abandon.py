"""Requests that are given up leave nothing behind."""

import asyncio
import contextlib
import random

import numpy as np
import pytest

import aiocoll
from aiocoll.testing import Network, kill
from aiocoll_transports.protocol import numbering
from aiocoll_transports.protocol.matching import abandoned
from support.groups import LARGE, assert_same, assert_usable, values
from support.links import go_turn_by_turn, lengthy, on_every_link, pattern, settle, turns


def raises_abandoned(by):
    return pytest.raises(aiocoll.AbortedError, match=f"rank {by} abandoned this tag's messages")


@on_every_link
async def test_calls_fail_on_both_ranks_and_credit_comes_back(a, b):
    for request in range(1200):  # more than the window
        sending = a.send(pattern(4096), 1, tag=request)
        (a, b)[request % 2].abandon(1 - request % 2, request)
        with contextlib.suppress(aiocoll.AbortedError):
            await sending
    calls = [
        a.send(pattern(2 << 20), 1, tag="r"),
        a.recv(src=1, tag="r"),
        b.send(pattern(2 << 20), 0, tag="s"),
    ]
    other = b.recv(src=0, tag="other")
    for tag in "rs":
        a.abandon(1, tag)
    for call in calls:
        with raises_abandoned(0):
            await call
    await settle(a, b)
    for ctx in a, b:
        for late in ctx.send(pattern(1), 1 - ctx.rank, tag="r"), ctx.recv(src=1 - ctx.rank, tag="s"):
            with raises_abandoned(0):
                await late
    await a.send(pattern(9), 1, tag="other")
    assert_same((await other).data, pattern(9))


@pytest.mark.parametrize("by", [0, 1])
@on_every_link
async def test_a_message_under_way_is_stopped(a, b, by):
    go_turn_by_turn(a, b)
    data = np.tile(lengthy(a), 2)
    landing = np.zeros_like(data)
    calls = asyncio.gather(b.recv(landing, tag=5), a.send(data, 1, tag=5), return_exceptions=True)
    while not landing[0]:
        await turns(1)
    (a, b)[by].abandon(1 - by, 5)
    assert isinstance((await calls)[1 - by], aiocoll.AbortedError)


async def test_a_cancelled_send_and_abandon_free_its_receiver():
    async with aiocoll.local_group(2) as (a, b):
        with pytest.raises(TimeoutError):
            await a.send(np.zeros(8 << 20, np.uint8), 1, tag="kv", timeout=0.01)
        waiting = b.recv(src=0, tag="kv")
        a.abandon(1, "kv")
        with raises_abandoned(0):
            await waiting


async def test_other_peers_go_on_with_the_tag():
    async with aiocoll.local_group(3) as (a, b, c):
        await a.send(0, 1, tag=1)
        b.abandon(0, 1)
        b.abandon(1, 1)
        waiting = [b.recv(tag=aiocoll.ANY), b.recv(tag=1)]
        for _ in waiting:
            await c.send(2, 1, tag=1)
        assert [message.src for message in await asyncio.gather(*waiting)] == [2, 2]


def test_it_reaches_a_context_that_the_peer_has_yet_to_make_and_outlasts_a_death():
    async def main(ctx):
        async with await ctx.split(0) as group:
            if ctx.rank == 0:
                group.abandon(2, "t")
            await asyncio.sleep(1)
            if ctx.rank == 2:
                with raises_abandoned(0):
                    await group.recv(src=0, tag="t")
                kill(ctx)
                return
            await asyncio.sleep(1)
            group.abandon(2, "u")
            assert not group._comm.abandoned_tags._unanswered

    for seed in range(5):
        Network(seed=seed).run(main, 3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_many_requests_leave_a_bounded_record(seed, monkeypatch):
    monkeypatch.setattr(abandoned, "TAGS_KEPT", 50)
    network, rng = Network(seed=seed), random.Random(seed)
    quitters = [rng.choice([None, None, 0, 1]) for _ in range(600)]

    async def serve(ctx, tag):
        data, peer = values(tag, LARGE if tag % 50 == 0 else 9), 1 - ctx.rank
        call = ctx.recv(src=0, tag=tag) if ctx.rank else ctx.send(data, 1, tag=tag)
        if quitters[tag] == ctx.rank:
            await asyncio.sleep(rng.random() / 1000)
            ctx.abandon(peer, tag)
        with contextlib.suppress(*([] if quitters[tag] is None else [aiocoll.AbortedError])):
            if message := await call:
                assert_same(message.data, data)

    async def main(ctx):
        await asyncio.gather(*(serve(ctx, tag) for tag in range(len(quitters))))
        await asyncio.sleep(1)
        assert not ctx._comm.lanes()
        assert ctx.describe().endswith("remembers 50 abandoned tags")
        assert "holds" not in ctx.describe()

    network.run(main, 2)


async def test_describe_shows_what_is_held():
    async with aiocoll.local_group(2) as (a, b):
        for tag in ["kv"] * 3 + list(range(1, 10)):
            await a.send(np.zeros(512), 1, tag=tag)
        (lonely := a.allreduce(np.ones(2), tag="x")).cancel()
        await asyncio.gather(a.barrier(), b.barrier(), lonely, return_exceptions=True)
        lines = [line.strip() for line in b.describe().splitlines()]
    assert "holds 3 messages of 12,288 bytes from rank 0 with tag 'kv'" in lines
    assert lines[-2:] == [
        "and 3 messages of 8,208 bytes more",
        "has heard of 1 collective that it has not made",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "quitter"), [(2, 0), (5, 3)])
def test_collectives_that_only_one_rank_ever_made_are_forgotten(size, quitter, monkeypatch):
    monkeypatch.setattr(numbering, "ORPHANS_KEPT", 100)
    count = 1024 * (2 * size + 1)

    async def main(ctx):
        early = await ctx.broadcast(np.array(5), quitter, tag="ahead") if ctx.rank == quitter else None
        for tag in range(1, count) if ctx.rank == quitter else ():
            ctx.allreduce(np.ones(2), tag=tag).cancel()
            await asyncio.sleep(0.001)
        await asyncio.sleep(5)
        await ctx.barrier()
        assert max(len(ctx._comm.lanes()), len(ctx._comm.early_notes)) <= 1024 * size + 200
        if early is None:
            assert await ctx.broadcast(np.array(0), quitter, tag="ahead") == 5
            with pytest.raises(aiocoll.AbortedError, match="cancelled it"):
                await ctx.allreduce(np.ones(2), tag=count - 1)
        assert await ctx.allreduce(np.array(1), tag=1) == size
        await assert_usable(ctx)

    Network().run(main, size)


@pytest.mark.parametrize("by", [0, 1])
def test_a_receive_of_any_tag_lets_go_of_an_abandoned_message(by):
    async def main(ctx):
        await ctx.barrier()
        room = np.zeros(1 << 20, np.uint8)
        call = ctx.recv(room, 0, tag=aiocoll.ANY) if ctx.rank else ctx.send(pattern(1 << 20), 1, tag="r")
        await asyncio.sleep(0.5)
        if ctx.rank == by:
            ctx.abandon(1 - by, "r")
            assert call.done()
        with pytest.raises(aiocoll.AbortedError, match="with tag 'r' failed"):
            await call
        assert not room[-1]
        await ctx.barrier()

    Network(bandwidth=1e6, latency=0.01).run(main, 2)
