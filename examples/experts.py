"""A mixture of experts, one on each rank: aiocoll run -n 3 examples/experts.py

Each rank routes its tokens to the experts, in numbers that nobody knows ahead, and gets the answers back.
"""

import numpy as np

import aiocoll

WIDTH = 8


def expert(number, tokens):
    return np.tanh(tokens @ np.random.default_rng(number).normal(size=(WIDTH, WIDTH)))


async def main():
    async with aiocoll.connect() as ctx:
        tokens = np.random.default_rng([1, ctx.rank]).normal(size=(100 * (ctx.rank + 1), WIDTH))
        router = np.random.default_rng(1000).normal(size=(WIDTH, ctx.size))
        choice = (tokens @ router).argmax(axis=1)

        by_expert = np.argsort(choice)
        arrived = await ctx.alltoallv(tokens[by_expert], np.bincount(choice, minlength=ctx.size))
        returned = await ctx.alltoallv(expert(ctx.rank, arrived.data), arrived.counts)
        answers = np.empty_like(tokens)
        answers[by_expert] = returned.data

        right = sum(np.allclose(answers[i], expert(choice[i], tokens[i])) for i in range(len(tokens)))
        print(f"served {list(arrived.counts)} tokens; {right} of its own {len(tokens)} came back right")


aiocoll.run(main())
