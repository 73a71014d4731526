"""Reshards a real model from a trainer cut by rows to servers cut for tensor parallelism.

\b
host   a full run on this host, against one flat broadcast of as many bytes
link   full runs and deltas over shaped links, against gathering and broadcasting on Gloo; needs root
plan   planning among 256 simulated ranks

Rounds are interleaved, and after each transfer every server compares all bits with the trainer's.
"""

import asyncio
import json
import os
import secrets
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import click
import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from stream import bits, tick

import aiocoll
from aiocoll import Shard
from aiocoll.testing import Network

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.hosts import Cluster

CHANGED = 0.02
PORT = 29517


class Shape(NamedTuple):
    """The trainer's ranks come first, and then each server's."""

    trainers: int
    servers: int
    ranks_each: int

    @property
    def size(self):
        return self.trainers + self.servers * self.ranks_each

    def __str__(self):
        return f"{self.trainers} to {self.servers}x{self.ranks_each}"

    def box(self, rank, name, shape):
        """FSDP2 cuts rows. Servers cut matrices as Megatron-LM does, and each of their ranks has the rest."""
        if rank < self.trainers:
            axis, place, count = 0, rank, self.trainers
        else:
            axis, place = int("c_attn" in name or "c_fc" in name), (rank - self.trainers) % self.ranks_each
            place, count = (place, self.ranks_each) if len(shape) == 2 else (0, 1)
        return tuple(
            slice(n * place // count, n * (place + 1) // count) if at == axis else slice(0, n)
            for at, n in enumerate(shape)
        )


class Rank:
    """A trainer has float32. A server wants `dtype`, and keeps what it should get, to compare."""

    def __init__(self, ctx, shape, path, dtype):
        self.ctx, self.shape, self.dtype, self.version = ctx, shape, np.dtype(dtype), 0
        self.is_trainer = ctx.rank < shape.trainers
        self.model = {
            name: a for name, a in sorted(load_file(path).items()) if not name.endswith(".attn.bias")
        }
        self.nbytes = sum(array.size for array in self.model.values()) * self.dtype.itemsize
        self.boxes = {name: shape.box(ctx.rank, name, array.shape) for name, array in self.model.items()}
        self.shards = {
            name: Shard(
                array[self.boxes[name]].astype(np.float32 if self.is_trainer else dtype),
                offset=[side.start for side in self.boxes[name]],
                global_shape=array.shape,
            )
            for name, array in self.model.items()
        }

    async def plan(self, sets=1):
        self.sets = [self.shards] + [
            {
                name: Shard(s.array.copy(), offset=s.offset, global_shape=s.global_shape)
                for name, s in self.shards.items()
            }
            for _ in range(sets - 1)
        ]
        return await self.ctx.plan_reshard(**{"have" if self.is_trainer else "want": self.shards})

    def train(self):
        """Moves 2% of the values, at random, by a step of bfloat16 or two."""
        self.version += 1
        rng = np.random.default_rng(self.version)
        for name, array in self.model.items():
            places = rng.choice(array.size, round(CHANGED * array.size), replace=False, shuffle=False)
            array.reshape(-1).view(np.uint32)[places] += 1 << 16
            if self.is_trainer:
                self.shards[name].array[...] = array[self.boxes[name]]

    def check(self, shards):
        for name, array in self.model.items():
            expected = array[self.boxes[name]].astype(self.dtype)
            if not self.is_trainer and not np.array_equal(bits(shards[name].array), bits(expected)):
                raise RuntimeError(f"{name} did not arrive bit for bit")

    async def timed(self, transfer):
        lateness, stop = [], asyncio.Event()
        await self.ctx.barrier()
        ticker = None if self.is_trainer else asyncio.create_task(tick(lateness, stop))
        start = time.perf_counter()
        report = await transfer()
        seconds = time.perf_counter() - start
        stop.set()
        if ticker:
            await ticker
        await self.ctx.barrier()  # checking must not take a core from a rank that is still timed
        sent = report.bytes_sent if self.is_trainer and isinstance(report, aiocoll.ReshardReport) else 0
        return {"seconds": seconds, "lateness": lateness, "sent": sent}

    async def reshard(self, plan, alternates=False, **options):
        self.train()
        if alternates:
            self.sets.reverse()
        out = None if self.is_trainer else self.sets[0]
        result = await self.timed(lambda: plan.run(out=out, **options))
        self.check(self.sets[0])
        return result


async def race(rounds, methods):
    results = {name: [] for name in methods}
    for _ in range(rounds + 1):
        for name, method in methods.items():
            results[name].append(await method())
    return {name: each[1:] for name, each in results.items()}  # the first round pages memory in


async def on_one_host(ctx, shape, path, rounds):
    rank = Rank(ctx, shape, path, np.float32)
    copying, direct = await rank.plan(), await rank.plan()
    firsts = [0, *range(shape.trainers, shape.size, shape.ranks_each)]
    group = await ctx.split(0 if ctx.rank in firsts else None)
    whole = np.ones(rank.nbytes if group else 0, np.uint8)

    async def flat():
        whole[:] += 1
        return await rank.timed(lambda: group.broadcast(whole) if group else asyncio.sleep(0))

    methods = {
        "flat broadcast": flat,
        "full": lambda: rank.reshard(copying),
        "full, no copy": lambda: rank.reshard(direct, keep_copy=False),
    }
    return rank.nbytes, await race(rounds, methods)


async def over_links(index, shape, path, rounds, address, token):
    os.environ.update(GLOO_SOCKET_IFNAME="eth0", OMP_NUM_THREADS="1", TORCH_CPP_LOG_LEVEL="ERROR")
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", f"tcp://{address}:{PORT + 1}", rank=index, world_size=shape.size)
    trainers = dist.new_group(range(shape.trainers))
    audience = dist.new_group([0, *range(shape.trainers, shape.size)])
    async with aiocoll.connect(f"tcp://{address}:{PORT}", rank=index, size=shape.size, token=token) as ctx:
        rank = Rank(ctx, shape, path, ml_dtypes.bfloat16)
        plan = await rank.plan(sets=2)
        # Each tensor is padded to equal shards, as FSDP2 pads it.
        wholes = {
            name: torch.zeros(
                shape.trainers, -(-len(a) // shape.trainers), *a.shape[1:], dtype=torch.bfloat16
            )
            for name, a in rank.model.items()
        }

        def gather_and_broadcast():
            sent = []
            for name, whole in wholes.items():
                if rank.is_trainer:
                    rows = torch.from_numpy(rank.shards[name].array)
                    whole[index, : len(rows)] = rows
                    dist.gather(whole[index], list(whole) if index == 0 else None, 0, trainers)
                if index == 0 or not rank.is_trainer:
                    sent.append(dist.broadcast(whole, 0, audience, async_op=True))
            for work in sent:
                work.wait()

        methods = {
            "Gloo": lambda: rank.timed(lambda: asyncio.to_thread(gather_and_broadcast)),
            "full": lambda: rank.reshard(plan),
            "delta": lambda: rank.reshard(plan, delta=True),
            "delta, two sets": lambda: rank.reshard(plan, alternates=True, delta=True),
        }
        results = await race(rounds, methods)
    dist.destroy_process_group()
    return rank.nbytes, results


def summarise(shape, outcomes, link_rate=None):
    """A row for each method. The first is the peer."""
    nbytes, by_rank = outcomes[0][0], [results for _, results in outcomes]

    def by_round(method, key, combine):
        return [
            combine(each[key] for each in ranks) for ranks in zip(*(r[method] for r in by_rank), strict=True)
        ]

    peer = by_round(next(iter(by_rank[0])), "seconds", max)
    for method in by_rank[0]:
        seconds = by_round(method, "seconds", max)
        lateness = [late for results in by_rank for each in results[method] for late in each["lateness"]]
        row = {
            "ranks": str(shape),
            "method": method,
            "ms": statistics.median(seconds) * 1e3,
            "x peer": float(np.median(np.divide(peer, seconds))),
            "% sent": 100 * statistics.median(by_round(method, "sent", sum)) / nbytes,
            "late p99 ms": float(np.percentile(lateness, 99)) * 1e3,
        }
        yield row | (
            {"% of link": 100 * nbytes / statistics.median(seconds) / link_rate} if link_rate else {}
        )


def measure_host(path, rounds, shapes, transport):
    for shape in shapes:
        yield from summarise(
            shape, aiocoll.spawn(on_one_host, shape.size, shape, path, rounds, transport=transport)
        )


def measure_link(path, rounds, shapes, mbits):
    """The trainer's ranks share a host, and so one link. Each server has a host."""
    for shape in shapes:
        hosts = [0] * shape.trainers + [1 + n // shape.ranks_each for n in range(shape.size - shape.trainers)]
        with Cluster(1 + shape.servers, rate=f"{mbits}mbit") as cluster:
            args = shape, path, rounds, cluster.address(0), secrets.token_hex()
            started = [cluster.start(host, in_namespace, rank, *args) for rank, host in enumerate(hosts)]
            yield from summarise(shape, [result() for result in started], mbits * 1e6 / 8)


def in_namespace(*args):
    return aiocoll.run(over_links(*args))


def measure_planning(tensors, ranks, cuts):
    """A mixture of experts: `cuts` ranks have a tensor's rows, and two want half its columns each."""
    half, memory = ranks // 2, np.empty((tensors, 16, 16), np.float16)
    rows = np.empty((16 // cuts, 16), np.float32)
    have, want = [{} for _ in range(ranks)], [{} for _ in range(ranks)]
    for index in range(tensors):
        name = f"layers.{index // 768}.experts.{index // 3 % 256}.w{index % 3}.weight"
        for cut in range(cuts):
            have[(index * cuts + cut) % half][name] = Shard(
                rows, offset=(cut * len(rows), 0), global_shape=(16, 16)
            )
        for cut in range(2):
            columns = memory[index].reshape(2, 16, 8)[cut]
            want[half + (index * 2 + cut) % half][name] = Shard(
                columns, offset=(0, 8 * cut), global_shape=(16, 16)
            )
    times = []

    async def rank(ctx):
        await ctx.plan_reshard()  # makes the links
        await ctx.barrier()
        times.append(time.perf_counter())
        await ctx.plan_reshard(have[ctx.rank], want[ctx.rank])
        times.append(time.perf_counter())

    Network().run(rank, ranks)
    seconds, boxes = times[-1] - times[0], tensors * (cuts + 2)
    return {
        "ranks": ranks,
        "tensors": tensors,
        "boxes": boxes,
        "s": seconds,
        "us a box": seconds / boxes * 1e6,
    }


def show(title, rows):
    click.echo(f"\n{title}")
    for index, row in enumerate(rows):
        if not index:
            click.echo("".join(f"{key:>17}" for key in row))
        click.echo("".join(f"{v:17.2f}" if isinstance(v, float) else f"{v:>17}" for v in row.values()))
        yield row


def parse_shapes(context, parameter, values):
    try:
        shapes = [Shape(*map(int, value.split(","))) for value in values]
    except (TypeError, ValueError):
        shapes = [Shape(0, 0, 0)]
    if min(map(min, shapes), default=1) < 1:
        raise click.BadParameter("give three numbers of 1 or more, such as 2,1,2")
    return shapes


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(["host", "link", "plan"]))
@click.option("--model", default="distilbert/distilgpt2", help="On Hugging Face, or a .safetensors file.")
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=parse_shapes,
    help="Trainer ranks, servers, and ranks of each.",
)
@click.option("--rounds", type=click.IntRange(1), default=5)
@click.option("--transport", type=click.Choice(["shm", "tcp"]), default="shm", help="For host.")
@click.option("--mbits", type=click.IntRange(1), default=1000, help="For link.")
@click.option("--tensors", type=click.IntRange(4), default=50_000, help="For plan.")
@click.option("--ranks", type=click.IntRange(16), default=256, help="For plan.")
@click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write the rows here."
)
def main(parts, model, shapes, rounds, transport, mbits, tensors, ranks, json_path):
    parts, tables = parts or ("host", "link", "plan"), {}
    if set(parts) != {"plan"}:
        path = model if model.endswith(".safetensors") else hf_hub_download(model, "model.safetensors")
    if "host" in parts:
        rows = measure_host(path, rounds, shapes or [Shape(1, 1, 1), Shape(2, 1, 2)], transport)
        tables["host"] = list(show(f"One host, {transport}, float32", rows))
    if "link" in parts:
        rows = measure_link(path, rounds, shapes or [Shape(1, 1, 1), Shape(2, 1, 2), Shape(2, 2, 2)], mbits)
        tables["link"] = list(show(f"{mbits} Mbit/s, float32 to bfloat16, {CHANGED:.0%} changed", rows))
    if "plan" in parts:
        cases = (tensors // 4, 2), (tensors // 2, 2), (tensors, 2), (tensors, 8)
        rows = (measure_planning(count, ranks // 2 * 2, cuts) for count, cuts in cases)
        tables["plan"] = list(show("Planning, all ranks together on one core", rows))
    if json_path:
        json_path.write_text(json.dumps(tables, indent=1))


if __name__ == "__main__":
    main()
