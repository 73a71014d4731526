"""The caller's mistakes are raised by the call itself, and name the argument, the value and the fix."""

import asyncio
import socket

import numpy as np
import pytest

import aiocoll
from aiocoll._stores import embedded
from support.clock import count_time_in_turns
from support.groups import LARGE, assert_usable, on_every_link, run_strictly, values

BUF = np.zeros(4)
READ_ONLY = np.frombuffer(bytes(32))
OBJECTS = np.array([{}, None])
WIDE_TYPE = np.dtype([(f"field{n}", "u1") for n in range(1000)])

MISTAKES = [
    (lambda ctx: ctx.allreduce(READ_ONLY), ValueError, r"buf .*float64.* read-only.*pass a writable copy"),
    (lambda ctx: ctx.allreduce(BUF, out=READ_ONLY), ValueError, r"out .* read-only.*pass a writable copy"),
    (lambda ctx: ctx.broadcast(READ_ONLY, 1), ValueError, r"buf .* read-only"),
    (lambda ctx: ctx.recv(bytes(4)), ValueError, r"buf .* read-only.*bytearray"),
    (lambda ctx: ctx.sendrecv(BUF, 1, READ_ONLY), ValueError, r"recvbuf .* read-only"),
    (lambda ctx: ctx.allreduce(OBJECTS), TypeError, r"buf holds Python objects.*astype"),
    (lambda ctx: ctx.send(OBJECTS, 1), TypeError, r"buf holds Python objects"),
    (lambda ctx: ctx.allreduce([BUF, BUF]), TypeError, r"buf is a list.*Replicas.*allreduce_many"),
    (lambda ctx: ctx.sendrecv([1], 1), TypeError, r"sendbuf is a list"),
    (lambda ctx: ctx.allreduce(BUF, out=3.5), TypeError, r"out=3.5 is a scalar.*np.array"),
    (lambda ctx: ctx.send(None, 1), TypeError, r"buf=None.*pass a NumPy array"),
    (lambda ctx: ctx.send(np.zeros(1, WIDE_TYPE), 1), ValueError, r"buf has a type.*view"),
    (lambda ctx: ctx.allreduce(BUF, "average"), ValueError, r"op='average'.*mean"),
    (lambda ctx: ctx.allreduce(BUF, 3), TypeError, r"op=3.*choose from sum"),
    (lambda ctx: ctx.allreduce(np.zeros(4, int), "avg"), TypeError, r"avg.*int64"),
    (lambda ctx: ctx.allreduce(np.zeros(4, complex), "min"), TypeError, r"min.*complex128"),
    (lambda ctx: ctx.allreduce(BUF, accumulate="float32"), TypeError, r"accumulate.*float64.*leave it out"),
    (lambda ctx: ctx.allreduce(BUF, out=np.zeros(5)), ValueError, r"out is .*5.* but the result is .*4"),
    (lambda ctx: ctx.allreduce(BUF[:3], out=BUF[1:]), ValueError, r"out partly overlaps buf"),
    (lambda ctx: ctx.barrier(algorithm="magic"), ValueError, r"algorithm='magic'.*choose from auto"),
    (lambda ctx: ctx.broadcast(BUF, 2), ValueError, r"root=2 is out of range.*0 to 1"),
    (lambda ctx: ctx.broadcast(BUF, "0"), TypeError, r"root='0' is not a rank"),
    (lambda ctx: ctx.send(BUF, -1), ValueError, r"dst=-1 is out of range.*0 to 1"),
    (lambda ctx: ctx.recv(BUF, 2), ValueError, r"src=2 is out of range"),
    (lambda ctx: ctx.sendrecv(BUF, 1, None, 7), ValueError, r"src=7 is out of range"),
    (lambda ctx: ctx.transport_to(2), ValueError, r"peer=2 is out of range"),
    (lambda ctx: ctx.barrier(timeout=-1), ValueError, r"timeout=-1"),
    (lambda ctx: ctx.recv(timeout=float("nan")), ValueError, r"timeout=nan"),
    (lambda ctx: ctx.barrier(tag=1.5), TypeError, r"tag must be an int or a str, not 1.5"),
    (lambda ctx: ctx.send(BUF, 1, tag="x" * 257), ValueError, r"tag takes 257 bytes.*256"),
]


@pytest.mark.parametrize(("call", "kind", "text"), MISTAKES, ids=[text for *_, text in MISTAKES])
async def test_a_mistake_is_raised_by_the_call_before_anything_is_sent(call, kind, text):
    async with aiocoll.local_group(2) as (ctx, _):
        with pytest.raises(kind, match=text):
            call(ctx)
        assert ctx.stats().bytes_sent == 0


@on_every_link
@pytest.mark.parametrize("count", [4, LARGE])
def test_a_refused_collective_takes_its_place_in_the_order(run, count):
    async def rank(ctx):
        if ctx.rank == 2:
            with pytest.raises(ValueError, match="median"):
                ctx.allreduce(values(2, count), "median")
        else:
            with pytest.raises(aiocoll.AbortedError, match=r"rank 2 failed in it with ValueError") as caught:
                await ctx.allreduce(values(ctx.rank, count))
            assert caught.value.rank == 2
        await assert_usable(ctx)

    run(rank, 4)


@pytest.mark.parametrize("start", [aiocoll.connect, lambda **options: aiocoll.local_group(2, **options)])
async def test_an_unknown_option(start):
    with pytest.raises(TypeError, match=r"unknown option 'chunksize' \(did you mean 'chunk_size'"):
        async with start(chunksize=1):
            pass


async def test_a_busy_store_port(monkeypatch):
    count_time_in_turns()
    monkeypatch.setattr(embedded, "PROBE_TIMEOUT", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(aiocoll.RendezvousError, match=rf"{port}.*(another|free)"):
            await aiocoll.connect(f"tcp://127.0.0.1:{port}", rank=0, size=2, connect_timeout=20)


async def test_a_context_refuses_other_threads():
    async with aiocoll.connect() as ctx:
        await ctx.allreduce(BUF)
        for call in ctx.barrier, lambda: ctx.allreduce(BUF):
            with pytest.raises(RuntimeError, match="own event loop"):
                await asyncio.to_thread(call)


def test_a_context_is_closed_with_its_loop():
    async def use(ctx):
        await ctx.barrier()

    ctx = run_strictly(aiocoll.connect())
    with pytest.raises(aiocoll.ClosedError, match="event loop"):
        run_strictly(use(ctx))


async def test_a_like_that_names_nothing_is_refused_and_loses_no_message():
    async with aiocoll.local_group(2) as (sender, receiver):
        await sender.send(7, 1)
        with pytest.raises(ValueError, match=r"like='tensor' names no kind of array.*'torch'"):
            receiver.recv(like="tensor")
        assert (await receiver.recv(like="numpy")).data == 7
