"""Races compressed allreduce against the plain one and Gloo's, between network namespaces on shaped links.

It needs root and iproute2. The hosts share this machine's processors, and their links have no delay.
Each timed call first rewrites its float32 buffer with new numbers, as a backward pass would.
"""

import contextlib
import json
import secrets
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import click
import numpy as np
from hosts import Cluster, check_needs, join_gloo

import aiocoll
from aiocoll.cli._types import SIZE

PLAIN = "uncompressed"


def gloo_contenders(stack, store, rank, size):
    torch = join_gloo(stack, store, rank, size)

    async def allreduce(buf, dtype):
        """As DDP's hooks do it."""
        tensor = torch.from_numpy(buf)
        torch.distributed.all_reduce(cast := tensor.to(dtype))
        tensor.copy_(cast)

    return {
        "Gloo": partial(allreduce, dtype=torch.float32),
        "Gloo, cast to bfloat16": partial(allreduce, dtype=torch.bfloat16),
    }


async def be_rank(rank, size, store, token, gloo_store, nbytes, rounds):
    """By contender, each round's start, end and relative error. They take turns, after a round to warm up."""
    async with contextlib.AsyncExitStack() as stack:
        ctx = await stack.enter_async_context(aiocoll.connect(store, rank=rank, size=size, token=token))
        contenders = {
            PLAIN: ctx.allreduce,
            "bfloat16": partial(ctx.allreduce, compress="bfloat16"),
            "int8": partial(ctx.allreduce, compress="int8"),
            "int8 with a residual": partial(ctx.allreduce, compress="int8", residual=aiocoll.Residual()),
        }
        if gloo_store:
            contenders |= gloo_contenders(stack, gloo_store, rank, size)
        random, buf = np.random.default_rng(rank), np.zeros(nbytes // 4, np.float32)
        records = {name: [] for name in contenders}
        for _ in range(1 + rounds):
            fresh = random.standard_normal(len(buf), np.float32)
            exact = await ctx.allreduce(fresh.copy())
            for name, allreduce in contenders.items():
                await ctx.barrier()
                began = time.monotonic()
                buf[...] = fresh
                await allreduce(buf)
                ended = time.monotonic()
                await ctx.barrier()
                error = float(np.sqrt(np.square(buf - exact).sum() / np.square(exact).sum()))
                if not error < 0.02:
                    raise SystemExit(f"{name} returned a wrong result")
                records[name].append((began, ended, error))
        return {name: each[1:] for name, each in records.items()}


def measure(hosts, size, rate, rounds, gloo):
    """By contender, the median error, and the median time from the first rank's start to the last's end."""
    with tempfile.TemporaryDirectory() as folder, Cluster(hosts, rate=f"{rate}mbit") as cluster:
        gloo_store = Path(folder, "store").as_uri() if gloo else None
        shared = hosts, f"tcp://{cluster.address(0)}:29500", secrets.token_hex(), gloo_store, size, rounds
        results = [
            result() for result in [cluster.start(host, be_rank, host, *shared) for host in range(hosts)]
        ]
    figures = {}
    for name in results[0]:
        began, ended, errors = np.array([result[name] for result in results]).T
        seconds = statistics.median(ended.max(axis=1) - began.min(axis=1))
        figures[name] = {"seconds": float(seconds), "error": float(np.median(errors))}
    return figures


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--hosts", type=click.IntRange(2), default=4)
@click.option("--size", type=SIZE, default="16MiB")
@click.option(
    "--mbits", "rates", type=click.IntRange(1), multiple=True, default=[200, 1000], help="A second."
)
@click.option("--rounds", type=click.IntRange(1), default=7)
@click.option("--gloo/--no-gloo", default=True)
@click.option("--json", "report", type=click.File("w", lazy=False), help="Also write the figures here.")
def main(hosts, size, rates, rounds, gloo, report):
    check_needs(size, gloo)
    by_rate = {}
    for rate in rates:
        print(f"allreduce of {size:,} bytes on {hosts} hosts, {rate} Mbit/s, median of {rounds}", flush=True)
        figures = by_rate[rate] = measure(hosts, size, rate, rounds, gloo)
        for name, each in figures.items():
            each["speed-up"] = figures[PLAIN]["seconds"] / each["seconds"]
            took = f"{1e3 * each['seconds']:8.1f} ms {each['speed-up']:5.2f}×"
            print(f"{name:23}{took}  error {each['error']:.2%}")
    if report:
        json.dump(by_rate, report, indent=1)


if __name__ == "__main__":
    main()
