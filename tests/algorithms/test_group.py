"""What `Group` promises a user's algorithm, and what it makes of that algorithm's mistakes."""

import asyncio

import numpy as np
import pytest

from aiocoll import AbortedError, MismatchError
from aiocoll.algorithms import Group, Span
from aiocoll.algorithms._registry import ALGORITHMS
from support.algorithms import Trial, frozen, ranks_on, reducer_for, run_all, start

SUM = reducer_for("sum", np.int64)


async def idle(*_):
    pass


async def await_pipelines_late(group, buf):
    first = group.pipeline(buf.split(2), lambda half: group.recv(1, half))
    second = group.subset([0, 1]).pipeline(buf.split(2), lambda half: group.recv(1, half))
    await first
    await second


async def await_twice(group, buf):
    received = group.recv(1, buf)
    await group.together(received, received)


async def nest(group, buf):
    await group.together(nest(group, buf))


MISTAKES = {
    "rank too high": (lambda g, buf: g.send(2, buf), ValueError, "rank 2 in a group of 2"),
    "negative rank": (lambda g, buf: g.recv(-1, buf), ValueError, "rank -1 in a group of 2"),
    "array for span": (lambda g, buf: g.send(1, buf.array), TypeError, "Span"),
    "read-only target": (lambda g, buf: g.recv(1, frozen(buf.array)), ValueError, "read-only"),
    "unequal copy": (lambda g, buf: g.local(buf, buf[1:]), ValueError, "unequal sizes"),
    "unequal operand": (lambda g, buf: g.recv(1, buf, buf[1:]), ValueError, "unequal sizes"),
    "shifted operand": (lambda g, buf: g.recv(1, buf[1:], buf[:-1]), ValueError, "partly overlaps"),
    "mixed types": (lambda g, buf: g.local(buf, buf, Span.of(np.ones(4))), TypeError, "different types"),
    "no operation": (lambda g, buf: g._reducing(None).local(buf, buf, buf), ValueError, "no operation"),
    "negative scratch": (lambda g, buf: g.scratch(buf, -1), ValueError, "count=-1"),
    "subset without self": (lambda g, buf: g.subset([1]), ValueError, "must include this rank"),
    "subset with a stranger": (lambda g, buf: g.subset([0, 5]), ValueError, "rank 5"),
    "subset with a repeat": (lambda g, buf: g.subset([0, 1, 1]), ValueError, "each rank once"),
    "no depth": (lambda g, buf: g.pipeline(buf, idle, 0), ValueError, "depth=0"),
    "too deep": (lambda g, buf: g.pipeline(buf, idle, 16), ValueError, "depth=16"),
    "too many together": (lambda g, buf: g.together(*(idle() for _ in range(16))), ValueError, "at most 15"),
    "plain body": (lambda g, buf: g.pipeline([1, 2], str), TypeError, "async functions"),
    "uncalled function": (lambda g, buf: g.together(idle, idle()), TypeError, "async functions"),
    "asyncio": (lambda g, buf: asyncio.sleep(0), TypeError, "only its group's work"),
    "two waiters": (await_twice, TypeError, "once each"),
    "two pipelines": (await_pipelines_late, RuntimeError, "await one pipeline"),
    "endless nesting": (nest, ValueError, "nest at most 8 deep"),
    "error in a strand": (
        lambda g, buf: g.pipeline([1, 0], lambda n: idle(1 / n)),
        ZeroDivisionError,
        "zero",
    ),
}


@pytest.mark.parametrize(("mistake", "kind", "text"), MISTAKES.values(), ids=MISTAKES)
async def test_a_mistake_fails_the_call_and_spares_the_context(mistake, kind, text):
    async def body(group, buf):
        await (group.recv(0, buf) if group.rank else mistake(group, buf))

    async with ranks_on(2) as contexts:
        culprit, peer = (start(ctx, body, Span.of(np.arange(4)), reducer=SUM) for ctx in contexts)
        with pytest.raises(kind, match=text):
            await culprit
        with pytest.raises(AbortedError, match=kind.__name__):
            await peer
        await Trial(contexts, 4).allreduce(ALGORITHMS["allreduce"]["direct"])


