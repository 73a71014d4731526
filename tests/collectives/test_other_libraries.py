"""Frames, sparse arrays, modules and trees of real libraries: each works, or its refusal's advice does."""

import asyncio
import functools
import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

from aiocoll.testing import run_ranks
from support.advice import (
    FILL,
    READING,
    WRITING,
    advised,
    assert_array_advice,
    assert_no_like,
    assert_objects_advice,
    assert_refused_everywhere,
    assert_table_advice,
    follow,
    refusal,
)
from support.commands import ROOT
from support.groups import assert_same


def numbers(ctx):
    """Integers that a float would round, the same with the first filled in, and floats with a NaN."""
    large = 2**60 + 1 + ctx.rank
    return np.array([ctx.rank, large]), np.array([FILL, large]), np.array([np.nan, ctx.rank], np.float32)


async def pandas(ctx):
    import pandas as pd

    ints, filled, floats = numbers(ctx)
    nulls, days = pd.array([None, int(ints[1])], "Int64"), np.array([ctx.rank, 9], "M8[s]")
    for thing, plain, words in [
        (pd.Series(ints, index=["b", "a"]), ints, "labels would be ignored"),
        (pd.Series(floats), floats, "Series"),
        (pd.Series(days), days, "Series"),
        (pd.Series(nulls), filled, "nulls have no value"),
        (pd.Series(nulls, dtype="int64[pyarrow]"), filled, "nulls have no value"),
        (pd.Index(ints), ints, "pandas Index"),
        (pd.RangeIndex(2), np.arange(2), "RangeIndex"),
        (pd.Series(ints).array, ints, "NumpyExtensionArray"),
        (pd.array(ints, "Int64"), ints, "IntegerArray"),
        (nulls, filled, "nulls have no value"),
        (pd.arrays.SparseArray(floats, dtype=float), floats.astype(float), "SparseArray"),
    ]:
        await assert_array_advice(ctx, thing, plain, words)
        await assert_no_like(ctx, thing)
    frame = pd.DataFrame({"n": ints, "x": floats})
    await assert_refused_everywhere(ctx, frame, "pass its columns")
    await assert_table_advice(ctx, frame, {"n": ints, "x": floats}, "labels would be ignored")
    frame = pd.DataFrame({"n": nulls, "x": floats})
    await assert_table_advice(ctx, frame, {"n": filled, "x": floats}, "nulls have no value")
    await assert_objects_advice(ctx, pd.Series(["a", "b"]), ["a", "b"])
    await assert_objects_advice(ctx, pd.Categorical(["a"]), ["a"])
    await assert_objects_advice(ctx, pd.MultiIndex.from_tuples([(1, 2)]), [[1, 2]])
    await assert_objects_advice(ctx, pd.DataFrame({"s": ["a"], "n": [1]}), {"s": ["a"], "n": [1]})
    await assert_refused_everywhere(ctx, pd.concat([frame, frame], axis=1), "columns of one name")
    moment = await advised(ctx.allreduce, "buf", pd.Timestamp(ctx.rank, unit="ns"))
    assert await ctx.allreduce(moment, "max") == np.datetime64(1, "ns")
    with pytest.raises(ValueError, match=r"read-only.*np.array\(buf\)"):  # copy-on-write
        ctx.allreduce(pd.Series(ints).to_numpy())


async def polars(ctx):
    import polars as pl

    ints, filled, floats = numbers(ctx)
    nulls = pl.Series([None, int(ints[1])])
    for thing, plain, words in (pl.Series(ints), ints, "polars Series"), (nulls, filled, "nulls have no"):
        await assert_array_advice(ctx, thing, plain, words)
        await assert_no_like(ctx, thing)
    frame = pl.DataFrame({"n": nulls, "x": floats})
    await assert_refused_everywhere(ctx, frame, "pass its columns")
    await assert_table_advice(ctx, frame, {"n": filled, "x": floats}, "nulls have no value")
    frame = pl.DataFrame({"n": ints, "x": floats})
    await assert_table_advice(ctx, frame, {"n": ints, "x": floats}, "polars DataFrame")
    assert (await advised(ctx.allreduce, "buf", frame.lazy())).equals(frame)
    await assert_objects_advice(ctx, pl.Series(["a", None]), ["a", None])
    await assert_objects_advice(ctx, pl.Series([1], dtype=pl.Int128), [1])
    await assert_objects_advice(ctx, pl.DataFrame({"s": ["a"]}), {"s": ["a"]})


