"""Passes a thing that is no buffer to every call, and then does what the refusal says."""

import dataclasses
import datetime
import re

import numpy as np
import pytest

import aiocoll
from support.groups import assert_same, assert_usable

FILL = 7
"""What `value` stands for in an advice."""


async def stream(ctx, items, out=None):
    async with ctx.broadcast_stream(None if ctx.rank else items, out=out if ctx.rank else None) as arrays:
        return {name: array async for name, array in arrays}


async def first(operation, key=0):
    return (await operation)[key]


async def to_itself(ctx, sent, received):
    sending = ctx.send_many(sent, ctx.rank)
    await ctx.recv_many(received, ctx.rank)
    await sending
    return received[0]


# Each takes the thing, and a plain array of two rows that is like it.
READING = [
    ("buf", lambda ctx, x, plain: ctx.allreduce(x, "max", out=np.empty_like(plain))),
    ("buf", lambda ctx, x, plain: ctx.reduce_scatter(x, "max")),
    ("buf", lambda ctx, x, plain: ctx.allgather(x)),
    ("buf", lambda ctx, x, plain: ctx.alltoall(x)),
    ("buf", lambda ctx, x, plain: first(ctx.allgatherv(x))),
    ("buf", lambda ctx, x, plain: first(ctx.alltoallv(x, [1, 1]))),
    ("buf[1]", lambda ctx, x, plain: first(ctx.alltoallv([plain, x]))),
    ("sendbuf", lambda ctx, x, plain: first(ctx.sendrecv(x, 1 - ctx.rank))),
    ("arrays[0]", lambda ctx, x, plain: to_itself(ctx, [x], [np.empty_like(plain)])),
]
WRITING = [
    ("buf", lambda ctx, x, plain: ctx.allreduce(x, "max")),
    ("buf", lambda ctx, x, plain: ctx.scan(x, "max")),
    ("buf", lambda ctx, x, plain: ctx.broadcast(x, 1)),
    ("buf[1]", lambda ctx, x, plain: first(ctx.allreduce(aiocoll.Replicas([plain, x]), "max"), 1)),
    ("out", lambda ctx, x, plain: ctx.allreduce(plain, "max", out=x)),
    ("out", lambda ctx, x, plain: ctx.alltoall(plain, out=x)),
    ("out[1]", lambda ctx, x, plain: first(ctx.allgather(plain, out=[plain.copy(), x]), 1)),
    ("recvbuf", lambda ctx, x, plain: first(ctx.sendrecv(plain, 1 - ctx.rank, recvbuf=x))),
    ("arrays[0]", lambda ctx, x, plain: first(ctx.allreduce_many([x], "max"))),
    ("arrays['a']", lambda ctx, x, plain: first(ctx.broadcast_many({"a": x, "n": 1}, 1), "a")),
]
# For a rank that is alone.
AS_ROOT = [
    ("buf", lambda ctx, x: ctx.reduce(x, op="max")),
    ("buf", lambda ctx, x: ctx.gather(x)),
    ("buf", lambda ctx, x: ctx.gatherv(x)),
    ("buf", lambda ctx, x: ctx.scatter(x)),
    ("buf", lambda ctx, x: ctx.scatterv(x, [2])),
    ("buf", lambda ctx, x: ctx.send(x, 0)),
    ("buf", lambda ctx, x: ctx.recv(x)),
    ("items['w']", lambda ctx, x: stream(ctx, {"w": x})),
    ("have['w']", lambda ctx, x: ctx.plan_reshard({"w": x})),
    ("want['w']", lambda ctx, x: ctx.plan_reshard(want={"w": x})),
]


async def refusal(call, argument):
    with pytest.raises(TypeError) as caught:
        await call()
    message = str(caught.value)
    assert message.startswith(argument), message
    assert "memoryview" not in message
    return message


def follow(message, argument, thing, which=0, **names):
    """What the code in a message makes of the thing that was passed as `argument`."""
    code = re.findall("`(.*?)`", message)[which].replace(argument, "thing")
    modules = {"np": np, "dataclasses": dataclasses, "datetime": datetime}
    return eval(code, {"thing": thing, "value": FILL, **modules, **names})


async def advised(call, argument, thing, which=0, **names):
    return follow(await refusal(lambda: call(thing), argument), argument, thing, which, **names)


async def assert_refused_everywhere(ctx, thing, words):
    """The words are the same at every call, and no call loses its place."""
    for argument, call in READING + WRITING:
        assert words in await refusal(lambda call=call: call(ctx, thing, np.ones(2)), argument[:3])
    async with ctx.subgroup([ctx.rank]) as alone:
        for argument, call in AS_ROOT:
            assert words in await refusal(lambda call=call: call(alone, thing), argument)
    await assert_usable(ctx)


async def assert_array_advice(ctx, thing, plain, words, calls=READING + WRITING):
    """For two ranks. Once it is converted as advised, each call gives what it gives for `plain`."""
    await assert_refused_everywhere(ctx, thing, words)
    before = repr(thing)
    for argument, call in calls:
        fixed = await advised(lambda x, call=call: call(ctx, x, plain.copy()), argument, thing)
        expected = await call(ctx, plain.copy(), plain.copy())
        assert_same(np.asarray(await call(ctx, fixed, plain.copy())), expected)
    assert repr(thing) == before
    for call in ctx.allreduce_many, ctx.broadcast_many, lambda x: ctx.send_many(x, ctx.rank):
        assert words in await refusal(lambda call=call: call(thing), "arrays")
    assert_same(
        np.asarray((await ctx.broadcast_many([await advised(ctx.allreduce_many, "arrays", thing)], 0))[0]),
        await ctx.broadcast(plain.copy()),
    )


async def assert_table_advice(ctx, thing, columns, words):
    before = repr(thing)
    for argument, call in [("buf", ctx.allreduce), ("buf", ctx.allgather), ("arrays", ctx.allreduce_many)]:
        assert words in await refusal(lambda call=call: call(thing), argument)
        result = await ctx.allreduce_many(await advised(call, argument, thing), "max")
        assert list(result) == list(columns)
        for name, column in columns.items():
            assert_same(result[name], await ctx.allreduce(column.copy(), "max"))
    assert repr(thing) == before
    assert words in await refusal(lambda: ctx.allreduce_many({"a": [thing]}), "arrays['a'][0]")


async def assert_objects_advice(ctx, thing, expected):
    await assert_refused_everywhere(ctx, thing, "a call for objects")
    assert (await ctx.allgather_object(await advised(ctx.allgather, "buf", thing)))[ctx.rank] == expected


async def assert_no_like(ctx, thing):
    assert "'numpy'" in await refusal(lambda: ctx.recv(like=thing), "like is")
    data, _ = await ctx.sendrecv(np.ones(1), ctx.rank, like="numpy")
    assert_same(data, np.ones(1))
