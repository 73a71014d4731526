"""A `Residual` carries rounding errors on, and only calls that succeed change it."""

import asyncio
import copy
import pickle

import numpy as np
import pytest

import aiocoll
from aiocoll.testing import kill, resume, stall
from support.compression import error_bound, exact_result, in_each_format, noise, simulate


def error_in(residual):
    return residual._kept.error.astype(np.float64)


async def used_once(ctx):
    residual = aiocoll.Residual()
    await ctx.allreduce(noise(ctx.rank, 20_000), compress="int8", residual=residual)
    return residual


@in_each_format
@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize("hosts", ["abc", "aabbb"])
def test_results_and_residuals_add_up_to_the_exact_total(hosts, op, compress):
    calls, inputs = 20, [noise(rank, 3000) for rank in range(len(hosts))]

    async def rank(ctx):
        residual, total = aiocoll.Residual(), np.zeros(3000)
        for _ in range(calls):
            total += await ctx.allreduce(inputs[ctx.rank].copy(), op, compress=compress, residual=residual)
        return total, error_in(residual)

    totals, errors = zip(*simulate(rank, hosts, chunk_size="1K"), strict=True)
    lacking = calls * exact_result(inputs, op) - totals[0]
    np.testing.assert_allclose(lacking, exact_result(errors, op), atol=5e-5)
    assert (np.abs(lacking) <= 2 * error_bound(inputs, compress, op)).all()


@in_each_format
def test_many_arrays_lose_nothing_even_across_a_shrink(compress):
    def arrays(rank):
        shapes = [(3,), (200,), (100_000,), (100_000,), (600, 500), (5, 5)]
        return [noise([rank, index], shape) for index, shape in enumerate(shapes)]

    async def rank(ctx):
        residual = aiocoll.Residual()
        first = await ctx.allreduce_many(arrays(ctx.rank), compress=compress, residual=residual)
        await ctx.barrier()
        if ctx.rank == 3:
            kill(ctx)
            return None
        async with await ctx.shrink(exclude=[3]) as smaller:
            # With zeros, all that comes is what the residuals held.
            zeros = [np.zeros_like(array) for array in first]
            rest = await smaller.allreduce_many(zeros, compress=compress, residual=residual)
        return first, rest

    # Rank 3 is beyond the lanes, so it has rounded nothing.
    first, rest = simulate(rank, "abcc")[0]
    for index, inputs in enumerate(zip(*map(arrays, range(4)), strict=True)):
        lacking = exact_result(inputs) - first[index]
        assert np.abs(lacking - rest[index]).max() < np.abs(lacking).max() / 20


def test_an_error_is_not_counted_twice_when_the_lanes_change():
    async def rank(ctx):
        residual, total = aiocoll.Residual(), np.zeros(1000)
        async with await ctx.subgroup([0, 1, 2, 3]) as same, await ctx.subgroup([1, 0, 3, 2]) as swapped:
            for group in same, same, swapped, swapped:
                total += await group.allreduce(noise(ctx.rank), compress="int8", residual=residual)
        return total, error_in(residual)

    totals, errors = zip(*simulate(rank, "aabb"), strict=True)
    exact = 4 * exact_result([noise(rank) for rank in range(4)])
    np.testing.assert_allclose(totals[0] + sum(errors), exact, atol=1e-5)


@in_each_format
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_it_keeps_nothing_that_is_not_finite(value, compress):
    async def rank(ctx):
        residual, buf = aiocoll.Residual(), noise(ctx.rank)
        buf[:: 100 + ctx.rank] = value
        assert not np.isfinite(await ctx.allreduce(buf, compress=compress, residual=residual)).all()
        assert np.isfinite(await ctx.allreduce(noise(ctx.rank), compress=compress, residual=residual)).all()

    simulate(rank)


@pytest.mark.parametrize("fault", ["cancel", "timeout", "mismatch", "death"])
def test_a_call_that_fails_leaves_it_unchanged_and_free(fault):
    async def rank(ctx):
        residual = await used_once(ctx)
        await ctx.allreduce(noise(ctx.rank, 20_000), compress="int8", residual=residual)  # now it has a spare
        before, twin = pickle.dumps(residual), copy.deepcopy(residual)
        await ctx.barrier()
        if ctx.rank == 2 and fault != "mismatch":
            (kill if fault == "death" else stall)(ctx, after_bytes="15K")
        op = "avg" if fault == "mismatch" and ctx.rank == 2 else "sum"
        call = ctx.allreduce(noise(7, 20_000), op, compress="int8", residual=residual, timeout=2)
        with pytest.raises((aiocoll.AiocollError, TimeoutError)):
            await asyncio.wait_for(call, 1 if fault == "cancel" else None)
        assert pickle.dumps(residual) == before
        if ctx.rank == 2:
            return resume(ctx) if fault in ("cancel", "timeout") else None
        async with await ctx.subgroup([0, 1]) as pair:
            results = [
                await pair.allreduce(noise(ctx.rank, 20_000), compress="int8", residual=each)
                for each in (residual, twin, None)
            ]
        return np.array_equal(results[0], results[1]), np.array_equal(results[0], results[2])

    assert simulate(rank, chunk_size="2K")[:2] == [(True, False)] * 2


def test_a_cancellation_that_comes_after_the_end_but_before_the_result_undoes_it():
    async def rank(ctx):
        residual = await used_once(ctx)
        before = pickle.dumps(residual)
        call = ctx.allreduce(noise(9, 20_000), compress="int8", residual=residual)
        await asyncio.sleep(1)
        assert pickle.dumps(residual) != before
        task = asyncio.create_task(call)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert pickle.dumps(residual) == before

    simulate(rank)


def test_two_calls_at_once_are_refused():
    async def rank(ctx):
        residual = aiocoll.Residual()
        first = ctx.allreduce(noise(ctx.rank, 20_000), compress="int8", residual=residual)
        with pytest.raises(ValueError, match="in use by a call that has not ended; await"):
            ctx.allreduce(noise(0, 20_000), compress="int8", residual=residual, tag="other")
        await first
        assert pickle.dumps(residual) == pickle.dumps(await used_once(ctx))

    simulate(rank)


@pytest.mark.parametrize("hosts", ["ab", "aa"])
def test_it_serves_one_type_shape_and_format(hosts):
    async def rank(ctx):
        residual = await used_once(ctx)
        for call, buf, compress, named in [
            (ctx.allreduce, noise(0, (2, 10_000)), "int8", r"float32\[2,10000\] in int8"),
            (ctx.allreduce, noise(0, 20_000, np.float64), "int8", r"float64\[20000\] in int8"),
            (ctx.allreduce, noise(0, 20_000), "bfloat16", r"float32\[20000\] in bfloat16"),
            (ctx.allreduce_many, [noise(0, 20_000)], "int8", r"\[float32\[20000\]\] with digest .*"),
        ]:
            message = rf"error of float32\[20000\] in int8, but this call has {named}; give it a new Residual"
            with pytest.raises(ValueError, match=message):
                call(buf, compress=compress, residual=residual)
        await ctx.allreduce(noise(0, 20_000), compress="int8", residual=residual)

    simulate(rank, hosts)
