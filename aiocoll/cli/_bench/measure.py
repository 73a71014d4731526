"""Times and checks one row of `aiocoll bench`. Every rank takes part, and gets the same row."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import perf_counter
from typing import TypeAlias

import numpy as np

import aiocoll
from aiocoll.cli._bench.workloads import Array, Case, Trial, Workload

MAX_ITERATIONS = 1_000_000
_FEWEST_ITERATIONS = 5

_Step: TypeAlias = Callable[[], Awaitable[object]]


@dataclass(frozen=True)
class Effort:
    warmup: int
    iterations: int | None  # None: as many as fit in `seconds`
    seconds: float
    check: bool
    rewrite: bool = True


@dataclass(frozen=True)
class Row:
    size: int
    count: int
    type: str
    op: str | None
    iterations: int
    time_us: float
    p50_us: float
    p99_us: float
    algbw_gb_per_s: float
    busbw_gb_per_s: float
    wrong: int | None  # elements, over all ranks; None if not checked


async def measure(ctx: aiocoll.Context, workload: Workload, case: Case, effort: Effort) -> Row:
    trial = workload.prepare(ctx, case)
    trial.reset()
    step = _rewrite_and_call(trial) if effort.rewrite and workload.has_data else trial.call
    await _time_steps(ctx, step, effort.warmup)
    iterations = effort.iterations or await _iterations_within(ctx, step, effort.seconds)
    durations = await _time_steps(ctx, step, iterations)

    mean = await _slowest(ctx, durations.mean())
    p50, p99 = np.percentile(await ctx.allreduce(durations, "max"), [50, 99])
    size = case.count * case.dtype.itemsize
    algbw = size / mean / 1e9
    return Row(
        size=size,
        count=case.count,
        type=case.dtype.name,
        op=case.op if workload.has_op else None,
        iterations=iterations,
        time_us=mean * 1e6,
        p50_us=float(p50) * 1e6,
        p99_us=float(p99) * 1e6,
        algbw_gb_per_s=algbw,
        busbw_gb_per_s=algbw * workload.bus_factor(ctx.size),
        wrong=await _count_wrong(ctx, trial) if effort.check and workload.has_data else None,
    )


def _rewrite_and_call(trial: Trial) -> _Step:
    """A buffer that is sent again unchanged stays in the reader's cache, which no real program's does."""
    rewrite, call = trial.rewriter(), trial.call

    def step() -> Awaitable[object]:
        rewrite()
        return call()

    return step


async def _time_steps(ctx: aiocoll.Context, step: _Step, count: int) -> Array:
    stamps = [0.0] * (count + 1)
    await ctx.barrier()
    stamps[0] = perf_counter()
    for index in range(1, count + 1):
        await step()
        stamps[index] = perf_counter()
    return np.diff(stamps)


async def _iterations_within(ctx: aiocoll.Context, step: _Step, seconds: float) -> int:
    count = 1
    while True:
        elapsed = await _slowest(ctx, (await _time_steps(ctx, step, count)).sum())
        if elapsed >= seconds / 20 or count >= MAX_ITERATIONS:
            return int(np.clip(count * seconds / elapsed, _FEWEST_ITERATIONS, MAX_ITERATIONS))
        count *= 4


async def _slowest(ctx: aiocoll.Context, seconds: float) -> float:
    return float((await ctx.allreduce(np.array([seconds]), "max"))[0])


async def _count_wrong(ctx: aiocoll.Context, trial: Trial) -> int:
    trial.reset()
    await trial.call()
    wrong = trial.count_wrong()
    # The count travels by the library under test, which must not be able to hide this rank's own.
    return max(wrong, int((await ctx.allreduce(np.array([wrong])))[0]))