async def test_a_message_of_the_wrong_size_is_a_mismatch():
    async def body(group, buf):
        await group.exchange(1 - group.rank, buf[1:], 1 - group.rank, buf)

    async with ranks_on(2) as contexts:
        for operation in [start(ctx, body, Span.of(np.arange(4))) for ctx in contexts]:
            with pytest.raises(MismatchError, match=r"sent 24 bytes but rank . expected 32 bytes"):
                await operation


async def test_a_group_comes_from_a_call_and_ends_with_it():
    async def leak(group):
        return group

    with pytest.raises(TypeError, match="given to an algorithm"):
        Group()
    async with ranks_on(1) as (ctx,):
        group, buf = await start(ctx, leak), Span.of(np.arange(4))
        for use in (lambda: group.send(0, buf), lambda: group.local(buf, buf), group.together):
            with pytest.raises(RuntimeError, match="call has ended"):
                use()


async def test_work_that_is_not_awaited_still_ends_before_the_call():
    async def body(group, buf):
        group.recv(0, buf) if group.rank else group.send(1, buf)

    data = np.arange(8).reshape(2, 4)
    async with ranks_on(2, credit=False) as contexts:
        await run_all(contexts, body, lambda rank: [Span.of(data[rank])])
        assert data.tolist() == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize("credit", [True, False])
async def test_exchange_sends_a_byte_before_it_overwrites_it(credit):
    async def body(group, buf):
        await group.exchange(1 - group.rank, buf[:-1], 1 - group.rank, buf[1:])

    data = np.arange(200_000).reshape(2, -1)
    expected = data[::-1, :-1].copy()
    async with ranks_on(2, credit=credit) as contexts:
        await run_all(contexts, body, lambda rank: [Span.of(data[rank])])
    assert (data[:, 1:] == expected).all()


@pytest.mark.parametrize(("to", "frm"), [(slice(3, None), slice(-3)), (slice(-3), slice(3, None))])
async def test_a_local_copy_may_overlap(to, frm):
    async def body(group, buf):
        await group.local(buf[to], buf[frm])

    data = np.arange(100_000)
    expected = data[frm].copy()
    async with ranks_on(1) as (ctx,):
        await start(ctx, body, Span.of(data))
    assert (data[to] == expected).all()


async def test_strands_keep_their_messages_apart():
    """The second strand's message is sent first, while the first strand's receive is posted first."""

    async def late(group, span):
        if group.rank == 0:
            await group.recv(1, span[:0])
            await group.send(1, span)
        else:
            await group.exchange(0, span[:0], 0, span)

    async def prompt(group, span):
        await (group.recv(0, span) if group.rank else group.send(1, span))

    async def body(group, first, second):
        await group.together(late(group, first), prompt(group, second))

    data = np.array([[1, 2], [0, 0]])
    async with ranks_on(2) as contexts:
        await run_all(contexts, body, lambda rank: Span.of(data[rank]).split(2))
    assert data.tolist() == [[1, 2], [1, 2]]


async def test_a_failed_call_unwinds_every_strand():
    unwound = []

    async def body(group, buf):
        async def wait(half):
            try:
                await group.recv(1, group.scratch(half))
            finally:
                unwound.append(len(half))

        await group.pipeline(buf.split(2), wait)

    async with ranks_on(2) as (ctx, _):
        operation = start(ctx, body, Span.of(np.arange(3)))
        operation.cancel()
        for _ in range(5):
            await asyncio.sleep(0)
        assert sorted(unwound) == [1, 2]


async def test_a_users_operation_cannot_spoil_a_read_only_input():
    def careless(a, b, out):
        a += b
        return a

    async def body(group, src, dst):
        await group.local(dst, src, src)

    data = np.arange(4)
    async with ranks_on(1) as (ctx,):
        with pytest.raises(ValueError, match="read-only"):
            await start(ctx, body, frozen(data), Span.of(data.copy()), reducer=reducer_for(careless, None))
    assert data.tolist() == [0, 1, 2, 3]
