"""Training that hides its communication behind the backward pass: aiocoll run -n 2 examples/overlap.py

The backward pass runs in a thread, where NumPy lets go of the GIL. As it finishes a layer, the event loop
starts to sum that layer's gradients over the ranks, while the thread goes on to the layer before.
"""

import argparse
import asyncio
import itertools
import time

import numpy as np
from train_digits import BATCH, CLASSES, HELD_OUT, IMAGES, MOMENTUM, PIXELS, load_data

import aiocoll

LEARNING_RATE = 0.03


def initial_layers(random, width, depth):
    """Each layer is one matrix, whose last row is the bias."""
    widths = [PIXELS, *[width] * depth, CLASSES]
    return [random.normal(0, ins**-0.5, (ins + 1, outs)) for ins, outs in itertools.pairwise(widths)]


def forward(layers, images):
    """The input of each layer, and the scores."""
    inputs = [images]
    for layer in layers[:-1]:
        inputs.append(np.tanh(inputs[-1] @ layer[:-1] + layer[-1]))
    return inputs, inputs[-1] @ layers[-1][:-1] + layers[-1][-1]


def backward(layers, images, labels, on_gradient):
    """Call `on_gradient` with each layer's gradient of the summed cross-entropy, last layer first."""
    inputs, scores = forward(layers, images)
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    error = odds / odds.sum(axis=1, keepdims=True) - np.eye(CLASSES)[labels]
    for layer, seen in zip(layers[::-1], inputs[::-1], strict=True):
        on_gradient(np.vstack([seen.T @ error, error.sum(axis=0)]))
        if seen is not images:
            error = error @ layer[:-1].T * (1 - seen**2)


async def overlapped(ctx, layers, images, labels):
    loop, sums = asyncio.get_running_loop(), []

    def start_sum(gradient):
        sums.append(ctx.allreduce(gradient))

    # The loop runs callbacks in order: all ranks make their calls alike, and before `to_thread` returns.
    await asyncio.to_thread(
        backward, layers, images, labels, lambda gradient: loop.call_soon_threadsafe(start_sum, gradient)
    )
    return await asyncio.gather(*sums)


async def one_after_the_other(ctx, layers, images, labels):
    gradients = []
    backward(layers, images, labels, gradients.append)
    return await ctx.allreduce_many(gradients)


async def main(epochs, width, depth, overlap, save):
    sum_gradients = overlapped if overlap else one_after_the_other
    async with aiocoll.connect() as ctx:
        images, labels = await load_data(ctx)
        random = np.random.default_rng(1)
        layers = initial_layers(random, width, depth)
        velocities = [np.zeros_like(layer) for layer in layers]
        orders = [random.permutation(np.arange(HELD_OUT, IMAGES)) for _ in range(epochs)]
        batches = np.concatenate(orders).reshape(-1, BATCH)
        start = time.perf_counter()
        for batch in batches:
            share = batch[ctx.rank :: ctx.size]
            sums = await sum_gradients(ctx, layers, images[share], labels[share])
            for layer, velocity, total in zip(layers, velocities, sums[::-1], strict=True):
                velocity[:] = MOMENTUM * velocity + total / BATCH
                layer -= LEARNING_RATE * velocity
        if ctx.rank == 0:
            step = (time.perf_counter() - start) / len(batches)
            accuracy = np.mean(forward(layers, images[:HELD_OUT])[1].argmax(axis=1) == labels[:HELD_OUT])
            print(f"{step * 1e3:.1f} ms a step, held-out accuracy {accuracy:.1%}")
            if save:
                np.savez(save, *layers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--depth", type=int, default=4, help="the number of hidden layers")
    parser.add_argument("--overlap", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--save", metavar="FILE.npz", help="where to write the final weights")
    aiocoll.run(main(**vars(parser.parse_args())))
