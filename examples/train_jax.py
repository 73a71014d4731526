"""Data-parallel training in JAX, on handwritten digits: aiocoll run -n 2 examples/train_jax.py

Each rank works out the gradients of its share of a batch, and one call averages the whole nest of them.
JAX's arrays never change, so the calls return new ones. It needs `pip install jax scikit-learn`.

The data comes with scikit-learn. It is the test set of "Optical Recognition of Handwritten Digits", by
E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from train_digits import BATCH, CLASSES, HELD_OUT, HIDDEN, IMAGES, LEARNING_RATE, MOMENTUM, PIXELS, load_data

import aiocoll


def initial_params(random):
    def layer(ins, outs):
        return {"w": jnp.asarray(random.normal(0, ins**-0.5, (ins, outs))), "b": jnp.zeros(outs)}

    *hidden, output = itertools.starmap(layer, itertools.pairwise([PIXELS, HIDDEN, HIDDEN, CLASSES]))
    return {"hidden": hidden, "output": output}


@jax.jit
def evaluate(params, images, labels):
    """The loss, and a dict of metrics."""
    x = images
    for layer in params["hidden"]:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    logits = x @ params["output"]["w"] + params["output"]["b"]
    loss = -jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels].mean()
    return loss, {"loss": loss, "accuracy": jnp.mean(logits.argmax(axis=1) == labels)}


gradients = jax.jit(jax.grad(evaluate, has_aux=True))


@jax.jit
def update(params, velocity, grads):
    velocity = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocity, grads)
    return jax.tree.map(lambda p, v: p - LEARNING_RATE * v, params, velocity), velocity


async def main(epochs, save):
    async with aiocoll.connect() as ctx:
        if BATCH % ctx.size:  # the mean of the ranks' means is the batch's only if the shares are equal
            raise SystemExit(f"The number of ranks must divide the batch of {BATCH}.")
        images, labels = await load_data(ctx)
        # Each rank draws its own parameters, and all take rank 0's.
        params = await ctx.broadcast_many(initial_params(np.random.default_rng(ctx.rank)))
        velocity = jax.tree.map(jnp.zeros_like, params)
        shuffler = np.random.default_rng(1)  # the same on every rank, and so are the batches

        for epoch in range(1, epochs + 1):
            history = []
            for batch in shuffler.permutation(np.arange(HELD_OUT, IMAGES)).reshape(-1, BATCH):
                share = batch[ctx.rank :: ctx.size]
                grads, metrics = gradients(params, images[share], labels[share])
                # Collectives go between the jitted functions, where `jax.lax.pmean` would go inside one.
                grads = await ctx.allreduce_many(grads, "mean")
                params, velocity = update(params, velocity, grads)
                history.append(metrics)
            metrics = jax.tree.map(lambda *values: np.mean(values), *history)
            metrics = await ctx.allreduce_many(metrics, "mean")
            if ctx.rank == 0:
                print(f"epoch {epoch:2}: loss {metrics['loss']:.4f}, accuracy {metrics['accuracy']:.1%}")

        if ctx.rank == 0:
            _, metrics = evaluate(params, images[:HELD_OUT], labels[:HELD_OUT])
            print(f"held-out accuracy {metrics['accuracy']:.1%}")
        if save:
            np.save(f"{save}-{ctx.rank}.npy", ravel_pytree(params)[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--save", metavar="PREFIX", help="each rank writes its parameters to PREFIX-RANK.npy")
    aiocoll.run(main(**vars(parser.parse_args())))
