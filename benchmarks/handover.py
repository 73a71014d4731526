"""Hands requests from one rank to another, as prefill workers hand KV caches to decoders.

It times scattered blocks against one contiguous message in interleaved rounds, each answered by a few bytes.
Then it watches memory and credit over many requests, of which a tenth are abandoned.
"""

import contextlib
import statistics
import time

import click
import numpy as np
import psutil

import aiocoll

CACHE_BLOCKS, CALLS = 1024, 200


async def race(ctx, count, nbytes, rounds):
    cache, whole = np.zeros((CACHE_BLOCKS, nbytes), np.uint8), np.zeros((count, nbytes), np.uint8)
    rows, answer = np.random.default_rng(ctx.rank).permutation(CACHE_BLOCKS)[:count], np.zeros(1)
    blocks = [cache[row] for row in rows]

    async def receive_and_unpack():
        cache[rows] = (await ctx.recv(whole, 0)).data

    ways = {
        "contiguous": (lambda: ctx.send(whole, 1), lambda: ctx.recv(whole, 0)),
        "rows=": (lambda: ctx.send(cache, 1, rows=rows), lambda: ctx.recv(cache, 0, rows=rows)),
        "send_many": (lambda: ctx.send_many(blocks, 1), lambda: ctx.recv_many(blocks, 0)),
        "packed by hand": (lambda: ctx.send(cache[rows], 1), receive_and_unpack),
    }
    times = {name: [] for name in ways}
    for _ in range(1 + rounds):
        for name, (send, receive) in ways.items():
            memory, spent = whole if name == "contiguous" else cache, 0.0
            chosen = slice(None) if memory is whole else rows
            for call in range(CALLS):
                if ctx.rank == 0:
                    memory[chosen] = call  # not timed, for it would favour the contiguous buffer
                    began = time.perf_counter()
                    await send()
                    await ctx.recv(answer, 1)
                    spent += time.perf_counter() - began
                else:
                    await receive()
                    await ctx.send(answer, 0)
            if (memory[chosen] != CALLS - 1).any():
                raise SystemExit(f"{name} delivered wrong bytes")
            times[name].append(spent / CALLS)
    return {name: each[1:] for name, each in times.items()}


async def serve(ctx, requests):
    """After each tenth of the requests: this rank's memory, and the credit that is not in use."""
    block, channel, samples = np.zeros(4096, np.uint8), ctx._comm.channels[1 - ctx.rank], []
    for request in range(1, requests + 1):
        if ctx.rank == 0:
            with contextlib.suppress(aiocoll.AbortedError):
                await ctx.send(block, 1, tag=request)
        elif request % 10:
            await ctx.recv(block, 0, tag=request)
        else:
            ctx.abandon(0, request)
        if request % 100 == 0:
            await ctx.barrier()
        if request % (requests // 10) == 0:
            await ctx.agree()
            samples.append((psutil.Process().memory_info().rss, channel.credit, channel.owed))
    return samples


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--blocks", "count", type=click.IntRange(1, CACHE_BLOCKS), default=96)
@click.option("--block-bytes", "nbytes", type=click.IntRange(1), default=4096)
@click.option("--rounds", type=click.IntRange(1), default=15)
@click.option("--requests", type=click.IntRange(10), default=100_000)
def main(count, nbytes, rounds, requests):
    click.echo(f"{count} blocks of {nbytes:,} bytes, medians of {rounds} rounds")
    for transport in "shm", "tcp":
        times = aiocoll.spawn(race, 2, count, nbytes, rounds, transport=transport)[0]
        for name, each in times.items():
            ratio = statistics.median(
                own / plain for own, plain in zip(each, times["contiguous"], strict=True)
            )
            click.echo(f"{transport:4}{name:16}{statistics.median(each) * 1e6:8.1f} µs {ratio:5.2f}×")
    click.echo(f"after each tenth of {requests:,} requests")
    sender, receiver = aiocoll.spawn(serve, 2, requests)
    for name, samples in ("sender", sender), ("receiver", receiver):
        click.echo(f"{name + ', MiB':16}" + "".join(f"{rss / 2**20:7.1f}" for rss, _, _ in samples))
    credits = [(near[1] + far[2]) / 2**20 for near, far in zip(sender, receiver, strict=True)]
    click.echo(f"{'credit, MiB':16}" + "".join(f"{credit:7.2f}" for credit in credits))


if __name__ == "__main__":
    main()