async def pyarrow(ctx):
    import pyarrow as pa

    ints, filled, floats = numbers(ctx)
    nulls, flags = pa.array([None, int(ints[1])]), np.array([ctx.rank, 0], bool)
    for thing, plain, words in [
        (nulls, filled, "nulls have no value"),
        (pa.chunked_array([nulls[:1], nulls[1:]]), filled, "nulls have no value"),
        (pa.chunked_array([ints]), ints, "ChunkedArray"),
        (pa.array(flags), flags, "BooleanArray"),
    ]:
        await assert_array_advice(ctx, thing, plain, words)
        await assert_no_like(ctx, thing)
    for table in pa.table({"n": nulls, "x": floats}), pa.record_batch({"n": nulls, "x": floats}):
        await assert_refused_everywhere(ctx, table, "pass its columns")
        await assert_table_advice(ctx, table, {"n": filled, "x": floats}, "nulls have no value")
    await assert_objects_advice(ctx, pa.array(["a", None]), ["a", None])
    await assert_objects_advice(ctx, pa.table({"s": ["a"]}), {"s": ["a"]})
    assert await ctx.allreduce(await advised(ctx.allreduce, "buf", pa.scalar(2))) == 4
    whole = pa.array([None, *ints.tolist()])[1:]  # without nulls it is a buffer, which can only be read
    for _, call in READING:
        assert_same(await call(ctx, whole, ints), await call(ctx, ints, ints))
    for _, call in WRITING[:2]:
        with pytest.raises(ValueError, match=r"read-only.*np.array\(buf\)"):
            call(ctx, whole, ints)
        assert_same(await call(ctx, np.array(whole), ints), await call(ctx, ints.copy(), ints))
    assert_same(
        (await ctx.allreduce_many([await advised(ctx.allreduce_many, "arrays", whole)]))[0],
        await ctx.allreduce(ints),
    )


async def xarray(ctx):
    import xarray as xr

    ints, _, floats = numbers(ctx)
    labelled = xr.DataArray(ints.copy(), {"x": [5, 3]})
    for thing in labelled, labelled.variable, labelled.chunk(1):
        await assert_array_advice(ctx, thing, ints, "labels would be ignored")
        await assert_no_like(ctx, thing)
    dataset = xr.Dataset({"n": labelled, "f": ("x", floats)})
    await assert_table_advice(ctx, dataset, {"n": ints, "f": floats}, "labels would be ignored")


async def scipy(ctx):
    from scipy import sparse

    dense = np.eye(2) * (ctx.rank + 1)
    for kind in sparse.csr_array, sparse.coo_matrix, sparse.dok_array, sparse.lil_matrix:
        await assert_array_advice(ctx, kind(dense), dense, "sparse")
        await assert_no_like(ctx, kind(dense))


async def sparse(ctx):
    import sparse

    dense = np.eye(2) * (ctx.rank + 1)
    await assert_array_advice(ctx, sparse.COO(dense), dense, "sparse COO")
    await assert_no_like(ctx, sparse.COO(dense))


async def dask(ctx):
    import dask.array

    ints = numbers(ctx)[0]
    await assert_array_advice(ctx, dask.array.from_array(ints, 1), ints, "no data yet")
    await assert_no_like(ctx, dask.array.from_array(ints))


async def torch(ctx):
    import torch

    dense = np.eye(2, dtype=np.float32) * (ctx.rank + 1)
    tensor = torch.tensor(dense)
    for thing in tensor.to_sparse(), tensor.to_sparse_csr():
        await assert_array_advice(ctx, thing, dense, "to_dense")
    masked = torch.masked.masked_tensor(tensor, tensor > 0)
    await assert_array_advice(ctx, masked, np.where(dense, dense, FILL), "mask would be ignored")
    assert "choose from sum" in await refusal(
        lambda: ctx.allreduce(tensor, torch.distributed.ReduceOp.SUM), "op="
    )
    for model in torch.nn.Linear(2, 1), torch.nn.Sequential(torch.nn.Linear(2, 1)):
        await assert_refused_everywhere(ctx, model, "torch module")
        for argument, call in ("buf", ctx.allreduce), ("arrays", ctx.allreduce_many):
            for parameter in model.parameters():
                parameter.grad = torch.nn.init.constant_(parameter, ctx.rank).detach() + 1
            for which in 0, 1:
                await ctx.allreduce_many(await advised(call, argument, model, which))
            assert all((p == 1).all() and (p.grad == 3).all() for p in model.parameters())
    await ctx.allreduce_many(await advised(ctx.allreduce_many, "arrays", list(model.named_parameters())))
    await ctx.allreduce_many(torch.nn.ParameterList(model.parameters()))
    assert all((p == 4).all() for p in model.parameters())
    (optimizer := torch.optim.SGD(model.parameters(), momentum=0.5)).step()
    await ctx.allreduce_many(await advised(ctx.allreduce_many, "arrays", optimizer))
    assert [state["momentum_buffer"].unique().item() for state in optimizer.state.values()] == [6, 6]


