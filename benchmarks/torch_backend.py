"""Times dist.all_reduce and a DDP step on the backends "gloo" and "aiocoll", in interleaved rounds."""

import os
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import aiocoll.torch
from aiocoll._settings.units import parse_size

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.hosts import Cluster

BACKENDS = ("gloo", "aiocoll")
MOST_CALLS = 200


def slowest_rank(seconds):
    seconds = torch.tensor(seconds)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def time_all_reduce(group, nbytes):
    size, calls = dist.get_world_size(), max(3, min(MOST_CALLS, 2**26 // max(nbytes, 1)))
    pattern = torch.arange(max(1, nbytes // 4)) % 1021 + 1.0
    fresh, tensor = pattern * (dist.get_rank() + 1), torch.zeros_like(pattern)
    for _ in range(2):  # the second finds every rank awake
        dist.barrier(group)
    start = time.perf_counter()
    for _ in range(calls):
        tensor.copy_(fresh)
        dist.all_reduce(tensor, group=group)
    seconds = slowest_rank((time.perf_counter() - start) / calls)
    torch.testing.assert_close(tensor, pattern * sum(range(size + 1)), rtol=0, atol=0)
    return seconds


class Trainer:
    def __init__(self, group, width, batch, hook=None):
        torch.manual_seed(0)
        layers = [part for _ in range(6) for part in (torch.nn.Linear(width, width), torch.nn.ReLU())]
        self.model = DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group)
        if hook:
            self.model.register_comm_hook(None, hook)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.inputs = torch.randn(batch, width, generator=torch.Generator().manual_seed(dist.get_rank()))
        self.time_steps()  # DDP settles its buckets in the first two

    def time_steps(self, steps=3):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            (self.model(self.inputs) - 1).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()  # last, so that all trainers find malloc in the same state
        return slowest_rank((time.perf_counter() - start) / steps)


def report(label, rounds):
    if dist.get_rank() == 0:
        gloo, ours = (statistics.median(column) * 1e6 for column in zip(*rounds, strict=True))
        ratios = [theirs / own for theirs, own in rounds]
        spread = f"(from {min(ratios):.2f} to {max(ratios):.2f})"
        click.echo(f"{label:32}{gloo:12,.1f}{ours:12,.1f}{statistics.median(ratios):8.2f}  {spread}")


def race(rank, ranks, folder, sizes, rounds, width, batch, transport):
    torch.set_num_threads(1)
    dist.init_process_group("aiocoll", f"file://{folder}/store", rank=rank, world_size=ranks)
    groups = [dist.new_group(backend="gloo"), dist.new_group(pg_options={"transport": transport})]
    for size in sizes:
        times = [
            [time_all_reduce(group, parse_size(size, "size")) for group in groups] for _ in range(rounds + 1)
        ]
        report(f"all_reduce, {size}", times[1:])  # the first round warms up
    if width:
        trainers = [Trainer(group, width, batch) for group in groups]
        trainers.append(Trainer(groups[0], width, batch, noop_hook))
        times = [[trainer.time_steps() for trainer in trainers] for _ in range(rounds)]
        theirs, ours, _ = (trainer.model.state_dict() for trainer in trainers)
        torch.testing.assert_close(ours, theirs)
        parameters = sum(map(torch.numel, ours.values()))
        report(f"DDP step, {parameters / 1e6:.1f}M parameters", [(gloo, own) for gloo, own, _ in times])
        report("DDP step, sending nothing", [(gloo, silent) for gloo, _, silent in times])
    dist.destroy_process_group()


def race_on_a_host(environment, *args):
    os.environ.update(environment)
    aiocoll.torch.register()
    race(*args)


def race_between_hosts(rate, ranks, *args):
    environment = {"GLOO_SOCKET_IFNAME": "eth0", "AIOCOLL_TOKEN": secrets.token_hex()}
    with Cluster(ranks, rate=f"{rate}mbit") as cluster:
        for result in [cluster.start(h, race_on_a_host, environment, h, ranks, *args) for h in cluster.hosts]:
            result()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--ranks", type=click.IntRange(2, 8), default=2)
@click.option("--sizes", default="8B,1KiB,64KiB,1MiB,16MiB,64MiB", help="Of float32, for all_reduce.")
@click.option("--rounds", type=click.IntRange(1), default=9)
@click.option("--width", type=click.IntRange(0), default=2048, help="Of the six layers; 0 leaves out DDP.")
@click.option("--batch", type=click.IntRange(1), default=8)
@click.option("--transport", type=click.Choice(["shm", "tcp"]), default="shm", help="For aiocoll.")
@click.option(
    "--rate", type=click.IntRange(1), help="As root: a host for each rank, on links of so many Mbit/s."
)
def main(ranks, sizes, rounds, width, batch, transport, rate):
    sizes = [size.strip() for size in sizes.split(",") if size.strip()]
    try:
        for size in sizes:
            parse_size(size, "--sizes")
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    transport = "tcp" if rate else transport
    link = f"{transport} at {rate} Mbit/s" if rate else transport
    click.echo(f"{ranks} ranks, batch {batch}, aiocoll on {link}; µs, medians of {rounds} rounds")
    click.echo(f"{'':32}{BACKENDS[0]:>12}{BACKENDS[1]:>12}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as folder:
        args = ranks, folder, sizes, rounds, width, batch, transport
        if rate:
            race_between_hosts(rate, *args)
        else:
            os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "AIOCOLL_ADVERTISE": "127.0.0.1"}
            torch.multiprocessing.start_processes(race, args, ranks, start_method="fork")


if __name__ == "__main__":
    main()
