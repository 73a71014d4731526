"""Tokens a second that examples/tensor_parallel.py decodes on Gloo and on aiocoll, in interleaved rounds.

Every rank has one torch thread. Loading the model and reading the prompt are not timed.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
import torch
import torch.distributed as dist
from tables import markdown

import aiocoll
import aiocoll.torch

sys.path.append(str(Path(__file__).parents[1]))
from examples.tensor_parallel import CHAT, MODEL, Shard, load_tokenizer

PROMPT = "Write a long story about a lighthouse keeper."
GLOO, ALONE = "Gloo", "One rank alone"


class TorchGroup:
    """A process group, with as much of a `Context` as the model uses."""

    def __init__(self, group):
        self.group = group

    def empty(self, shape, dtype="float32", *, like=None):
        return torch.empty(shape, dtype=getattr(torch, dtype))

    async def allreduce(self, tensor):
        dist.all_reduce(tensor, group=self.group)
        return tensor

    async def allgather(self, tensor):
        everyone = tensor.new_empty(self.group.size(), *tensor.shape)
        dist.all_gather(list(everyone), tensor, group=self.group)
        return everyone


async def decode(shard, ctx, prompt, most):
    """The answer, and its tokens a second. The clock starts at the first, which has the prompt's cost."""
    answer = [(token, time.perf_counter()) async for token in shard.generate(ctx, prompt, most + 1)]
    tokens, times = zip(*answer, strict=True)
    return tokens, (len(times) - 1) / (times[-1] - times[0])


def report(speeds, ranks, tokens):
    rows = [["", "Ranks", "Tokens a second", "Range", "Against Gloo"], ["---", *["---:"] * 4]]
    for name, own in speeds.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(own, speeds[GLOO], strict=True))
        figures = f"{statistics.median(own):.1f}", f"{min(own):.1f} to {max(own):.1f}", f"{ratio:.2f}×"
        rows.append([name, str(1 if name == ALONE else ranks), *figures])
    click.echo(f"{markdown(rows)}\nAll gave the same {tokens} tokens in every round.")


async def race(rank, ranks, folder, most, rounds, transport):
    prompt, shard = load_tokenizer().encode(CHAT.format(PROMPT)).ids, Shard(rank, ranks)
    whole = Shard(0, 1) if rank == 0 else None
    dist.init_process_group("gloo", f"file://{folder}/torch", rank=rank, world_size=ranks)
    backend = dist.new_group(backend="aiocoll", pg_options={"transport": transport})
    async with (
        aiocoll.connect(Path(folder, "native"), rank=rank, size=ranks, transport=transport) as ctx,
        aiocoll.local_group(1) as (alone,),
    ):
        contenders = {
            GLOO: (shard, TorchGroup(dist.group.WORLD)),
            "aiocoll": (shard, ctx),
            "aiocoll as torch.distributed backend": (shard, TorchGroup(backend)),
            ALONE: (whole, alone),
        }
        speeds, answers = {name: [] for name in contenders}, {}
        for length in [1, *[most] * rounds]:  # the short one warms up
            for name, (model, group) in contenders.items():
                dist.barrier()  # Gloo's, in which the others sleep while one rank works alone
                if model:
                    answers[name], speed = await decode(model, group, prompt, length)
                    speeds[name].append(speed)
            if len(set(answers.values())) > 1:
                raise RuntimeError(f"the answers differ: {answers}")
        dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        report({name: own[1:] for name, own in speeds.items()}, ranks, len(answers[GLOO]) - 1)


def run_rank(*args):
    torch.set_num_threads(1)
    aiocoll.run(race(*args))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--ranks", type=click.IntRange(2, 8), default=2)
@click.option("--tokens", type=click.IntRange(1), default=64, help="The most to decode in a round.")
@click.option("--rounds", type=click.IntRange(1), default=7)
@click.option("--transport", type=click.Choice(["shm", "tcp"]), default="shm", help="For aiocoll.")
def main(ranks, tokens, rounds, transport):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "AIOCOLL_ADVERTISE": "127.0.0.1"}
    click.echo(f"{MODEL} in float32, aiocoll on {transport}; medians of {rounds} rounds\n")
    with tempfile.TemporaryDirectory() as folder:
        args = ranks, folder, tokens, rounds, transport
        torch.multiprocessing.start_processes(run_rank, args, ranks, start_method="fork")


if __name__ == "__main__":
    main()
