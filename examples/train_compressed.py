"""Trains one network on handwritten digits twice over a slow link: with exact gradients, and with int8.

    python examples/train_compressed.py --mbits 200

The ranks run in a network namespace of their own, whose loopback interface `tc` slows to that rate. This
needs iproute2, and root or user namespaces. Without --mbits it is one rank of a job on your own hosts.
"""

import argparse
import os
import shlex
import sys
import time

import numpy as np
from train_digits import BATCH, CLASSES, HELD_OUT, IMAGES, MOMENTUM, PIXELS, backward, forward, load_data

import aiocoll

LEARNING_RATE = 0.05


async def train(ctx, images, labels, hidden, epochs, **compression):
    """Returns the held-out accuracy."""
    random = np.random.default_rng(1)
    shapes = {"w1": (PIXELS, hidden), "b1": (hidden,), "w2": (hidden, CLASSES), "b2": (CLASSES,)}
    weights = {name: random.normal(0, shape[0] ** -0.5, shape).astype("f4") for name, shape in shapes.items()}
    velocity = dict.fromkeys(weights, 0.0)
    for _ in range(epochs):
        for batch in random.permutation(np.arange(HELD_OUT, IMAGES)).reshape(-1, BATCH):
            share = batch[ctx.rank :: ctx.size]
            sums = {name: part.astype("f4") for name, part in backward(weights, images[share], labels[share])}
            await ctx.allreduce_many(sums, **compression)
            for name, total in sums.items():
                velocity[name] = MOMENTUM * velocity[name] + total / len(batch)
                weights[name] -= LEARNING_RATE * velocity[name]
    _, scores = forward(weights, images[:HELD_OUT])
    return np.mean(scores.argmax(axis=1) == labels[:HELD_OUT])


async def main(hidden, epochs, apart):
    # Nothing is compressed within a host, so ranks that share this machine each name one of their own.
    async with aiocoll.connect(host=f"host-{os.getpid()}" if apart else None) as ctx:
        images, labels = await load_data(ctx)
        for name, compression in {
            "float32": {},
            "int8": {"compress": "int8", "residual": aiocoll.Residual()},
        }.items():
            await ctx.barrier()
            began, sent = time.monotonic(), ctx.stats().bytes_sent
            accuracy = await train(ctx, images.astype("f4"), labels, hidden, epochs, **compression)
            seconds, megabytes = time.monotonic() - began, (ctx.stats().bytes_sent - sent) / 1e6
            if ctx.rank == 0:
                print(
                    f"{name:7}: held-out accuracy {accuracy:.2%} in {seconds:.1f} s, {megabytes:.1f} MB sent"
                )


def launch_on_slow_link(mbits, ranks, hidden, epochs):
    """Becomes `aiocoll run`, in a namespace that ends with it."""
    rank = f"--apart --hidden {hidden} --epochs {epochs}".split()
    job = shlex.join([sys.executable, "-m", "aiocoll", "run", "-n", str(ranks), __file__, *rank])
    shape = f"tc qdisc add dev lo root tbf rate {mbits}mbit burst 32kb latency 50ms"
    script = f"PATH=$PATH:/usr/sbin:/sbin; ip link set lo up mtu 1500 && {shape} && exec {job}"
    os.execvp("unshare", ["unshare", "--map-root-user", "--net", "sh", "-c", script])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mbits", type=int, help="start the ranks here, on one link of so many Mbit/s")
    parser.add_argument("--ranks", type=int, default=2, help="with --mbits")
    parser.add_argument("--apart", action="store_true", help="count each rank as a host")
    parser.add_argument("--hidden", type=int, default=1024, help="units in the hidden layer")
    parser.add_argument("--epochs", type=int, default=30)
    options = parser.parse_args()
    if options.mbits:
        launch_on_slow_link(options.mbits, options.ranks, options.hidden, options.epochs)
    aiocoll.run(main(options.hidden, options.epochs, options.apart))
