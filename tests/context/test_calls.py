"""What the calls give. Each check runs in one process on every link, and again in real processes."""

import array
import asyncio
import ctypes
import random

import numpy as np
import pytest

import aiocoll
from aiocoll import testing
from support.groups import LARGE, PATIENCE, assert_same, between_processes, on_every_link, total, values

KiB = 1024
# Where `auto` changes algorithm, a buffer becomes two segments, and a message waits for its receive.
THRESHOLDS = [64 * KiB, 256 * KiB, 512 * KiB, 1024 * KiB]


def neighbours(ctx):
    return (ctx.rank + 1) % ctx.size, (ctx.rank - 1) % ctx.size


async def check_each_call(ctx, shape, dtype=np.float64, hold=lambda data: data):
    """`hold` puts values into the kind of buffer under test."""
    mine, (right, left), root = values(ctx.rank, shape, dtype), neighbours(ctx), ctx.size - 1

    def check(result, buf, expected):
        assert result is buf
        assert_same(np.asarray(buf), expected)

    buf = hold(mine.copy())
    check(await ctx.allreduce(buf), buf, total(ctx.size, shape, dtype))
    buf, out = hold(mine.copy()), hold(np.zeros_like(mine))
    check(await ctx.allreduce(buf, out=out), out, total(ctx.size, shape, dtype))
    assert_same(np.asarray(buf), mine)
    check(await ctx.broadcast(buf, root), buf, values(root, shape, dtype))
    buf = hold(mine.copy())
    _, message = await asyncio.gather(ctx.send(buf, right), ctx.recv(out, left))
    check(message.data, out, values(left, shape, dtype))
    message = await ctx.sendrecv(buf, right, buf, left)
    check(message.data, buf, values(left, shape, dtype))
    assert message.src == left
    assert await ctx.barrier() is None


async def few_elements(ctx):
    for shape in (), 0, (3, 0), 1, ctx.size - 1, ctx.size + 1, (5, 7):
        await check_each_call(ctx, shape)
        for algorithm in "recursive_doubling", "ring_chunked":
            result = await ctx.allreduce(values(ctx.rank, shape), algorithm=algorithm)
            assert_same(result, total(ctx.size, shape))
    for root in range(ctx.size):
        assert_same(await ctx.broadcast(values(ctx.rank, 9), root), values(root, 9))


async def sizes_around_thresholds(ctx):
    for nbytes in THRESHOLDS:
        for count in nbytes // 8 - 1, nbytes // 8, nbytes // 8 + 1:
            await check_each_call(ctx, count)


def unaligned(data):
    moved = np.empty(data.nbytes + 1, np.uint8)[1:].view(data.dtype).reshape(data.shape)
    moved[...] = data
    assert not moved.flags.aligned
    return moved


async def layouts(ctx):
    for shape in (3, 4), (300, 200):
        await check_each_call(ctx, shape, hold=unaligned)
        await check_each_call(ctx, shape, hold=lambda data: data[::-1, ::-1].copy()[::-1, ::-1])
        await check_each_call(ctx, shape, hold=np.asfortranarray if ctx.rank % 2 else np.ascontiguousarray)


async def a_column_of_a_matrix(ctx):
    matrices = []

    def as_column(data):
        matrices.append(np.full((len(data), 3), -1.0))
        matrices[-1][:, 1] = data
        return matrices[-1][:, 1]

    for rows in 5, 40_000:
        await check_each_call(ctx, rows, hold=as_column)
    assert all((matrix[:, ::2] == -1).all() for matrix in matrices)


async def buffer_protocol(ctx):
    await check_each_call(ctx, 10, hold=lambda data: array.array("d", data))
    await check_each_call(ctx, 10, hold=lambda data: (ctypes.c_double * 10)(*data))
    await check_each_call(ctx, (2, 5), hold=memoryview)
    await check_each_call(ctx, 10, np.uint8, hold=bytearray)
    buf = b"read-only" if ctx.rank == 0 else bytearray(9)
    assert await ctx.broadcast(buf) == b"read-only"


