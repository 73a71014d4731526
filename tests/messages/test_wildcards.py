"""`ANY` and `NOBODY`."""

import asyncio
import pickle

import numpy as np
import pytest

import aiocoll
from aiocoll import ANY, NOBODY
from aiocoll.testing import Network, kill
from aiocoll_transports.protocol.matching.ledger import OwnTag
from support.groups import LARGE, assert_same, on_every_link, values
from support.links import mailboxes

TAGS = [7, "7", 0, "", -1, 7]


@on_every_link
@pytest.mark.parametrize("is_early", [True, False], ids=["held", "posted"])
@pytest.mark.parametrize("length", [3, LARGE])
def test_any_takes_a_senders_messages_in_order(run, is_early, length):
    async def main(ctx):
        if ctx.rank == 0:
            await ctx.barrier()
            await ctx.send(np.zeros(1), 1, tag=OwnTag("hidden"))
            sends = [ctx.send(values(index, length), 1, tag=tag) for index, tag in enumerate(TAGS)]
            await ctx.barrier()
            await asyncio.gather(*sends)
            return
        barriers = asyncio.gather(ctx.barrier(), ctx.barrier())
        await (barriers if is_early else asyncio.sleep(0))
        rooms = [np.empty(length) if index % 2 else None for index in range(len(TAGS))]
        messages = await asyncio.gather(*(ctx.recv(room, tag=ANY) for room in rooms))
        assert [message.tag for message in messages] == TAGS
        for index, (data, src) in enumerate(messages):
            assert src == 0
            assert_same(data, values(index, length))
        await ctx.recv(tag=OwnTag("hidden"))
        await barriers
        assert not mailboxes(ctx)

    run(main, 2)


async def test_the_older_of_two_receives_wins():
    async with aiocoll.local_group(3) as (a, b, c):
        receives = [b.recv(src=2, tag=ANY), b.recv(tag=1), b.recv(tag=ANY), b.recv(tag=1)]
        for number in range(3):
            await a.send(number, 1, tag=1)
        await c.send(3, 1, tag=1)
        assert [int(message.data) for message in await asyncio.gather(*receives)] == [3, 0, 1, 2]


@pytest.mark.parametrize("length", [3, LARGE])
async def test_a_cancelled_receive_of_any_puts_its_message_back_under_its_tag(length):
    async with aiocoll.local_group(2) as (a, b):
        unseen = b.recv(np.empty(length), tag=ANY)
        await a.send(values(0, length), 1, tag="first")
        await a.send(1, 1, tag="second")
        await asyncio.gather(a.barrier(), b.barrier())
        with pytest.raises(asyncio.CancelledError):
            unseen.throw(asyncio.CancelledError())
        again = await b.recv(tag=ANY)
        assert again.tag == "first"
        assert_same(again.data, values(0, length))
        assert (await b.recv(tag="second")).tag == "second"


def test_a_receive_of_any_hears_of_a_death():
    async def main(ctx):
        await ctx.barrier()
        if ctx.rank == 1:
            kill(ctx)
            return
        with pytest.raises(aiocoll.PeerLostError, match="recv with any tag failed"):
            await ctx.recv(tag=ANY)

    Network().run(main, 2)


async def test_only_a_receive_takes_any():
    async with aiocoll.local_group(1) as (ctx,):
        await asyncio.gather(ctx.send(np.ones(1), 0), ctx.recv())  # so that the plan is cached
        for call in ctx.send, ctx.sendrecv, ctx.send_object:
            with pytest.raises(TypeError, match=r"an int or a str, not aiocoll\.ANY"):
                call(np.ones(1), 0, tag=ANY)


def test_the_ends_of_a_line_talk_to_nobody():
    async def main(ctx):
        left, right = [NOBODY, *range(ctx.size), NOBODY][ctx.rank : ctx.rank + 3 : 2]
        halo = np.full(2, -1)
        message = await ctx.sendrecv(np.full(2, ctx.rank), right, halo, left)
        assert message.src == left
        assert message.data is halo
        await ctx.send(halo, NOBODY)
        await ctx.send_many([halo], NOBODY)
        await ctx.send_object(1, NOBODY)
        for receive in ctx.recv(src=NOBODY), ctx.recv_object(NOBODY, tag=3):
            assert await receive == (None, NOBODY)
        assert (await ctx.recv_many([halo], NOBODY, rows=[0])).src is NOBODY
        return halo[0], mailboxes(ctx)

    assert Network().run(main, 3) == [(-1, []), (0, []), (1, [])]


async def test_a_message_pickles_with_its_tag():
    async with aiocoll.local_group(1) as (ctx,):
        pickled = pickle.dumps(await ctx.recv(src=NOBODY, tag="t"))
    assert b"aiocoll._" not in pickled
    copy = pickle.loads(pickled)
    assert copy._replace(src=1).tag == "t"
    assert (copy.src, copy.tag) == (NOBODY, "t")
