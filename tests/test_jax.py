"""Real JAX, which copies and converts what it is given, and whose arrays must never change."""

import asyncio
import functools
import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

import aiocoll
import aiocoll.blocking
from aiocoll.testing import run_ranks
from support.groups import LARGE, assert_same, values
from support.kinds import allocating_calls


async def every_result_is_jax_with_the_right_values(ctx, jax):
    for dtype in np.float32, np.int32:
        async for call, result, expected in allocating_calls(ctx, jax.numpy.asarray, jax.numpy, dtype):
            assert isinstance(result, jax.Array), call
            assert_same(np.asarray(result), expected)


async def types_that_numpy_lacks_are_kept(ctx, jax):
    for dtype in jax.numpy.bfloat16, jax.numpy.float8_e4m3fn, jax.numpy.int4:
        result = await ctx.allgather(jax.numpy.full(100, ctx.rank + 1, dtype))
        assert (result.dtype, result.tolist()) == (dtype, [[1] * 100, [2] * 100])


async def like_may_be_an_array_a_type_a_module_or_a_name(ctx, jax):
    second = jax.device_put(np.ones(1), jax.devices()[1])
    for like in jax, jax.numpy, jax.Array, type(second), " JAX", second:
        data, _ = await ctx.sendrecv(np.arange(3, dtype="i2"), ctx.rank, like=like)
        assert isinstance(data, jax.Array)
        assert_same(np.asarray(data), np.arange(3, dtype="i2"))
    assert data.device == second.device


async def a_result_that_would_be_narrowed_is_refused(ctx, jax):
    with jax.enable_x64(True):
        wide = jax.numpy.full((2, 3), 2**40 + 1)
    for call in ctx.allgather, ctx.alltoall, ctx.reduce_scatter, ctx.allgatherv:
        with pytest.raises(TypeError, match=r"jax cannot hold.*int64.*jax_enable_x64"):
            call(wide)
    for dtype in "f8", "u8", "c16", ">f4", "U1":
        with pytest.raises(TypeError, match="jax cannot hold"):
            await ctx.sendrecv(np.ones(3, dtype), ctx.rank, like=jax)
    with pytest.raises(TypeError if ctx.rank else aiocoll.AbortedError, match="jax cannot hold"):
        await ctx.scatter(None if ctx.rank else np.ones((2, LARGE)), like=jax if ctx.rank else None)


async def x64_counts_as_it_was_at_the_call(ctx, jax):
    with jax.enable_x64(True):
        receiving = ctx.recv(src=ctx.rank, like=jax)
    await ctx.send(np.array([2**40 + 1]), ctx.rank)
    assert_same(np.asarray((await receiving).data), np.array([2**40 + 1]))


async def a_cancelled_recv_loses_no_message(ctx, jax):
    message = values(0, LARGE, np.float32)
    if ctx.rank:
        await ctx.send(message, 0)
        return
    receiving = ctx.recv(src=1, like=jax)
    while not receiving.done():
        await asyncio.sleep(0)
    with pytest.raises(asyncio.CancelledError):
        receiving.throw(asyncio.CancelledError())
    assert_same(np.asarray((await ctx.recv(src=1, like=jax)).data), message)


async def its_arrays_are_never_written(ctx, jax):
    class Wrapper:
        def __init__(self, inner):
            self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__

    for dtype in np.float32, jax.numpy.bfloat16:
        array = jax.numpy.ones(4, dtype)
        with pytest.raises(ValueError, match="read-only"):
            ctx.allreduce(Wrapper(array))
        for buf in array, Wrapper(array):
            assert (await ctx.allreduce(buf, out=np.zeros(4, dtype))).tolist() == [2] * 4
        assert array.tolist() == [1] * 4


