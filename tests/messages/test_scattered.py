"""`rows=`, `send_many` and `recv_many`."""

import asyncio

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aiocoll
from aiocoll.testing import Network
from support.calls import LAYOUTS, laid_out
from support.groups import assert_same, on_every_link, values
from support.links import go_turn_by_turn, pattern, turns
from support.links import on_every_link as on_every_kind_of_link


@on_every_kind_of_link
async def test_rows_travel_between_their_places(a, b):
    rng = np.random.default_rng(0)
    for count, width in (0, 8), (3, 1), (96, 4096), (700, 4099), (3, 700_001):
        source = pattern(2 * count * width // 2).reshape(count, width)
        target = np.zeros((2 * count, width), np.uint8)
        taken, places = rng.integers(max(count, 1), size=count), rng.permutation(2 * count)[:count]
        expected = target.copy()
        expected[places] = source[taken]
        await asyncio.gather(b.recv(target, 0, rows=places), a.send(source, 1, rows=taken))
        assert_same(target, expected)


@on_every_kind_of_link
async def test_a_cancelled_scattered_recv_leaves_its_message(a, b):
    go_turn_by_turn(a, b)
    source, target = pattern(3 << 20).reshape(768, -1), np.zeros((768, 4096), np.uint8)
    receiving, sending = b.recv(target, 0, rows=range(767, -1, -1)), a.send(source, 1, rows=range(768))
    while not target[-1, 0]:
        await turns(1)
    receiving.cancel()
    await asyncio.wait([asyncio.create_task(receiving)])
    target[:] = 0
    assert_same((await b.recv()).data, source)
    await sending
    assert not target.any()


@st.composite
def arrays_and_rows(draw):
    rows = draw(st.none() | st.lists(st.integers(0, 4), unique=True))
    shapes = st.lists(st.sampled_from([0, 1, 2, 9, 40]), max_size=2).map(lambda axes: (5, *axes))
    kinds = st.tuples(
        shapes, st.sampled_from(["u1", "f2", "f8", "c16"]), *[st.sampled_from(list(LAYOUTS))] * 2
    )
    return draw(st.lists(kinds, max_size=4)), rows


@settings(max_examples=150, deadline=None)
@given(arrays_and_rows(), st.booleans())
def test_any_layouts_agree_with_numpy(case, is_early):
    kinds, rows = case
    chosen = slice(None) if rows is None else rows
    sources = [laid_out(values(index, *kind[:2]), kind[2]) for index, kind in enumerate(kinds)]
    targets = [laid_out(np.ones(*kind[:2]), kind[3]) for kind in kinds]

    async def main(ctx):
        if ctx.rank == 0:
            await ctx.send_many(sources, 1, rows=rows)
            return
        await asyncio.sleep(is_early)
        assert await ctx.recv_many(targets, rows=rows) == (targets, 0)

    Network().run(main, 2)
    for source, target in zip(sources, targets, strict=True):
        expected = np.ones(target.shape, target.dtype)
        expected[chosen] = source[chosen]
        assert_same(target, expected)


@on_every_link
def test_column_boxes_and_plain_buffers_mix(run):
    matrix = values(0, (300, 700))

    async def main(ctx):
        if ctx.rank == 0:
            await ctx.send_many([matrix[:, 100:400], matrix[::-1, :50]], 1)
            await ctx.send(matrix, 1, rows=[2, 2, 0])
            await ctx.send(matrix[:2], 1)
            return
        room, flipped = np.zeros((300, 1000)), np.zeros((300, 50))
        await ctx.recv_many([room[:, 7:307], flipped], 0)
        assert_same(room, np.pad(matrix[:, 100:400], [(0, 0), (7, 693)]))
        assert_same(flipped, matrix[::-1, :50])
        assert_same((await ctx.recv()).data, matrix[[2, 2, 0]])
        assert_same((await ctx.recv(np.zeros((2, 700)), rows=(1, 0))).data, matrix[1::-1])

    run(main, 2)


def test_a_message_that_must_be_packed_keeps_its_place():
    slow = values(0, (600, 700)).T

    async def main(ctx):
        if ctx.rank == 0:
            await asyncio.gather(ctx.send(slow, 1, rows=range(700)), ctx.send(np.eye(3), 1, rows=[1]))
        else:
            assert_same((await ctx.recv()).data, slow)
            assert_same((await ctx.recv()).data, np.eye(3)[1:2])

    Network().run(main, 2)


def test_tensors_take_rows_from_a_tensor():
    torch = pytest.importorskip("torch")

    async def main(ctx):
        layers = [torch.arange(40.0).reshape(10, 4).bfloat16() * (1 - ctx.rank) for _ in range(3)]
        if ctx.rank == 0:
            return await ctx.send_many(layers, 1, rows=torch.tensor([9, 1]))
        return (await ctx.recv_many(layers, 0, rows=torch.tensor([0, 5], dtype=torch.int32))).data

    for layer in Network().run(main, 2)[1]:
        assert layer[:, 0].tolist() == [36, 0, 0, 0, 0, 4, 0, 0, 0, 0]


def test_lists_that_differ_are_named():
    async def main(ctx):
        if ctx.rank == 0:
            for _ in range(2):
                await ctx.send_many([np.ones(3)] * 2 + [np.ones(1, "i1")], 1)
            return
        room = [np.zeros(2), np.zeros(4), np.zeros(1, "i1")]
        with pytest.raises(aiocoll.MismatchError, match=r"sent arrays \(2 \* float64\[3\], int8\[1\]\) but"):
            await ctx.recv_many(room)
        assert not any(map(np.any, room))
        with pytest.raises(aiocoll.MismatchError, match="takes recv_many, not recv"):
            await ctx.recv()

    Network().run(main, 2)


ROOM = np.zeros((4, 3))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda ctx: ctx.recv(ROOM, rows=[0, 4]), IndexError, "rows has 4, but buf has 4 rows"),
        (lambda ctx: ctx.send(ROOM, 0, rows=[-1]), IndexError, "rows has -1"),
        (lambda ctx: ctx.recv_many([ROOM, np.zeros(2)], rows=[3]), IndexError, r"arrays\[1\] has 2 rows"),
        (lambda ctx: ctx.recv(ROOM, rows=[1, 3, 1]), ValueError, "rows has 1 twice"),
        (lambda ctx: ctx.recv(ROOM, rows=np.ones(4, bool)), TypeError, "flatnonzero"),
        (lambda ctx: ctx.recv(ROOM, rows=[0.0]), TypeError, "not a list of row indices"),
        (lambda ctx: ctx.recv(ROOM, rows=1), TypeError, "along one axis"),
        (lambda ctx: ctx.recv(rows=[0]), TypeError, "buf is None"),
        (lambda ctx: ctx.send(np.array(1), 0, rows=[0]), ValueError, "0-d"),
        (
            lambda ctx: ctx.recv_many([ROOM, ROOM[1:]]),
            ValueError,
            r"arrays\[0\] and arrays\[1\] share memory",
        ),
        (lambda ctx: ctx.recv_many([b"abc"]), ValueError, "read-only"),
        (lambda ctx: ctx.send_many(ROOM, 0), TypeError, "pass a list of arrays"),
        (lambda ctx: ctx.send_many({"a": ROOM}, 0), TypeError, "pass a list of arrays"),
        (lambda ctx: ctx.send_many([np.array([None])], 0), TypeError, "Python objects"),
    ],
)
async def test_bad_input_is_refused_before_anything_moves(call, error, words):
    async with aiocoll.local_group(1) as (ctx,):
        await ctx.send(np.ones((1, 3)), 0)
        with pytest.raises(error, match=words):
            call(ctx)
        assert not ROOM.any()
        assert_same((await ctx.recv()).data, np.ones((1, 3)))