async def jax(ctx):
    import jax
    from jax.experimental.sparse import BCOO

    dense = np.eye(2, dtype=np.float32) * (ctx.rank + 1)
    await assert_array_advice(ctx, BCOO.fromdense(dense), dense, "sparse BCOO", READING + WRITING[:3])
    key = jax.random.key(ctx.rank)
    await assert_refused_everywhere(ctx, key, "random key")
    bits = await advised(ctx.broadcast, "buf", key, jax=jax)
    assert jax.random.wrap_key_data(await ctx.broadcast(bits, 1)) == jax.random.key(1)

    def traced(x):
        scatter = functools.partial(ctx.scatter, root=ctx.rank)
        for call in ctx.allreduce, ctx.allgather, scatter, lambda x: ctx.allreduce_many({"x": x}):
            with pytest.raises(TypeError, match=r"JAX tracer.*make this call outside"):
                call(x)
        with pytest.raises(TypeError, match=r"^like is"):
            ctx.recv(like=x)
        return x

    for transform in jax.jit, jax.grad:
        assert await ctx.allreduce(transform(traced)(1.0)) == 2
    # Parameters that are tied to no device go with a batch on any.
    weights = await ctx.broadcast_many({"w": jax.numpy.ones(2)})
    batch = jax.device_put(np.ones(2, np.float32), jax.devices()[1])
    assert (weights["w"] * batch).device == batch.device
    assert (await ctx.allreduce(batch)).committed


async def flax(ctx):
    import flax
    import jax
    import optax
    from flax import nnx
    from flax.training.train_state import TrainState

    def same(a, b):
        return jax.tree.all(jax.tree.map(np.array_equal, a, b))

    def states(x):
        params = {"dense": {"w": jax.numpy.full(2, x)}}
        optimizer = optax.chain(optax.clip(1), optax.masked(optax.adam(1), {"dense": False}), optax.adam(1))
        return flax.core.freeze(params), jax.tree.map(lambda leaf: leaf + int(x), optimizer.init(params))

    assert same(await ctx.broadcast_many(states(float(ctx.rank)), 1), states(1.0))
    with pytest.raises(TypeError, match=r"\.?int32.*arrays\[1\].* is the first array of that type"):
        ctx.allreduce_many(states(0.0), "mean")
    model, roots = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (ctx.rank, 1))
    state = TrainState.create(apply_fn=None, params=states(float(ctx.rank))[0], tx=optax.sgd(1))
    for tree, part, expected in [
        (state, lambda tree: tree.params, states(1.0)[0]),
        (model, nnx.state, nnx.state(roots)),
        (nnx.state(model), lambda tree: tree, nnx.state(roots)),
    ]:
        message = await refusal(lambda tree=tree: ctx.allreduce_many(tree), "arrays is")
        result = await ctx.broadcast_many(follow(message, "arrays", tree, jax=jax), 1)
        assert same(part(follow(message, "arrays", tree, 1, jax=jax, result=result)), expected)


CHECKS = [pandas, polars, pyarrow, xarray, scipy, sparse, dask, torch, jax, flax]
ALSO_NEEDS = {"pandas": ["pyarrow"], "xarray": ["dask"], "flax": ["optax"]}
SLOW = {"xarray", "dask", "torch", "jax", "flax"}


@pytest.mark.parametrize(
    "library",
    [pytest.param(check.__name__, marks=[pytest.mark.slow] * (check.__name__ in SLOW)) for check in CHECKS],
)
def test_it_works_or_the_advice_does(library):
    """In a process of its own, since their threads make every later fork warn."""
    for name in library, *ALSO_NEEDS.get(library, []):
        if not importlib.util.find_spec(name):
            pytest.skip(f"{name} is not installed")
    environment = {"PYTHONPATH": str(ROOT / "tests"), "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, __file__, library]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{library} passed\n"), done.stderr


if __name__ == "__main__":
    (check,) = (check for check in CHECKS if check.__name__ == sys.argv[1])
    asyncio.run(run_ranks(check, 2, timeout=50))
    print(check.__name__, "passed")
