"""Ranks that make different calls get an error that shows both, and never a wrong number."""

from functools import partial

import numpy as np
import pytest

import aiocoll
from support.groups import LARGE, assert_same, assert_usable, between_processes, on_every_link, values


def allreduce(shape=8, dtype="float32", **keywords):
    return lambda ctx: ctx.allreduce(np.ones(shape, dtype), **keywords)


def broadcast(root, count=8):
    return lambda ctx: ctx.broadcast(np.ones(count), root(ctx))


# What most ranks call, what the last one calls, and words that tell the two apart.
MISMATCHES = {
    "collective": (allreduce(), lambda ctx: ctx.barrier(), "allreduce(", "barrier("),
    "type": (allreduce(), allreduce(dtype="int32"), "float32[8]", "int32[8]"),
    "size": (allreduce(), allreduce(9), "[8]", "[9]"),
    "shape": (allreduce((2, 4)), allreduce((4, 2)), "[2,", "[4,"),
    "one side empty": (allreduce(), allreduce(0), "[8]", "[0]"),
    "sizes that choose different algorithms": (allreduce(), allreduce(LARGE), "[8]", f"[{LARGE}]"),
    "large sizes": (allreduce(LARGE + 1), allreduce(LARGE), f"[{LARGE + 1}]", f"[{LARGE}]"),
    "op": (allreduce(), allreduce(op="max"), "op=sum", "op=max"),
    "sum and avg": (allreduce(), allreduce(op="avg"), "op=sum", "op=avg"),
    "custom op": (allreduce(op=np.hypot), allreduce(op=np.fmax), "hypot", "fmax"),
    "lambdas": (
        allreduce(op=lambda a, b, out: np.hypot(a, b, out=out)),
        allreduce(op=lambda a, b, out: np.fmax(a, b, out=out)),
        "hypot",
        "fmax",
    ),
    "lambdas' operators": (
        allreduce(op=lambda a, b, out: np.copyto(out, a + b)),
        allreduce(op=lambda a, b, out: np.copyto(out, a * b)),
        "+ copyto",
        "* copyto",
    ),
    "partials": (allreduce(op=partial(np.hypot)), allreduce(op=partial(np.fmax)), "hypot", "fmax"),
    "accumulate": (allreduce(dtype="f2"), allreduce(dtype="f2", accumulate="float32"), "f", "accumulate="),
    "algorithm": (
        allreduce(algorithm="recursive_doubling"),
        allreduce(algorithm="ring_chunked"),
        "recursive_doubling",
        "ring_chunked",
    ),
    "each names another as root": (
        broadcast(lambda ctx: ctx.size - 1),
        broadcast(lambda ctx: 0),
        "root=0",
        "but",
    ),
}


async def all_mismatches(ctx):
    for name, (usual, odd, *words) in MISMATCHES.items():
        with pytest.raises(aiocoll.MismatchError) as caught:
            await (odd if ctx.rank == ctx.size - 1 else usual)(ctx)
        assert all(word in str(caught.value) for word in [*words, f"rank {ctx.size - 1} called"]), name
        await assert_usable(ctx)


@on_every_link
@pytest.mark.parametrize("size", [2, 5])
def test_every_rank_sees_both_calls_and_can_go_on(run, size):
    run(all_mismatches, size)


@between_processes
def test_in_real_processes(transport):
    aiocoll.spawn(all_mismatches, 3, transport=transport, timeout=20)


@on_every_link
def test_a_rank_that_waits_for_one_that_has_finished_another_call(run):
    async def rank(ctx):
        if ctx.rank == 3:
            await ctx.recv(src=0)
            with pytest.raises(aiocoll.MismatchError, match=r"root=0.* but rank 3 called .*root=2"):
                await ctx.broadcast(np.ones(8), 2)
        else:
            await ctx.broadcast(np.ones(8), 0)
            if ctx.rank == 0:
                await ctx.send(0, 3)
        await assert_usable(ctx)

    run(rank, 4)


@on_every_link
@pytest.mark.parametrize("count", [8, LARGE])
def test_a_message_that_does_not_fit_its_buffer(run, count):
    async def rank(ctx):
        for buf in np.zeros(count + 1), np.zeros(count, np.int64), np.zeros((2, count // 2)):
            if ctx.rank == 1:
                with pytest.raises(aiocoll.MismatchError, match=r"rank 0 sent float64.* but rank 1 expected"):
                    await ctx.recv(buf, 0)
                assert not buf.any()
            elif count == LARGE:
                with pytest.raises(aiocoll.MismatchError):
                    await ctx.send(values(0, count), 1)
            else:
                await ctx.send(values(0, count), 1)
        assert_same((await ctx.sendrecv(values(ctx.rank, 3), 1 - ctx.rank)).data, values(1 - ctx.rank, 3))

    run(rank, 2)


@pytest.mark.parametrize(
    "tag", ["", "\udc80", "é" * 128, -(2**70)], ids=["empty", "surrogate", "long", "huge"]
)
async def test_any_tag_can_travel_in_a_note(tag):
    async with aiocoll.local_group(2) as contexts:
        for operation in [ctx.broadcast(np.ones(8), 1 - ctx.rank, tag=tag) for ctx in contexts]:
            with pytest.raises(aiocoll.MismatchError):
                await operation


async def test_lambdas_that_differ_only_in_place_and_variables_match():
    library = np
    async with aiocoll.local_group(2) as (first, second):
        waiting = first.allreduce(np.array(1), lambda a, b, out: np.add(a, b, out=out))
        assert await second.allreduce(np.array(2), lambda x, y, out=None: library.add(x, y, out)) == 3
        assert await waiting == 3
