"""Races aiocoll against Gloo, Open MPI and MPICH on this host, in interleaved rounds."""

import contextlib
import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import click
from cases import COLLECTIVES
from contenders import CONTENDERS, TITLES
from rich.console import Console
from rich.progress import track
from rich.table import Table

from aiocoll.cli._types import RANKS, SIZE

HEAT_TIMEOUT = 1800


class ListOf(click.ParamType):
    name = "list"

    def __init__(self, item):
        self.item = click.types.convert_type(click.Choice(item) if isinstance(item, tuple) else item)

    def convert(self, value, param, ctx):
        items = [self.item.convert(word.strip(), param, ctx) for word in value.split(",")]
        return list(dict.fromkeys(items))


def iterations_for(nbytes, scale):
    """The most calls to time. A contender that is slow at this size makes fewer: see `rank.measure`."""
    return max(1, round(scale * min(max(2**28 // max(nbytes, 1), 3), 20_000)))


def run_heat(name, ranks, transport, plan):
    """Run the plan once, and return the slowest rank's seconds for each of its cells."""
    by_rank = run_program("rank.py", name, ranks, transport, plan)
    return [max(seconds) for seconds in zip(*by_rank, strict=True)]


def run_program(program, name, ranks, transport, plan):
    """Run a program that ends in `rank.start` as the ranks of a contender, and return their results."""
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        folder = Path(temporary)
        (folder / "plan.json").write_text(json.dumps(plan))
        log = stack.enter_context((folder / "log").open("wb"))
        arguments = [Path(__file__).with_name(program), name, folder]
        processes = []
        for command, additions in CONTENDERS[name].commands(ranks, transport, arguments):
            environment = {**os.environ, "OMP_NUM_THREADS": "1", **additions}
            process = subprocess.Popen(
                command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        if not all_succeed(processes):
            output = (folder / "log").read_text(errors="replace")
            raise click.ClickException(f"{name} failed with {ranks} ranks on {transport}:\n{output}")
        return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]


def all_succeed(processes):
    deadline = time.monotonic() + HEAT_TIMEOUT
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        if any(codes) or None not in codes:
            return not any(codes)
        time.sleep(0.1)
    return False


def interleave(plans, rounds):
    """Run each heat's plan once a round. Returns each round's seconds, by heat and then by (case, bytes).

    A heat is (contender, ranks, transport), and a plan is a list of (case, bytes, iterations).
    """
    order = list(plans)
    # Each round starts with another heat, so that none always follows the same one.
    schedule = [order[(turn + index) % len(order)] for turn in range(rounds) for index in range(len(order))]

    times = {heat: defaultdict(list) for heat in plans}
    console = Console(stderr=True)
    for heat in track(
        schedule, "racing", console=console, auto_refresh=False, disable=not console.is_terminal
    ):
        for (case, nbytes, _), seconds in zip(plans[heat], run_heat(*heat, plans[heat]), strict=True):
            times[heat][case, nbytes].append(seconds)
    return times


def heat_for(name, ranks, transport):
    """Gloo's TCP is also its best on one host, so one heat stands for both."""
    return name, ranks, transport if transport in CONTENDERS[name].transports else "tcp"


def race(contenders, rank_counts, transports, plan, rounds):
    """Each round's seconds, by (collective, ranks, transport, bytes) and then by contender."""
    entries = list(itertools.product(contenders, rank_counts, transports))
    by_heat = interleave({heat_for(*entry): plan for entry in entries}, rounds)
    times = defaultdict(dict)
    for name, ranks, transport in entries:
        for (collective, nbytes), seconds in by_heat[heat_for(name, ranks, transport)].items():
            times[collective, ranks, transport, nbytes][name] = seconds
    return times


def summarise(times):
    for (collective, ranks, transport, nbytes), by_name in sorted(times.items()):
        rounds = {name: [seconds * 1e6 for seconds in each] for name, each in by_name.items()}
        medians = {name: statistics.median(each) for name, each in rounds.items()}
        peers = [median for name, median in medians.items() if name != "aiocoll"]
        yield {
            "collective": collective,
            "ranks": ranks,
            "transport": transport,
            "bytes": nbytes,
            "median_us": medians,
            "ratio": min(peers) / medians["aiocoll"] if peers and "aiocoll" in medians else None,
            "rounds_us": rounds,
        }


def show(cells, contenders):
    console = Console()
    for title, group in itertools.groupby(cells, "{collective}, {ranks} ranks, {transport}".format_map):
        table = Table(title=f"{title} (median µs)", title_justify="left", box=None, min_width=60)
        for heading in "bytes", *contenders, "best peer ÷ ours":
            table.add_column(heading, justify="right", overflow="fold")
        for cell in group:
            figures = [*map(cell["median_us"].get, contenders), cell["ratio"]]
            table.add_row(f"{cell['bytes']:,}", *("-" if x is None else f"{x:,.2f}" for x in figures))
        console.print(table, "")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--ranks", type=ListOf(click.IntRange(2, RANKS.max)), default="2")
@click.option("--sizes", type=ListOf(SIZE), default="8,2K,64K,1M,16M,128M")
@click.option("--collectives", type=ListOf(COLLECTIVES), default="allreduce", help=", ".join(COLLECTIVES))
@click.option("--transports", type=ListOf(("shm", "tcp")), default="shm,tcp")
@click.option(
    "--contenders", type=ListOf(tuple(TITLES)), help="Those of aiocoll, gloo, openmpi, mpich at hand."
)
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--scale", type=click.FloatRange(0, 1000), default=1, help="Multiplies the iteration counts.")
@click.option(
    "--json", "report", type=click.File("w", lazy=False), help="Also write every round's times here."
)
def main(ranks, sizes, collectives, transports, contenders, rounds, scale, report):
    missing = [name for name in contenders or TITLES if not CONTENDERS[name].available()]
    if missing:
        problem = f"Not installed: {', '.join(missing)}. `make bench` installs every contender."
        if contenders:
            raise click.UsageError(problem)
        click.echo(problem, err=True)
    contenders = [name for name in contenders or TITLES if name not in missing]
    plan = [(name, nbytes, iterations_for(nbytes, scale)) for name in collectives for nbytes in sizes]
    cells = list(summarise(race(contenders, ranks, transports, plan, rounds)))
    show(cells, contenders)
    if report:
        json.dump({"cores": len(os.sched_getaffinity(0)), "cells": cells}, report, indent=2)


if __name__ == "__main__":
    main()
