"""Streams a real model from rank 0 to servers, against one flat broadcast of as many bytes.

Each is timed into memory that the servers already hold, and into new memory, which they must page in.
A transfer's time includes rank 0's rewriting of what it sends.
Rounds are interleaved, and after each transfer every server compares all bits with the model's file.
"""

import asyncio
import ctypes
import json
import re
import statistics
import time
from pathlib import Path

import click
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import aiocoll

MiB = 1024 * 1024
TICK = 0.001
MEMORIES = "held", "new"


async def flat(ctx, model, held):
    whole = held if held is not None else np.empty(sum(array.nbytes for array in model.values()), np.uint8)
    return cut(await ctx.broadcast(whole), model)


async def stream(ctx, model, held):
    out = None if held is None else cut(held, model)
    async with ctx.broadcast_stream(None if ctx.rank else out, out=out) as items:
        return {name: array async for name, array in items}


def cut(whole, model):
    """Arrays like the model's, end to end in `whole`."""
    arrays, offset = {}, 0
    for name, array in model.items():
        arrays[name] = np.ndarray(array.shape, array.dtype, whole, offset)
        offset += array.nbytes
    return arrays


def check(received, model):
    def same(a, b):
        return (a.dtype, a.shape) == (b.dtype, b.shape) and np.array_equal(bits(a), bits(b))

    if list(received) != list(model) or not all(map(same, received.values(), model.values())):
        raise RuntimeError("the model did not arrive bit for bit")


def bits(array):
    return array.reshape(-1).view(np.uint8)


def peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak_memory():
    ctypes.CDLL(None).malloc_trim(0)  # or memory that an earlier round freed would hide new use
    Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


async def tick(lateness, stop):
    while not stop.is_set():
        due = time.perf_counter() + TICK
        await asyncio.sleep(TICK)
        lateness.append(max(0, time.perf_counter() - due))


async def measure(ctx, method, memory, model, whole):
    is_server = ctx.rank != 0
    allocates = is_server and memory == "new"
    if is_server:
        whole.fill(0xFF)
    before = reset_peak_memory()
    lateness, stop = [], asyncio.Event()
    await ctx.barrier()
    ticker = asyncio.create_task(tick(lateness, stop)) if is_server else None
    start = time.perf_counter()
    if not is_server:
        np.concatenate([bits(array) for array in model.values()], out=whole)
    received = await method(ctx, model, None if allocates else whole)
    seconds = time.perf_counter() - start
    extra = peak_memory() - before - allocates * whole.nbytes
    stop.set()
    if ticker:
        await ticker
    await ctx.barrier()  # checking must not take a core from a rank that is still timed
    check(received, model)
    return {"seconds": seconds, "extra": extra, "lateness": lateness}


async def race(ctx, path, rounds):
    model = dict(sorted(load_file(path).items()))
    whole = np.concatenate([bits(array) for array in model.values()])
    results = {(method.__name__, memory): [] for memory in MEMORIES for method in (flat, stream)}
    for _ in range(rounds + 1):
        for memory in MEMORIES:
            for method in flat, stream:
                results[method.__name__, memory].append(await measure(ctx, method, memory, model, whole))
    return len(model), whole.nbytes, results


def summarise(by_rank, method, memory):
    def seconds(method, memory=memory):  # the first round warms up, and counts only for extra memory
        rounds = zip(*(results[method, memory][1:] for results in by_rank), strict=True)
        return [max(each["seconds"] for each in ranks) for ranks in rounds]

    runs = [results[method, memory] for results in by_rank]
    lateness = [late for rounds in runs for each in rounds[1:] for late in each["lateness"]]
    return {
        "method": method,
        "memory": memory,
        "seconds": statistics.median(seconds(method)),
        "of_flat": float(np.median(np.divide(seconds("flat"), seconds(method)))),
        "of_flat_held": float(np.median(np.divide(seconds("flat", "held"), seconds(method)))),
        "extra_mib": max(each["extra"] for rounds in runs for each in rounds) / MiB,
        "late_p99_ms": float(np.percentile(lateness, 99)) * 1e3,
        "late_max_ms": max(lateness) * 1e3,
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="distilbert/distilgpt2", help="On Hugging Face, or a .safetensors file.")
@click.option("--servers", type=click.IntRange(1, 63), default=1)
@click.option("--rounds", type=click.IntRange(1), default=9)
@click.option(
    "--transport", "transports", type=click.Choice(["shm", "tcp"]), multiple=True, default=["shm", "tcp"]
)
@click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write the rows here."
)
def main(model, servers, rounds, transports, json_path):
    path = model if model.endswith(".safetensors") else hf_hub_download(model, "model.safetensors")
    rows = []
    for transport in transports:
        counts, sizes, by_rank = zip(
            *aiocoll.spawn(race, servers + 1, path, rounds, transport=transport), strict=True
        )
        click.echo(
            f"{transport}: {counts[0]} arrays, {sizes[0] / MiB:.0f} MiB, {servers + 1} ranks, "
            f"medians of {rounds} rounds, all bit for bit\n"
            "method  memory       ms    GB/s  of flat  of flat held  extra MiB  late p99 ms  late max ms"
        )
        for method, memory in by_rank[0]:
            row = {"transport": transport, **summarise(by_rank, method, memory)}
            rows.append(row)
            click.echo(
                f"{method:8}{memory:6}{row['seconds'] * 1e3:9.1f}{sizes[0] / row['seconds'] / 1e9:8.2f}"
                f"{row['of_flat']:9.0%}{row['of_flat_held']:14.0%}"
                f"{row['extra_mib']:11.1f}{row['late_p99_ms']:13.2f}{row['late_max_ms']:13.2f}"
            )
    if json_path:
        json_path.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
