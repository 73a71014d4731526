"""Times how long DDP takes from the SIGKILL of a rank, in mid-step, to the survivors' next finished step.

The contenders take turns. `reconfigure` needs torch 2.14, and is told at no cost who has survived. torchrun
restarts all ranks on Gloo, and is spared the checkpoint that a real job would load. On Gloo, a rank that
is no neighbour of the dead one hears of it only by its timeout, which is 5 s here.
"""

import multiprocessing
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import click
import torch
import torch._dynamo  # which an optimizer would import in every rank
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import aiocoll.torch

VICTIM, KILLED_AT, WIDTH, TIMEOUT = 1, 3, 512, timedelta(seconds=5)


def train(folder, rank, recover=None, is_victim=False, steps=KILLED_AT + 1):
    """Notes in `folder` when the victim dies, and when each other rank has finished its last step."""
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def take_step(ddp, dies):
        optimizer.zero_grad()
        loss = ddp(torch.randn(8, WIDTH)).square().mean()
        if dies:
            (folder / "killed").write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        optimizer.step()

    ddp = DistributedDataParallel(model)
    try:
        for step in range(steps):
            take_step(ddp, is_victim and step == KILLED_AT)
    except RuntimeError:
        if recover is None:
            raise
        ddp._remove_autograd_hooks()
        recover()
        take_step(DistributedDataParallel(model), False)
    (folder / f"finished {rank}").write_text(str(time.monotonic()))
    dist.all_reduce(count := torch.ones(1))
    assert count == dist.get_world_size()
    dist.destroy_process_group()


def shrinking(folder, rank, ranks, backend):
    dist.init_process_group(backend, f"file://{folder}/store", TIMEOUT, ranks, rank)
    train(folder, rank, aiocoll.torch.shrink, rank == VICTIM)


def reconfiguring(folder, rank, ranks, backend):
    store = dist.FileStore(f"{folder}/store")
    dist.init_process_group(backend, None, TIMEOUT, ranks, rank, store, enable_reconfigure=True)

    def reconfigure(uuid, members):
        store.set(f"{uuid} {rank}", dist._get_reconfigure_handle())  # Gloo's changes each time
        dist._reconfigure(uuid, [store.get(f"{uuid} {peer}").decode() for peer in members]).wait()

    reconfigure(1, range(ranks))
    train(folder, rank, lambda: reconfigure(2, sorted({*range(ranks)} - {VICTIM})), rank == VICTIM)


def in_forks(be_rank, backend):
    def run(folder, ranks):
        fork = multiprocessing.get_context("fork")
        processes = [
            fork.Process(target=be_rank, args=(folder, rank, ranks, backend)) for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        if sorted(process.exitcode for process in processes) != [-signal.SIGKILL] + [0] * (ranks - 1):
            raise SystemExit(f"{be_rank.__name__} on {backend} failed")

    return run


def under_torchrun(folder, ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node {ranks} --max-restarts 1 --master-addr 127.0.0.1"
    command = [sys.executable, *launch.split(), "--master-port", str(port), __file__, "--worker-in", folder]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise SystemExit(f"torchrun failed:\n{done.stderr}")


def be_torchruns_worker(folder):
    rank, ranks, restarts = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT")
    )
    dist.init_process_group("gloo", f"file://{folder}/store{restarts}", TIMEOUT, ranks, rank)
    train(folder, rank, None, rank == VICTIM and not restarts, 1 if restarts else KILLED_AT + 1)


def seconds_to_recover(run, ranks):
    with tempfile.TemporaryDirectory() as path:
        run(folder := Path(path), ranks)
        finished = max(float(file.read_text()) for file in folder.glob("finished *"))
        return finished - float((folder / "killed").read_text())


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--ranks", type=click.IntRange(3, 16), default=4)
@click.option("--rounds", type=click.IntRange(1), default=5)
@click.option("--torchrun/--no-torchrun", default=True)
@click.option("--worker-in", "folder", type=Path, hidden=True)
def main(ranks, rounds, torchrun, folder):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "AIOCOLL_ADVERTISE": "127.0.0.1"}
    if folder:
        be_torchruns_worker(folder)
        return
    contenders = {"`aiocoll.torch.shrink`": in_forks(shrinking, "aiocoll")}
    if hasattr(dist, "_reconfigure"):
        contenders["`reconfigure` on aiocoll"] = in_forks(reconfiguring, "aiocoll")
        contenders["`reconfigure` on Gloo"] = in_forks(reconfiguring, "gloo")
    if torchrun:
        contenders["`torchrun --max-restarts` on Gloo"] = under_torchrun
    times = [[seconds_to_recover(run, ranks) for run in contenders.values()] for _ in range(rounds)]
    click.echo("| recovery by | median | worst |\n| --- | ---: | ---: |")
    for name, column in zip(contenders, zip(*times, strict=True), strict=True):
        click.echo(f"| {name} | {statistics.median(column):.2f} s | {max(column):.2f} s |")


if __name__ == "__main__":
    main()
