"""How late other work on the event loop is while large allreduces run, in interleaved rounds.

Beside aiocoll stands what people do today: Gloo or MPI in `asyncio.to_thread`.
"""

import statistics

import click
import numpy as np
from contenders import CONTENDERS
from race import run_program

from aiocoll.cli._types import SIZE


def p99_ms(seconds):
    return np.percentile(seconds, 99) * 1e3


def run_round(name, transport, plan):
    """The ticker's lateness, the small call's time from when its last rank made it, and a large call's."""
    ranks = run_program("citizen_rank.py", name, 2, transport, plan)
    starts, ends = np.array([rank["small"] for rank in ranks]).transpose(2, 0, 1)
    lateness = max(p99_ms(rank["lateness"]) for rank in ranks)
    return lateness, p99_ms(ends.max(0) - starts.max(0)), max(rank["large"] for rank in ranks) * 1e3


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--size", type=SIZE, default="256M")
@click.option("--calls", type=click.IntRange(1), default=12, help="Large allreduces in each round.")
@click.option("--rounds", type=click.IntRange(1), default=3)
def main(size, calls, rounds):
    heats = [("aiocoll", "shm"), ("aiocoll", "tcp"), ("gloo", "tcp"), ("openmpi", "shm")]
    figures = {heat: [] for heat in heats if CONTENDERS[heat[0]].available()}
    for _ in range(rounds):
        for heat, results in figures.items():
            results.append(run_round(*heat, {"nbytes": size, "calls": calls}))
    click.echo("| library | 1 ms ticker late by, p99 | 8 B allreduce, p99 | large allreduce |")
    click.echo("| --- | ---: | ---: | ---: |")
    for (name, transport), results in figures.items():
        medians = " | ".join(f"{statistics.median(column):.2f} ms" for column in zip(*results, strict=True))
        click.echo(f"| {name}{' in a thread' * (name != 'aiocoll')}, {transport} | {medians} |")


if __name__ == "__main__":
    main()
