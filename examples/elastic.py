"""Training that outlives its ranks: aiocoll run -n 4 --keep-going examples/elastic.py

One rank is killed in mid-training. The others go on without it, and take in its replacement when that has
started. A step counts only once all agree that it worked, so the weights end as in train_digits.py.
"""

import argparse
import os
import signal
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
from train_digits import (
    BATCH,
    HELD_OUT,
    IMAGES,
    LEARNING_RATE,
    MOMENTUM,
    backward,
    forward,
    initial_weights,
    read_digits,
)

import aiocoll


@dataclass
class Training:
    weights: dict[str, np.ndarray]
    velocity: dict[str, np.ndarray]
    step: int

    async def share(self, ctx):
        """Bring joiners up to date. They come last, so rank 0 always has the state."""
        self.step, *_ = await ctx.broadcast_many([self.step, self.weights, self.velocity])

    async def sum_gradients(self, ctx, images, labels, batch):
        share = batch[ctx.rank :: ctx.size]
        return await ctx.allreduce_many(dict(backward(self.weights, images[share], labels[share])))

    def apply(self, sums):
        for name, total in sums.items():
            self.velocity[name] = MOMENTUM * self.velocity[name] + total / BATCH
            self.weights[name] -= LEARNING_RATE * self.velocity[name]
        self.step += 1


async def replace(ctx, making):
    new = await making
    await ctx.close()
    if new.rank == 0 and new.size != ctx.size:
        print(f"going on with {new.size} ranks")
    return new


async def main(epochs, victim, kill_step, join, size, save):
    images, labels = read_digits()
    random = np.random.default_rng(1)
    weights = initial_weights(random)
    training = Training(weights, {name: np.zeros_like(array) for name, array in weights.items()}, 0)
    orders = [random.permutation(np.arange(HELD_OUT, IMAGES)) for _ in range(epochs)]
    batches = np.concatenate(orders).reshape(-1, BATCH)

    ctx = await aiocoll.connect(join=join)
    size, has_joiners, replacements = size or ctx.size, join, []
    while True:
        if not join and ctx.size == size and (ctx.rank, training.step) == (victim, kill_step):
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            if has_joiners:
                await training.share(ctx)
            sums = await training.sum_gradients(ctx, images, labels, batches[training.step])
        except aiocoll.AiocollError as error:
            print(f"step {training.step}: {error}")
            sums = None
        if not await ctx.agree(sums is not None):
            ctx = await replace(ctx, ctx.shrink())
            if ctx.rank == 0 and ctx.size < size:  # on a cluster, the scheduler would do this
                replacements.append(subprocess.Popen([sys.executable, *sys.argv, "--join", f"--size={size}"]))
            continue
        training.apply(sums)
        has_joiners = False
        if training.step == len(batches):
            break
        if ctx.size < size and training.step % 10 == 0:
            # These steps are so quick that training would end before a process has started.
            must_wait = training.step > len(batches) // 2
            ctx = await replace(ctx, ctx.grow(min=int(must_wait)))
            has_joiners = None in ctx.parent_ranks

    await ctx.close()
    if ctx.rank == 0:
        _, scores = forward(training.weights, images[:HELD_OUT])
        print(f"held-out accuracy {np.mean(scores.argmax(axis=1) == labels[:HELD_OUT]):.1%}")
        if save:
            np.savez(save, **training.weights)
    for process in replacements:
        process.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--victim", type=int, default=0, help="the rank that is killed")
    parser.add_argument("--kill-step", type=int, default=100)
    parser.add_argument("--join", action="store_true", help="be a replacement")
    parser.add_argument("--size", type=int, help="how many ranks there should be")
    parser.add_argument("--save", metavar="FILE.npz", help="where to write the final weights")
    aiocoll.run(main(**vars(parser.parse_args())))
