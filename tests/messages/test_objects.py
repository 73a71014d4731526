"""Objects that each go to one rank."""

import asyncio
import pickle

import numpy as np
import pytest

import aiocoll
from aiocoll import algorithms
from aiocoll.testing import Network
from support.groups import assert_usable, on_every_link

LONG = "é" * 700_000


@on_every_link
def test_objects_and_arrays_keep_their_order(run):
    async def main(ctx):
        if ctx.rank == 0:
            changing = {"loss": np.float32(0.5), "step": np.int64(3), "done": np.True_}
            sends = [ctx.send_object(LONG, 1), ctx.send_object(changing, 1), ctx.send(5, 1)]
            changing.clear()
            await asyncio.gather(*sends, ctx.send_object({1j}, 1, codec=pickle, tag="p"))
            return
        assert await ctx.recv_object() == (LONG, 0)
        assert (await ctx.recv_object(0)).data == {"loss": 0.5, "step": 3, "done": True}
        assert (await ctx.recv()).data == 5
        message = await ctx.recv_object(codec=pickle, tag=aiocoll.ANY)
        assert (message.data, message.tag) == ({1j}, "p")

    run(main, 2)


def test_nothing_is_unpickled_unasked_and_a_bad_message_blocks_no_other():
    class Broken:
        dumps = staticmethod(str)
        loads = staticmethod(int)

    async def main(ctx):
        if ctx.rank == 0:
            await ctx.send_object(1, 1, codec=pickle)
            await ctx.send_object(2, 1)
            for obj in "three", 4:
                await ctx.send_object(obj, 1, codec=Broken)
            return
        with pytest.raises(aiocoll.MismatchError, match=r"codec=pickle.*codec=json"):
            await ctx.recv_object()
        with pytest.raises(aiocoll.MismatchError, match="takes recv_object, not recv"):
            await ctx.recv()
        with pytest.raises(ValueError, match="three"):
            await ctx.recv_object(codec=Broken)
        assert (await ctx.recv_object(codec=Broken)).data == 4

    Network().run(main, 2)


async def test_a_cancelled_recv_object_loses_no_message():
    async with aiocoll.local_group(2) as (a, b):
        unseen = b.recv_object()
        await a.send_object([1], 1)
        await asyncio.gather(a.barrier(), b.barrier())
        with pytest.raises(asyncio.CancelledError):
            unseen.throw(asyncio.CancelledError())
        assert (await b.recv_object()).data == [1]


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("hosts", [None, lambda rank: 0], ids=["apart", "one host"])
def test_gather_scatter_and_alltoall(size, hosts):
    def item(src, dst):
        return [src, dst, LONG if src == dst + 1 else None]

    async def main(ctx):
        ranks, root = range(size), size - 1
        for name in algorithms.names("gather"):
            gathered = await ctx.gather_object(item(ctx.rank, 0), root, algorithm=name)
            assert gathered == ([item(src, 0) for src in ranks] if ctx.rank == root else None)
        for name in algorithms.names("scatter"):
            objs = (item(root, dst) for dst in ranks) if ctx.rank == root else None
            assert await ctx.scatter_object(objs, root, algorithm=name) == item(root, ctx.rank)
        for name in algorithms.names("alltoall"):
            exchanged = await ctx.alltoall_object([item(ctx.rank, dst) for dst in ranks], algorithm=name)
            assert exchanged == [item(src, ctx.rank) for src in ranks]

    Network(seed=1).run(main, size, hosts=hosts)


@pytest.mark.parametrize(
    ("objs", "error", "words"),
    [
        ([1], ValueError, "objs has 1 objects; pass 2"),
        ("ab", TypeError, "pass a list of 2 objects"),
        (None, TypeError, "pass a list of 2 objects"),
        ([1, np.ones(2)], TypeError, "cannot be sent as JSON"),
    ],
)
def test_a_bad_list_is_refused_and_takes_its_place(objs, error, words):
    async def main(ctx):
        for call in ctx.scatter_object, ctx.alltoall_object:
            with pytest.raises(aiocoll.AbortedError if ctx.rank else error, match=words):
                await call([1, 2] if ctx.rank else objs)
        await assert_usable(ctx)

    Network().run(main, 2)