async def reductions(ctx):
    everyone = np.stack([values(rank, 300, np.int32) for rank in range(ctx.size)])
    ufuncs = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
    ufuncs |= {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor, np.gcd: np.gcd}
    for op, ufunc in ufuncs.items():
        assert_same(await ctx.allreduce(everyone[ctx.rank].copy(), op), ufunc.reduce(everyone, dtype="i4"))
    for count in 10, 100_000:
        for _ in range(2):  # a repeated call takes a shorter way
            mean = await ctx.allreduce(values(ctx.rank, count), "avg")
            assert_same(mean, total(ctx.size, count) / ctx.size)
        custom = await ctx.allreduce(values(ctx.rank, count), lambda a, b, out: np.add(a, b + 1, out=out))
        assert_same(custom, total(ctx.size, count) + ctx.size - 1)


async def half_precision(ctx):
    near_the_top = (60_000 - 32 * np.arange(50)).astype(np.float16)
    assert_same(await ctx.allreduce(near_the_top.copy(), "avg"), near_the_top)
    # In float16 itself, 2048 + 1 is 2048.
    everyone = 1 + 2047 * np.eye(ctx.size, dtype=np.float32)
    result = await ctx.allreduce(everyone[ctx.rank].astype(np.float16), accumulate="float32")
    assert_same(result, everyone.sum(0).astype(np.float16))


async def a_nan_on_any_rank_wins_min(ctx):
    for count in ctx.size + 3, 20_000:
        everyone = np.stack([values(rank, count) for rank in range(ctx.size)])
        np.fill_diagonal(everyone, np.nan)
        assert_same(await ctx.allreduce(everyone[ctx.rank].copy(), "min"), everyone.min(0))


async def all_ranks_get_the_same_bits(ctx):
    for count in 1000, 100_000:
        result = await ctx.allreduce(np.random.default_rng(ctx.rank).normal(size=count).astype("f4"))
        assert result.tobytes() == (await ctx.broadcast(result.copy())).tobytes()


async def a_hundred_in_flight_awaited_in_different_orders(ctx):
    counts = [50_000 + n if n % 10 == 0 else n for n in range(100)]
    started = [(count, ctx.allreduce(values(ctx.rank, count))) for count in counts]
    random.Random(ctx.rank).shuffle(started)
    for count, operation in started:
        assert_same(await operation, total(ctx.size, count))


async def tags_started_in_opposite_orders(ctx):
    tags = list(enumerate([0, 1, "1", -1, 2**70, "", "größe", "x" * 256]))
    order = tags[:: 1 if ctx.rank % 2 else -1]
    started = {n: ctx.allreduce(values(ctx.rank, 20) + n, tag=tag) for n, tag in order}
    for n, operation in started.items():
        assert_same(await operation, total(ctx.size, 20) + n * ctx.size)


async def thousands_of_unmatched_sends_during_a_collective(ctx):
    right, left = neighbours(ctx)
    first = values(ctx.rank, 256)  # so many of these outrun the credit
    sends = [ctx.send(first + n, right) for n in range(2500)]
    assert_same(await ctx.allreduce(values(ctx.rank, LARGE)), total(ctx.size, LARGE))
    received = [(await ctx.recv(src=left)).data for _ in sends]
    assert_same(np.stack(received), values(left, 256) + np.arange(len(sends))[:, None])
    for send in sends:
        assert await send is None


async def recv_allocates_and_takes_any_sender(ctx):
    record = np.dtype([("id", ">i2"), ("name", "U3")])

    def letter(rank):
        return np.array([[(rank, "é")] * (rank + 1)], record)

    sent = ctx.send(letter(ctx.rank), 0, tag="letters")
    if ctx.rank == 0:
        messages = [await ctx.recv(tag="letters") for _ in range(ctx.size)]
        assert sorted(message.src for message in messages) == list(range(ctx.size))
        for data, src in messages:
            assert_same(data, letter(src))
    await sent


