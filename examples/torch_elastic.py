"""DDP trains a convolutional network through a killed worker and its replacement: no restart, no checkpoint.

python examples/torch_elastic.py [--workers 4] [--steps 120] [--victim 0]

This process only keeps the store, kills a worker and starts another. The workers find out by themselves.
"""

import argparse
import hashlib
import multiprocessing
import os
import signal
from datetime import timedelta

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import aiocoll.torch

HOST, BATCH, HELD_OUT, LOOK_EVERY = "127.0.0.1", 96, 300, 10
TIMEOUT = timedelta(seconds=120)


class Training:
    def __init__(self):
        images, self.labels = map(torch.tensor, load_digits(return_X_y=True))
        self.images = images.float().view(-1, 1, 8, 8) / 16
        torch.manual_seed(0)
        self.model = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
            *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)),
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.005)
        self.step, self.ddp = 0, None

    def adopt_group(self):
        """Survivors come first in a new group, so rank 0 has the state. DDP itself sends the weights."""
        self.ddp = None  # which takes the old one's hooks off the model
        state = [self.step, self.optimizer.state_dict()]
        dist.broadcast_object_list(state, 0)
        self.step = state[0]
        self.optimizer.load_state_dict(state[1])
        self.ddp = DistributedDataParallel(self.model)
        say(f"step {self.step}: {dist.get_world_size()} workers, before: {aiocoll.torch.parent_ranks()}")

    def compute_gradients(self):
        """The batch is the same however many ranks share it."""
        draws = torch.Generator().manual_seed(self.step)
        batch = torch.randint(HELD_OUT, len(self.labels), (BATCH,), generator=draws)
        own = batch[dist.get_rank() :: dist.get_world_size()]
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.ddp(self.images[own]), self.labels[own], reduction="sum")
        (loss * dist.get_world_size() / BATCH).backward()

    def try_step(self):
        """A step may fail on some ranks only, so none takes it unless all can."""
        try:
            if self.ddp is None:
                self.adopt_group()
            self.compute_gradients()
            succeeded = True
        except RuntimeError as error:
            if "aiocoll" not in str(error):
                raise
            succeeded = False
        if not aiocoll.torch.agree(succeeded):
            return False
        self.optimizer.step()
        self.step += 1
        return True

    def report(self):
        with torch.no_grad():
            right = self.model(self.images[:HELD_OUT]).argmax(1) == self.labels[:HELD_OUT]
            own = hashlib.sha256(nn.utils.parameters_to_vector(self.model.parameters()).numpy()).digest()
        dist.all_gather_object(everyone := [None] * dist.get_world_size(), own)
        say(f"accuracy on held-out digits: {right.float().mean():.1%}")
        say(f"all {len(everyone)} ranks have the same weights" if len(set(everyone)) == 1 else "ranks differ")


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def work(port, rank, workers, steps):
    """`rank` is None for a replacement."""
    torch.set_num_threads(1)
    training, store = Training(), dist.TCPStore(HOST, port, timeout=TIMEOUT)
    if rank is None:
        aiocoll.torch.join(store, timeout=TIMEOUT)
    else:
        dist.init_process_group("aiocoll", store=store, rank=rank, world_size=workers, timeout=TIMEOUT)

    while training.step < steps:
        group = dist.group.WORLD
        if not training.try_step():
            aiocoll.torch.shrink()
        elif training.step == steps // 3:
            store.set("time to kill", "")
        elif dist.get_world_size() < workers and training.step % LOOK_EVERY == 0:
            # Take whoever is waiting. This job is so short that near its end it waits for one.
            aiocoll.torch.grow(store, min=int(training.step >= 2 * steps // 3))
        if dist.group.WORLD is not group:
            training.ddp = None
    training.report()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--victim", type=int, default=0, help="the rank to kill")
    args = parser.parse_args()
    if not (0 <= args.victim < args.workers and args.workers >= 2 and args.steps >= 6 * LOOK_EVERY):
        parser.error(
            f"give 2 workers or more, one of their ranks as the victim, and {6 * LOOK_EVERY} steps or more"
        )

    store = dist.TCPStore(HOST, 0, is_master=True, wait_for_workers=False, timeout=TIMEOUT)
    starter = multiprocessing.get_context("forkserver")
    starter.set_forkserver_preload(["__main__", "torch._dynamo"])

    def start(rank):
        worker = starter.Process(target=work, args=(store.port, rank, args.workers, args.steps), daemon=True)
        worker.start()
        return worker

    workers = [start(rank) for rank in range(args.workers)]
    store.wait(["time to kill"])
    os.kill(workers[args.victim].pid, signal.SIGKILL)
    print(f"killed rank {args.victim}", flush=True)
    workers[args.victim] = start(None)
    for worker in workers:
        worker.join()
    raise SystemExit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
