"""Races allreduce against Gloo on hosts that are network namespaces, with links shaped by `tc tbf`.

It needs root and iproute2. The hosts share this machine's processors, and their links have no delay.
The rate counts headers, which leaves 95.6% for payload; a link that was idle may send a burst of 128 KiB.
"""

import contextlib
import importlib.util
import json
import os
import secrets
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

import aiocoll
from aiocoll.cli._types import SIZE

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.hosts import Cluster


class Layout(NamedTuple):
    hosts: int
    ranks: int
    """Numbered round-robin over the hosts."""
    interfaces: int = 1
    gloo: bool = False
    collective: str = "allreduce"
    streams: tuple[int, ...] = ()
    """Further contenders: aiocoll with each of these as `tcp_streams`."""


LAYOUTS = {
    "2-hosts": Layout(2, 2),
    "8-hosts": Layout(8, 8, gloo=True),
    "4-hosts-of-2": Layout(4, 8, gloo=True),
    "2-interfaces": Layout(2, 2, interfaces=2),
}


def can_make_hosts():
    return os.geteuid() == 0 and shutil.which("tc") is not None


def join_gloo(stack, store, rank, size):
    """Returns `torch`, with a default group on Gloo until `stack` closes."""
    import torch.distributed

    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=size)
    stack.callback(torch.distributed.destroy_process_group)
    return torch


def gloo_contender(stack, store, rank, layout):
    torch = join_gloo(stack, store, rank, layout.ranks)
    dist = torch.distributed

    async def run(buf):
        tensor = torch.from_numpy(buf)
        dist.broadcast(tensor, 0) if layout.collective == "broadcast" else dist.all_reduce(tensor)

    return run


async def be_rank(rank, layout, host, token, gloo_store, nbytes, rounds):
    """Each round's start and end, by contender. They take turns, after a round that is not counted."""
    async with contextlib.AsyncExitStack() as stack:
        options = {"rank": rank, "size": layout.ranks, "token": token}
        options["interface"] = "eth" if layout.interfaces > 1 else None
        contenders = {}
        for streams in *layout.streams, None:
            joining = aiocoll.connect(
                f"tcp://{host}:{29500 + (streams or 0)}", tcp_streams=streams, **options
            )
            ctx = await stack.enter_async_context(joining)
            contenders[f"tcp_streams={streams}" if streams else "aiocoll"] = getattr(ctx, layout.collective)
        if gloo_store:
            contenders["gloo"] = gloo_contender(stack, gloo_store, rank, layout)

        pattern = np.arange(nbytes // 4, dtype=np.float32) % 251
        fresh, buf = pattern + rank, pattern.copy()
        total = pattern * layout.ranks + sum(range(layout.ranks))
        times = {name: [] for name in contenders}
        for _ in range(1 + rounds):
            for name, run in contenders.items():
                await ctx.barrier()
                began = time.monotonic()
                buf[...] = fresh
                await run(buf)
                times[name].append((began, time.monotonic()))
                await ctx.barrier()
                if not np.array_equal(buf, pattern if layout.collective == "broadcast" else total):
                    raise SystemExit(f"{name} returned a wrong result")
        return {name: spans[1:] for name, spans in times.items()}


def race(cluster, layout, size, rounds, gloo):
    """Median seconds by contender, from the first rank's start to the last one's end: they share a clock."""
    with tempfile.TemporaryDirectory() as folder:
        gloo_store = Path(folder, "store").as_uri() if layout.gloo and gloo else None
        shared = layout, cluster.address(0), secrets.token_hex(), gloo_store, size, rounds
        started = [cluster.start(rank % layout.hosts, be_rank, rank, *shared) for rank in range(layout.ranks)]
        results = [result() for result in started]
    return {
        name: statistics.median(
            max(ended for _, ended in spans) - min(began for began, _ in spans)
            for spans in zip(*(result[name] for result in results), strict=True)
        )
        for name in results[0]
    }


def check_needs(size, gloo):
    if size < 4:
        raise click.UsageError("--size must be at least 4")
    if not can_make_hosts():
        raise click.UsageError("network namespaces need root and iproute2")
    if gloo and not importlib.util.find_spec("torch"):
        raise click.UsageError("Gloo needs torch; install it, or pass --no-gloo")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("layouts", nargs=-1, type=click.Choice(list(LAYOUTS)))
@click.option("--size", type=SIZE, default="16MiB")
@click.option("--mbits", "rate", type=click.IntRange(1), default=200, help="Of each interface, a second.")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--gloo/--no-gloo", default=True)
@click.option("--json", "report", type=click.File("w", lazy=False), help="Also write the figures here.")
def main(layouts, size, rate, rounds, gloo, report):
    check_needs(size, gloo)
    print(f"allreduce of {size:,} bytes, {rate} Mbit/s an interface, median of {rounds}")
    seconds, bus = {}, {}
    for name in layouts or LAYOUTS:
        layout = LAYOUTS[name]
        with Cluster(layout.hosts, layout.interfaces, f"{rate}mbit") as cluster:
            seconds[name] = race(cluster, layout, size, rounds, gloo)
        for contender, took in seconds[name].items():
            mbits = bus[name, contender] = 2 * (layout.ranks - 1) / layout.ranks * size * 8e-6 / took
            share = f"{mbits / rate:6.1%} of one link"
            print(f"{name:13} {contender:8} {took:7.3f} s  bus {mbits:7.1f} Mbit/s  {share}", flush=True)
    ratios = {
        f"{' '.join(one)} / {' '.join(other)}": bus[one] / bus[other]
        for one, other in [
            (("8-hosts", "aiocoll"), ("8-hosts", "gloo")),
            (("8-hosts", "aiocoll"), ("2-hosts", "aiocoll")),
            (("4-hosts-of-2", "aiocoll"), ("4-hosts-of-2", "gloo")),
            (("2-interfaces", "aiocoll"), ("2-hosts", "aiocoll")),
        ]
        if one in bus and other in bus
    }
    for name, ratio in ratios.items():
        print(f"{ratio:5.2f}×  {name}")
    if report:
        json.dump({"seconds": seconds, "ratios": ratios}, report, indent=1)


if __name__ == "__main__":
    main()
