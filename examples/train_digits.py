"""Data-parallel training of a small network on handwritten digits: aiocoll run -n 4 examples/train_digits.py

Every rank works out the gradient of its share of each batch, and allreduce adds the shares up. The batches
do not depend on the number of ranks, so neither do the final weights, apart from rounding.

The data comes with scikit-learn. It is the test set of "Optical Recognition of Handwritten Digits", by
E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository.
"""

import argparse
import asyncio

import numpy as np

import aiocoll

PIXELS, HIDDEN, CLASSES = 64, 64, 10
IMAGES, HELD_OUT = 1797, 357
BATCH = 96
LEARNING_RATE, MOMENTUM = 0.1, 0.9


def read_digits():
    from sklearn.datasets import load_digits

    digits, order = load_digits(), np.random.default_rng(0).permutation(IMAGES)
    return digits.data[order] / 16, digits.target[order]


async def load_data(ctx):
    """Rank 0 reads the data set, and sends it to the others."""
    images, labels = np.empty((IMAGES, PIXELS)), np.empty(IMAGES, np.int64)
    if ctx.rank == 0:
        images[:], labels[:] = read_digits()
    return await asyncio.gather(ctx.broadcast(images), ctx.broadcast(labels))


def initial_weights(random):
    return {
        "w1": random.normal(0, PIXELS**-0.5, (PIXELS, HIDDEN)),
        "b1": np.zeros(HIDDEN),
        "w2": random.normal(0, HIDDEN**-0.5, (HIDDEN, CLASSES)),
        "b2": np.zeros(CLASSES),
    }


def forward(weights, images):
    hidden = np.tanh(images @ weights["w1"] + weights["b1"])
    return hidden, hidden @ weights["w2"] + weights["b2"]


def backward(weights, images, labels):
    """Yield each weight's gradient of the summed cross-entropy, last layer first."""
    hidden, scores = forward(weights, images)
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    score_error = odds / odds.sum(axis=1, keepdims=True) - np.eye(CLASSES)[labels]
    yield "w2", hidden.T @ score_error
    yield "b2", score_error.sum(axis=0)
    hidden_error = score_error @ weights["w2"].T * (1 - hidden**2)
    yield "w1", images.T @ hidden_error
    yield "b1", hidden_error.sum(axis=0)


async def train_epoch(ctx, weights, velocity, images, labels, batches):
    for batch in batches:
        share = batch[ctx.rank :: ctx.size]
        # A call starts its allreduce, so all four are in flight before the first is awaited.
        sums = {name: ctx.allreduce(part) for name, part in backward(weights, images[share], labels[share])}
        for name, total in sums.items():
            velocity[name] = MOMENTUM * velocity[name] + await total / len(batch)
            weights[name] -= LEARNING_RATE * velocity[name]


async def main(epochs, save):
    async with aiocoll.connect() as ctx:
        images, labels = await load_data(ctx)
        random = np.random.default_rng(1)  # the same on every rank, and so are the weights and batches
        weights = initial_weights(random)
        velocity = dict.fromkeys(weights, 0.0)
        for epoch in range(1, epochs + 1):
            batches = random.permutation(np.arange(HELD_OUT, IMAGES)).reshape(-1, BATCH)
            await train_epoch(ctx, weights, velocity, images, labels, batches)
            if ctx.rank == 0 and (epoch % 5 == 0 or epoch == epochs):
                _, scores = forward(weights, images[:HELD_OUT])
                accuracy = np.mean(scores.argmax(axis=1) == labels[:HELD_OUT])
                print(f"epoch {epoch:2}: held-out accuracy {accuracy:.1%}")
        if ctx.rank == 0 and save:
            np.savez(save, **weights)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--save", metavar="FILE.npz", help="where to write the final weights")
    aiocoll.run(main(**vars(parser.parse_args())))