async def calls_that_work_in_place_return_new_arrays(ctx, jax):
    mesh = jax.make_mesh((2,), ("rows",))
    places = jax.devices()[1], jax.NamedSharding(mesh, jax.P("rows"))
    for dtype, place in zip((np.float16, jax.numpy.bfloat16), places, strict=True):
        mine = jax.device_put(np.full(LARGE, ctx.rank + 1, dtype), place)
        results = [
            (await ctx.allreduce(mine, "mean"), 1.5),
            (await ctx.scan(mine), 1 + 2 * ctx.rank),
            (await ctx.scan(mine, exclusive=True), ctx.rank),
            (await ctx.broadcast(mine, 1), 2),
            *[(await ctx.reduce(mine, 1), 3)][: ctx.rank],
            (mine, ctx.rank + 1),
        ]
        for result, expected in results:
            assert result.sharding == mine.sharding
            assert_same(np.asarray(result), np.full(LARGE, expected, dtype))
    ragged = await ctx.alltoallv([jax.numpy.full(rank + 1, ctx.rank) for rank in (0, 1)])
    assert isinstance(ragged.data, jax.Array)
    assert ragged.data.tolist() == [0] * (ctx.rank + 1) + [1] * (ctx.rank + 1)


async def nested_parameters(ctx, jax):
    def parameters(x):
        tied = jax.numpy.full((3, 2), x)
        return {"layers": [{"w": tied, "b": jax.numpy.full(LARGE, x)}, (tied, None)], "loss": x}

    mine = parameters(ctx.rank + 1.0)
    for result, x in (await ctx.allreduce_many(mine, "mean"), 1.5), (await ctx.broadcast_many(mine, 1), 2.0):
        for tree, expected in (result, parameters(x)), (mine, parameters(ctx.rank + 1.0)):
            agree = jax.tree.map(lambda a, b: type(a) is type(b) and np.array_equal(a, b), tree, expected)
            assert jax.tree.all(agree)


async def float8_can_be_moved(ctx, jax):
    for name in (name for name in dir(jax.numpy) if name.startswith("float8")):
        dtype = getattr(jax.numpy, name)
        mine = jax.numpy.asarray(np.full(5, ctx.rank + 1, dtype))
        results = [
            await ctx.broadcast(mine, 1),
            (await ctx.broadcast_many({"w": mine}, 1))["w"],
            (await ctx.allgather(mine))[1],
            await ctx.scatter(np.full((2, 5), 2, dtype) if ctx.rank else None, 1, like=jax),
            (await ctx.sendrecv(np.full(5, 2, dtype), 1 - ctx.rank, like=jax)).data,
        ]
        for result in results:
            assert isinstance(result, jax.Array)
            assert_same(np.asarray(result), np.full(5, 2, dtype))


CHECKS = [
    calls_that_work_in_place_return_new_arrays,
    nested_parameters,
    float8_can_be_moved,
    every_result_is_jax_with_the_right_values,
    types_that_numpy_lacks_are_kept,
    like_may_be_an_array_a_type_a_module_or_a_name,
    a_result_that_would_be_narrowed_is_refused,
    x64_counts_as_it_was_at_the_call,
    a_cancelled_recv_loses_no_message,
    its_arrays_are_never_written,
]


def blocking_calls(jax):
    with aiocoll.blocking.connect(rank=0, size=1) as ctx:
        for number in range(20):
            result = ctx.allgather(jax.numpy.full(1000, number + 0.5))
            assert isinstance(result, jax.Array)
            assert_same(np.asarray(result), np.full((1, 1000), number + 0.5, np.float32))


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")
def test_jax():
    """In a process of its own: once JAX's threads run, it warns at every fork."""
    environment = os.environ | {"PYTHONPATH": os.path.dirname(__file__), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == [check.__name__ for check in [*CHECKS, blocking_calls]]


if __name__ == "__main__":
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    for check in CHECKS:
        asyncio.run(run_ranks(functools.partial(check, jax=jax), 2, timeout=20))
        print(check.__name__)
    blocking_calls(jax)
    print(blocking_calls.__name__)