async def large_and_small_messages_keep_their_order(ctx):
    right, left = neighbours(ctx)
    counts = [LARGE, 1, 0, LARGE + 1, 2]
    sends = [ctx.send(values(ctx.rank, count), right) for count in counts]
    for count in counts:
        assert_same((await ctx.recv(src=left)).data, values(left, count))
    await asyncio.gather(*sends)


CHECKS = [
    few_elements,
    sizes_around_thresholds,
    layouts,
    a_column_of_a_matrix,
    buffer_protocol,
    reductions,
    half_precision,
    a_nan_on_any_rank_wins_min,
    all_ranks_get_the_same_bits,
    a_hundred_in_flight_awaited_in_different_orders,
    tags_started_in_opposite_orders,
    thousands_of_unmatched_sends_during_a_collective,
    recv_allocates_and_takes_any_sender,
    large_and_small_messages_keep_their_order,
]


async def run_checks(ctx, checks):
    for check in checks:
        await check(ctx)
    return ctx.transport_to((ctx.rank + 1) % ctx.size)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("size", [1, 3])
async def test_in_one_process(check, size):
    await testing.run_ranks(check, size, timeout=PATIENCE)


@on_every_link
@pytest.mark.parametrize("size", range(1, 10))
def test_any_number_of_ranks(run, size):
    checks = [few_elements, half_precision, a_nan_on_any_rank_wins_min, tags_started_in_opposite_orders]
    run(lambda ctx: run_checks(ctx, checks), size)


@between_processes
@pytest.mark.parametrize(
    "size", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, *range(4, 10)))]
)
def test_in_real_processes(transport, size):
    used = aiocoll.spawn(run_checks, size, CHECKS, transport=transport, timeout=PATIENCE)
    assert used == [transport if size > 1 else "inproc"] * size


@on_every_link
def test_torch_tensors(run):
    torch = pytest.importorskip("torch")

    async def rank(ctx):
        await check_each_call(ctx, (4, 5), np.float32, hold=torch.from_numpy)
        await check_each_call(ctx, (4, 5), hold=lambda data: torch.from_numpy(data.T.copy()).T)
        mine = torch.arange(8, dtype=torch.bfloat16) * (ctx.rank + 1)
        theirs = (await ctx.sendrecv(mine, 1 - ctx.rank)).data
        assert torch.equal(theirs, torch.arange(8, dtype=torch.bfloat16) * (2 - ctx.rank))
        await ctx.allreduce(mine, "avg", accumulate=torch.float32)
        assert mine.tolist() == [1.5 * n for n in range(8)]
        _, message = await asyncio.gather(ctx.send(np.arange(3), ctx.rank), ctx.recv(like=torch))
        assert torch.equal(message.data, torch.arange(3))

    run(rank, 2)


@on_every_link
def test_other_dlpack_producers(run):
    class Foreign:
        def __init__(self, data):
            self.__dlpack__, self.__dlpack_device__ = data.__dlpack__, data.__dlpack_device__

    async def rank(ctx):
        data = values(ctx.rank, (4, 5))
        await ctx.allreduce(Foreign(data))
        assert_same(data, total(2, (4, 5)))

    run(rank, 2)


@pytest.mark.slow
@between_processes
def test_a_buffer_past_two_gibibytes(transport):
    period = 251 * 4096
    rows = 2**31 // period + 2

    async def rank(ctx):
        buf = np.tile(values(ctx.rank, period, np.uint8), (rows, 1))
        await ctx.allreduce(buf)
        expected = values(0, period, np.uint8) + values(1, period, np.uint8)
        reduced = all(np.array_equal(row, expected) for row in buf)
        buf[:, 0] = np.arange(rows) + ctx.rank
        await (ctx.recv(buf, 0) if ctx.rank else ctx.send(buf, 1))
        return reduced, np.array_equal(buf[:, 0], np.arange(rows).astype(np.uint8))

    assert aiocoll.spawn(rank, 2, transport=transport) == [(True, True)] * 2
