"""Every collective, algorithm and route against NumPy."""

import itertools

import numpy as np
import pytest

import aiocoll
from aiocoll.algorithms import names
from aiocoll.algorithms._presets import PRESETS
from machine import DEVICES, SMALL_WORKSPACE, check, cupy, run, to_gpu, to_host
from support.calls import CALLS, LAYOUTS, OPS, REDUCING, REPLICATED, Case

ARRAY_CALLS = [call for call in CALLS if call != "barrier" and "object" not in call]
WIDE = (3, 7001)
ROUTES = {"mapped": {}, "staged": {"cuda_ipc": False}}


def every_algorithm(**settings):
    pairs = [(call, name) for call in ARRAY_CALLS for name in names(CALLS[call])]
    pairs += [("allreduce", name) for name in PRESETS]
    return [
        Case(call, name, root=seed, seed=seed, out=bool(seed % 3), **settings)
        for seed, (call, name) in enumerate(pairs)
    ]


def routes_of(stats):
    return {route for rank in stats for sent in rank.gpu_routes.values() for route in sent}


@pytest.mark.parametrize("size", [1, 2, 5])
def test_small_buffers(size):
    run(lambda ctx: check(ctx, every_algorithm()), size)


@pytest.mark.parametrize("route", ROUTES)
def test_large_buffers(route):
    stats = run(lambda ctx: check(ctx, every_algorithm(shape=WIDE)), 3, **ROUTES[route])
    assert ("mapped" in routes_of(stats)) == (route == "mapped")


@pytest.mark.parametrize("route", ROUTES)
def test_buffers_larger_than_the_workspace(route):
    cases = [
        Case(call, shape=(3, 9001), layouts=("contiguous", "stepped"), dtype="float64", out=True)
        for call in ARRAY_CALLS
    ]
    run(lambda ctx: check(ctx, cases), 3, cuda_workspace_size="64KiB", **ROUTES[route])


@pytest.mark.parametrize("on_host", [(0,), (1, 2)])
def test_gpu_and_cpu_ranks_share_a_call(on_host):
    cases = every_algorithm(shape=WIDE)[len(on_host) % 2 :: 2]
    run(lambda ctx: check(ctx, cases, on_host), 3, cuda_workspace_size=SMALL_WORKSPACE, transport="tcp")


@pytest.mark.parametrize("shape", [(5, 3), (0, 2), ()])
def test_strides_and_edge_shapes(shape):
    calls = ARRAY_CALLS if shape else [call for call in ARRAY_CALLS if not call.endswith("v")]
    cases = [
        Case(call, shape=shape, layouts=tuple(LAYOUTS[turn:] + LAYOUTS[:turn]), out=bool(turn % 2))
        for call in calls
        for turn in range(len(LAYOUTS))
    ]
    run(lambda ctx: check(ctx, cases), 2)


def test_every_type_and_operation():
    calls, layouts = itertools.cycle(sorted(REDUCING)), itertools.cycle([("contiguous",), ("stepped",)])
    cases = [
        Case(next(calls), dtype=dtype, op=op, shape=(7, 9), layouts=next(layouts))
        for op, (_, dtypes) in OPS.items()
        for dtype in dtypes
    ]
    run(lambda ctx: check(ctx, cases, on_host=[1]), 3)


@pytest.mark.parametrize("layouts", [("contiguous",), ("contiguous", "reversed", "transposed")])
def test_replicas_on_several_gpus(layouts):
    settings = {"replicas": 3, "shape": WIDE, "layouts": layouts}
    cases = [Case(call, out=out, **settings) for call in sorted(REPLICATED) for out in (False, True)]
    cases += [Case("allreduce", name, **settings) for name in PRESETS]
    cases += [Case("allreduce", name, "float16", "avg", **settings) for name in PRESETS]
    run(lambda ctx: check(ctx, cases, on_host=[2]), 3, chunk_size=8192)


@pytest.mark.parametrize(
    ("options", "route"),
    [({"transport": "shm"}, "mapped"), ({"transport": "tcp", "cuda_ipc": False}, "staged")],
    ids=ROUTES,
)
def test_between_processes(options, route):
    cases = [Case(call, shape=WIDE) for call in ARRAY_CALLS]
    cases += [
        Case("allreduce", name, shape=WIDE, replicas=DEVICES) for name in [*names("allreduce"), *PRESETS]
    ]
    stats = aiocoll.spawn(check, 2, cases, cuda_workspace_size=SMALL_WORKSPACE, **options)
    assert route in routes_of(stats)
    assert ("mapped" in routes_of(stats)) == (route == "mapped")


def test_logical_operations_exclusive_scans_and_lists_of_pieces():
    async def rank(ctx):
        def mine():
            return to_gpu(np.array([0, 2, ctx.rank], np.int32), ctx.rank)

        for algorithm in "auto", "cuda_one_shot":
            assert to_host(await ctx.allreduce(mine(), "land", algorithm=algorithm)).tolist() == [0, 1, 0]
        assert to_host(await ctx.scan(mine(), exclusive=True)).tolist() == [0, 2 * ctx.rank, ctx.rank // 2]
        ragged = await ctx.alltoallv([mine()[rank:] for rank in range(3)])
        assert isinstance(ragged.data, cupy.ndarray)
        assert to_host(ragged.split()[1]).tolist() == [0, 2, 1][ctx.rank :]

    run(rank, 3)
