"""aiocoll against itself, in interleaved rounds: 16-bit types, many contexts, huge buffers, start-up."""

import asyncio
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import click
import ml_dtypes
import numpy as np

import aiocoll

MiB = 1 << 20
IMPORT = "import numpy, time; t = time.perf_counter(); import aiocoll; print(time.perf_counter() - t)"
CONNECT = """
import os, sys, time, aiocoll
async def main():
    open(os.path.join(sys.argv[1], os.environ["AIOCOLL_RANK"]), "w").close()
    while len(os.listdir(sys.argv[1])) < 8:
        time.sleep(0.005)
    began = time.monotonic()
    async with aiocoll.connect() as ctx:
        print(began, time.monotonic())
        await ctx.barrier()
aiocoll.run(main())
"""


async def timed(ctx, call, repeats):
    await ctx.barrier()
    began = time.perf_counter()
    for _ in range(repeats):
        await call()
    return float(await ctx.allreduce(np.array(time.perf_counter() - began), "max")) / repeats


async def ratio(ctx, rounds, first, second):
    """The median over rounds of the time of `first` over that of `second`. Each is (call, repeats)."""
    ratios = [await timed(ctx, *first) / await timed(ctx, *second) for _ in range(rounds + 1)]
    return statistics.median(ratios[1:])


def opposites(ctx, nbytes, dtype=np.float32):
    """Two ranks' values that sum to zero."""
    return np.full(nbytes // np.dtype(dtype).itemsize, 1.5 - 3 * ctx.rank, dtype)


def rewriter(buf):
    """Returns a call that restores `opposites`. It needs no copy of them, and costs the same for any type."""
    words = buf.view(np.uint64)
    return partial(words.fill, words[0])


def rewrite_and_allreduce(ctx, buf):
    rewrite = rewriter(buf)

    def step():
        rewrite()
        return ctx.allreduce(buf)

    return step


def check_zero(*buffers):
    if any(buf.view(np.uint8).any() for buf in buffers):
        raise SystemExit("an allreduce returned a wrong result")


async def halves(ctx, rounds, nbytes, dtype):
    half, single = opposites(ctx, nbytes, dtype), opposites(ctx, nbytes)
    repeats = max(2, 128 * MiB // nbytes)
    steps = [(rewrite_and_allreduce(ctx, buf), repeats) for buf in (half, single)]
    result = await ratio(ctx, rounds, *steps)
    check_zero(half, single)
    return result


async def contexts(ctx, rounds):
    eight = [await aiocoll.connect(name=f"context {number}") for number in range(8)]
    buffers = [opposites(ctx, 16 * MiB) for _ in eight]
    rewriters = list(map(rewriter, buffers))

    def rewrite_all():  # first in both cases, so that both find as much of the data in the caches
        for rewrite in rewriters:
            rewrite()

    async def one():
        rewrite_all()
        for buf in buffers:
            await ctx.allreduce(buf)

    async def all_at_once():
        rewrite_all()
        await asyncio.gather(*(each.allreduce(buf) for each, buf in zip(eight, buffers, strict=True)))

    result = await ratio(ctx, rounds, (one, 3), (all_at_once, 3))
    check_zero(*buffers)
    await asyncio.gather(*(each.close() for each in eight))
    return result


async def extra_memory(ctx, nbytes):
    buf = opposites(ctx, nbytes)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    await ctx.allreduce(buf)
    extra = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    check_zero(buf)
    return extra


async def huge(ctx, rounds, nbytes, smaller):
    buf = opposites(ctx, nbytes)
    calls = rewrite_and_allreduce(ctx, buf), rewrite_and_allreduce(ctx, buf[: smaller // 4])
    result = await ratio(ctx, rounds, (calls[0], 1), (calls[1], 5)) * smaller / nbytes
    check_zero(buf)
    return result


def seconds_to_connect():
    """From when all of 8 fresh processes have imported aiocoll until the last has its context."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "aiocoll", "run", "-n", "8", "--no-python", sys.executable, "-c"]
        lines = subprocess.check_output([*command, CONNECT, folder], cwd=folder, text=True).splitlines()
    began, ended = zip(*(map(float, line.split()[1:]) for line in lines), strict=True)
    return max(ended) - min(began)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rounds", type=click.IntRange(1), default=7)
@click.option("--huge", "huge_mib", type=click.IntRange(20), default=2048, help="The largest buffer, in MiB.")
def main(rounds, huge_mib):
    def row(what, figure):
        click.echo(f"| {what} | {figure} |")

    def on_two(fn, *args):
        return max(aiocoll.spawn(fn, 2, *args))

    row("measure", "figure")
    row("---", "---:")
    for dtype in np.float16, ml_dtypes.bfloat16:
        ratios = [on_two(halves, rounds, nbytes, dtype) for nbytes in (MiB // 16, MiB, 64 * MiB)]
        row(
            f"{dtype.__name__} ÷ float32, time at 64 KiB, 1 MiB, 64 MiB",
            ", ".join(f"{r:.2f}" for r in ratios),
        )
    row("eight contexts at once ÷ one, bytes a second at 16 MiB", f"{on_two(contexts, rounds):.2f}")
    row(f"extra memory at {huge_mib // 2} MiB", f"{on_two(extra_memory, huge_mib * MiB // 2):.1f} MiB")
    smaller = huge_mib * 200 // 2048
    row(
        f"time per byte, {huge_mib} MiB ÷ {smaller} MiB",
        f"{on_two(huge, rounds, huge_mib * MiB, smaller * MiB):.2f}",
    )
    imports = [float(subprocess.check_output([sys.executable, "-P", "-c", IMPORT])) for _ in range(rounds)]
    row("`import aiocoll` after NumPy", f"{statistics.median(imports) * 1e3:.0f} ms")
    row("8 ranks connect", f"{statistics.median(seconds_to_connect() for _ in range(rounds)) * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
