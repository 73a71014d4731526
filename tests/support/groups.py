"""Running a test's ranks on each transport and loop, with inputs that tell ranks and elements apart."""

import asyncio
import gc
from typing import NamedTuple

import numpy as np
import pytest
import uvloop

import aiocoll
from aiocoll.testing import run_ranks

LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}
# Long enough for a busy machine, short enough to tell a prompt answer from a hang.
PATIENCE = 20
# Elements of float64 that go by offer and grant, in many frames.
LARGE = 400_000


def run_strictly(main, loop="uvloop", *, debug=False):
    """Run a coroutine on a new loop. Whatever reaches the loop's exception handler is a failure."""
    reports = []
    with asyncio.Runner(loop_factory=LOOPS[loop], debug=debug) as runner:
        runner.get_loop().set_exception_handler(lambda _, report: reports.append(report))
        result = runner.run(main)
        gc.collect(1)
    assert not reports
    return result


class Setup(NamedTuple):
    transport: str
    loop: str

    def __call__(self, fn, size, **options):
        """Run `fn(ctx)` as each of `size` ranks in this process."""
        options = {"transport": self.transport, "timeout": PATIENCE, **options}
        return run_strictly(run_ranks(fn, size, **options), self.loop)


def _on(*setups):
    return pytest.mark.parametrize("run", [Setup(*setup.split("-")) for setup in setups], ids=setups)


on_both_loops = _on("inproc-asyncio", "inproc-uvloop")
on_every_link = _on("inproc-asyncio", "shm-uvloop", "tcp-asyncio", "tcp-uvloop")
between_processes = pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.slow)])


def values(rank, shape, dtype=np.float64):
    """Small whole numbers, so that sums are exact in any order."""
    period = (np.arange(251) * (2 * rank + 1) + rank) % 251
    return np.resize(period.astype(dtype), shape)


def total(size, shape, dtype=np.float64):
    return np.array(sum(values(rank, shape) for rank in range(size))).astype(dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


async def assert_usable(ctx):
    assert_same(await ctx.allreduce(values(ctx.rank, 100)), total(ctx.size, 100))


async def persist(ctx, count):
    """An allreduce, repeated as the manual says until it has succeeded everywhere. Returns the errors."""
    errors = []
    while True:
        result = None
        try:
            result = await ctx.allreduce(values(ctx.rank, count))
            assert_same(result, total(ctx.size, count))
        except (aiocoll.DataLostError, aiocoll.AbortedError) as error:
            errors.append(error)
        if await ctx.agree(result is not None):
            return errors
