"""No call does unbounded work in one turn of the loop. Work is counted, not timed."""

import asyncio
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiocoll._collectives import arguments
from aiocoll._collectives.overlaps import suspects
from aiocoll.testing import run_ranks
from aiocoll_transports.devices.memory import STEP_BYTES, LazyArray
from support.groups import assert_same, on_every_link, total, values

SHAPE = (1000, 1000)


class Meter:
    """The most work that was counted in any one turn of the loop, where a slice has room for one step."""

    def __init__(self, ctx):
        ctx._comm.reactor.slice_ns = 0
        self.total = self.most = self.this_turn = 0

    def count(self, amount):
        if not self.this_turn:
            asyncio.get_running_loop().call_soon(setattr, self, "this_turn", 0)
        self.total, self.this_turn = self.total + amount, self.this_turn + amount
        self.most = max(self.most, self.this_turn)

    def watch(self, monkeypatch, owner, name, amount):
        function = getattr(owner, name)

        def counted(*args):
            self.count(amount(*args))
            return function(*args)

        monkeypatch.setattr(owner, name, counted)


async def test_a_strided_send_is_copied_in_steps(monkeypatch):
    async def rank(ctx):
        meter, matrix = Meter(ctx), values(0, SHAPE)
        meter.watch(monkeypatch, np, "copyto", lambda target, source: source.nbytes)
        data, _ = await ctx.sendrecv(matrix.T, 0)
        assert meter.total == matrix.nbytes
        assert meter.most <= 4 * STEP_BYTES
        assert_same(data, matrix.T)

    await run_ranks(rank, 1)


async def test_a_lazy_tensor_is_resolved_in_steps(monkeypatch):
    torch = pytest.importorskip("torch")

    async def rank(ctx):
        meter, tensor = Meter(ctx), torch.full(SHAPE, 1j)
        meter.watch(monkeypatch, LazyArray, "resolve_into", lambda source, target: target.nbytes)
        assert (await ctx.allgather(tensor.conj()) == -1j).all()
        assert meter.total == tensor.nbytes
        assert meter.most <= 4 * STEP_BYTES

    await run_ranks(rank, 1)


@on_every_link
@pytest.mark.parametrize("cancelled", [None, 0, 1, 2])
def test_sends_keep_their_order_behind_a_strided_one(run, cancelled):
    messages = [
        values(0, SHAPE).T,
        values(1, 5),
        values(2, (300, 300)).T,
        values(3, SHAPE),
        values(4, 6)[::2],
    ]

    async def rank(ctx):
        ctx._comm.reactor.slice_ns = 0
        sends = [] if ctx.rank else [ctx.send(message, 1) for message in messages]
        if sends and cancelled is not None:
            assert sends.pop(cancelled).cancel()
        assert_same(await ctx.allreduce(values(ctx.rank, 9)), total(2, 9))
        for index, message in enumerate(messages if ctx.rank else ()):
            if index != cancelled:
                assert_same((await ctx.recv()).data, message)
        await asyncio.gather(*sends)
        assert not ctx._device_ops.deferred

    run(rank, 2)


@on_every_link
def test_closing_delivers_a_send_that_is_still_being_copied(run):
    async def rank(ctx):
        if ctx.rank:
            assert_same((await ctx.recv()).data, values(0, SHAPE).T)
            return
        sending = ctx.send(values(0, SHAPE).T, 1)
        await ctx.close()
        await sending

    run(rank, 2)


@pytest.mark.parametrize(
    "cut",
    [
        lambda matrix: list(matrix.T),
        lambda matrix: list(matrix[::-1].T),
        lambda matrix: [matrix.ravel()[start::2000] for start in range(2000)],
        lambda matrix: [matrix[row : row + 4, at : at + 2] for row in (0, 4) for at in range(0, 2000, 2)],
        lambda matrix: [matrix[:: 1 + at % 3, at] for at in range(2000)],
        lambda matrix: list(matrix.reshape(2, 4, 2000).transpose(2, 0, 1)),
    ],
    ids=["columns", "reversed", "interleaved", "tiles", "mixed steps", "planes"],
)
async def test_slices_of_one_matrix_are_not_compared_in_pairs(monkeypatch, cut):
    async def rank(ctx):
        meter, arrays = Meter(ctx), cut(np.ones((8, 2000)))
        meter.watch(monkeypatch, arguments, "overlap", lambda a, b: 1)
        await ctx.allreduce_many(arrays)
        assert meter.total == 0
        with pytest.raises(ValueError, match=r"arrays\[700\] and arrays\[2000\] share memory"):
            ctx.allreduce_many([*arrays, arrays[700]])

    await run_ranks(rank, 1)


async def test_layouts_with_no_period_are_compared_in_steps(monkeypatch):
    async def rank(ctx):
        meter, matrix = Meter(ctx), np.ones((60, 60))
        meter.watch(monkeypatch, arguments, "overlap", lambda a, b: 1)
        staircase = [part for at in range(60) for part in (matrix[at, at:], matrix[at + 1 :, at])]
        await ctx.allreduce_many(staircase)
        assert meter.total > 1000
        assert meter.most <= 200
        with pytest.raises(ValueError, match="share memory"):
            await ctx.allreduce_many([*staircase, matrix[-1, -1:]])

    await run_ranks(rank, 1)


@given(st.lists(st.tuples(st.slices(5), st.slices(6), st.slices(7), st.booleans()), max_size=12))
def test_no_two_arrays_that_share_memory_escape_suspicion(cuts):
    block = np.zeros((5, 6, 7), np.int16)
    arrays = [(block.reshape(7, 6, 5).T if turned else block)[tuple(cut)] for *cut, turned in cuts]
    sharing = {
        (a, b) for a, b in combinations(range(len(arrays)), 2) if np.shares_memory(arrays[a], arrays[b])
    }
    assert sharing <= set(suspects(arrays))


@pytest.mark.parametrize("call", ["broadcast_object", "allgather_object"])
async def test_an_objects_payload_is_copied_in_steps(call):
    payload, turns = bytes(64 * STEP_BYTES), []

    class Bytes:
        """Does no work of its own."""

        @staticmethod
        def dumps(obj):
            return obj

        @staticmethod
        def loads(data):
            return data

    async def rank(ctx):
        ctx._comm.reactor.slice_ns = 0
        operation = getattr(ctx, call)(payload, codec=Bytes)
        while not operation.done():
            turns.append(await asyncio.sleep(0))
        assert await operation in (payload, [payload])

    await run_ranks(rank, 1)
    assert len(turns) >= 100  # once on the way out, and once on the way in
