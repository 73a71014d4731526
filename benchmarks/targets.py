"""Measures every way of calling against its floor, and prints Markdown tables.

There are 2 ranks, unless a row says otherwise.
Name some groups of rows to run only those. The overlap needs root and iproute2.
"""

import json
import statistics
from collections import defaultdict
from typing import NamedTuple

import click
import numpy as np
import overlap
from contenders import CONTENDERS, TITLES
from hosts import can_make_hosts
from race import heat_for, interleave, iterations_for
from scaling import contexts
from tables import markdown, name_size, name_time

import aiocoll
from aiocoll.cli._types import SIZE

KiB, MiB = 1 << 10, 1 << 20
MPIS = "openmpi", "mpich"
ALLREDUCE_FLOORS = {
    24 * KiB: 1.7,
    72 * KiB: 1.3,
    100 * KiB: 1.3,
    MiB: 1.0,
    3 * MiB: 1.0,
    16 * MiB: 1.0,
    128 * MiB: 2.0,
}
SHARED_FLOORS = {72 * KiB: 1.8, MiB: 1.4, 3 * MiB: 1.4, 16 * MiB: 1.1}
TCP_SIZES = 8, 2 * KiB, 64 * KiB, 100 * KiB, MiB, 3 * MiB, 16 * MiB, 128 * MiB


class Row(NamedTuple):
    title: str
    case: str
    nbytes: int
    floor: float
    ours: str = "aiocoll"
    peers: tuple[str, ...] = MPIS
    transport: str = "shm"
    iterations: int | None = None
    ranks: int = 2

    def heat(self, name):
        return heat_for(name, self.ranks, self.transport)


RACES = {
    "small": [
        *(Row(call, call, nbytes, 1.2) for call in ("allreduce", "allgather") for nbytes in (8, 2 * KiB)),
        Row("broadcast", "broadcast", 8, 1.0),
        Row("barrier", "barrier", 0, 1.0),
    ],
    "tensors": [
        Row("allreduce on a tensor", "allreduce_to_out", 8, 0.7, "aiocoll-tensors"),
        Row("allgather on a tensor", "allgather", 8, 0.7, "aiocoll-tensors"),
        Row("broadcast on a tensor", "broadcast", 8, 0.5, "aiocoll-tensors"),
    ],
    "blocking": [
        Row(f"{call}, blocking", call, 8, floor, "aiocoll-blocking")
        for call, floor in (("allreduce", 1.0), ("allgather", 1.0), ("broadcast", 0.7))
    ],
    "backend": [
        Row("`dist.all_reduce`", "allreduce", 8, 0.25, "aiocoll-backend"),
        Row("`dist.all_reduce`", "allreduce", 24 * KiB, 0.9, "aiocoll-backend"),
    ],
    "allreduce": [Row("allreduce", "allreduce", nbytes, floor) for nbytes, floor in ALLREDUCE_FLOORS.items()],
    "shared": [
        Row("allreduce in `ctx.empty` buffers", "allreduce", nbytes, floor, "aiocoll-shared")
        for nbytes, floor in SHARED_FLOORS.items()
    ],
    "large": [
        Row(call, call, nbytes, 1.0)
        for call in ("broadcast", "alltoall", "gather", "reduce")
        for nbytes in (3 * MiB, 16 * MiB, 64 * MiB)
    ],
    "crowded": [
        Row(f"allreduce, {ranks} ranks", "allreduce", nbytes, 1.2, ranks=ranks)
        for ranks in (4, 8)
        for nbytes in (8, 2 * KiB, 64 * KiB, MiB, 3 * MiB, 16 * MiB, 128 * MiB)
    ],
    # There are 3,071 such lengths, and warming up takes some.
    "lengths": [
        Row("allreduce of a new length each time, up to", "new_lengths", 12 * KiB, 0.8, iterations=2400)
    ],
    "messages": [Row("round trip of `send` and `recv`", "round_trip", 8, 0.9)],
    "uneven": [Row(call, call, 40 * KiB, 1.0) for call in ("alltoallv", "allgatherv")],
    "objects": [Row("allgather_object with pickle", "allgather_object", 200, 0.9)],
    "late": [
        Row("allreduce, ranks 0.3 ms late in turn", "late_0.3ms", 24 * KiB, 0.9),
        Row("allreduce, ranks 3 ms late in turn", "late_3ms", 24 * KiB, 0.5),
    ],
    "tcp": [Row("allreduce over TCP", "allreduce", nbytes, 1.1, transport="tcp") for nbytes in TCP_SIZES],
    "busy": [
        Row(
            "`dist.all_reduce` beside a busy Python thread",
            "beside_busy_thread",
            16 * MiB,
            1.5,
            "aiocoll-backend",
            ("gloo",),
        )
    ],
}
OVERLAPS = {
    "aiocoll": "`await`",
    "aiocoll-blocking": "`wait=False`",
    "aiocoll-backend": "`async_op=True`",
    "gloo": "Gloo, `async_op=True`",
}
OVERLAP_CEILING, CONTEXTS_FLOOR = 1.15, 0.95
GROUPS = [*RACES, "contexts", "overlap"]


def race(rows, rounds, scale):
    plans = defaultdict(dict)  # rows that differ only in our way of calling share the peers' times
    for row in rows:
        iterations = min(iterations_for(row.nbytes, scale), row.iterations or np.inf)
        for name in filter(at_hand, (row.ours, *row.peers)):
            plans[row.heat(name)][row.case, row.nbytes] = row.case, row.nbytes, iterations
    times = interleave({heat: list(cells.values()) for heat, cells in plans.items()}, rounds)
    for row in rows:
        rounds_us = {
            "aiocoll" if name == row.ours else name: [
                seconds * 1e6 for seconds in times[row.heat(name)][row.case, row.nbytes]
            ]
            for name in filter(at_hand, (row.ours, *row.peers))
        }
        medians = {name: statistics.median(each) for name, each in rounds_us.items()}
        yield {
            "case": row.title,
            "bytes": row.nbytes,
            "median_us": medians,
            "rounds_us": rounds_us,
            "ratio": min(medians[name] for name in row.peers if name in medians) / medians["aiocoll"],
            "floor": row.floor,
        }


def race_contexts(rounds):
    return {
        "case": "eight contexts at once ÷ one, bytes a second",
        "bytes": 16 * MiB,
        "median_us": {},
        "ratio": max(aiocoll.spawn(contexts, 2, 2 * rounds + 1)),
        "floor": CONTEXTS_FLOOR,
    }


def race_overlap(name, nbytes, rounds):
    alone, computing, both = overlap.measure(name, nbytes, rounds).T
    return {
        "case": OVERLAPS[name],
        "bytes": nbytes,
        "median_ms": (np.median([alone, computing, both], axis=1) * 1e3).tolist(),
        "ratio": float(np.median(both / np.maximum(alone, computing))),
        "ceiling": None if name == "gloo" else OVERLAP_CEILING,
    }


def verdict(met):
    return "met" if met else "**missed**"


def floors_table(cells):
    names = [name for name in TITLES if any(name in cell["median_us"] for cell in cells)]
    rows = [["case", "size", *(f"{TITLES[name]}, µs" for name in names), "ratio", "floor", ""]]
    rows.append(["---", *["---:"] * (len(names) + 3), "---"])
    for cell in cells:
        times = (name_time(cell["median_us"].get(name)) for name in names)
        judged = f"{cell['ratio']:.2f}", str(cell["floor"]), verdict(cell["ratio"] >= cell["floor"])
        rows.append([cell["case"], name_size(cell["bytes"]), *times, *judged])
    return markdown(rows)


def overlap_table(cells):
    rows = [["started by", "size", "allreduce", "Python", "both", "both ÷ the longer", "at most", ""]]
    rows.append(["---", *["---:"] * 6, "---"])
    for cell in cells:
        times, ratio, ceiling = (f"{ms:,.0f} ms" for ms in cell["median_ms"]), cell["ratio"], cell["ceiling"]
        judged = (str(ceiling), verdict(ratio <= ceiling)) if ceiling else ("", "")
        rows.append([cell["case"], name_size(cell["bytes"]), *times, f"{ratio:.2f}", *judged])
    return markdown(rows)


def at_hand(name):
    return CONTENDERS[name].available()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("groups", nargs=-1, type=click.Choice(GROUPS))
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--scale", type=click.FloatRange(0, 1000), default=1, help="Multiplies the iteration counts.")
@click.option("--overlap-size", type=SIZE, default="16MiB")
@click.option("--json", "report", type=click.File("w", lazy=False), help="Also write the figures here.")
def main(groups, rounds, scale, overlap_size, report):
    if overlap_size < 4:
        raise click.UsageError("--overlap-size must be at least 4")
    if missing := [name for name in CONTENDERS if not at_hand(name)]:
        click.echo(f"Not installed: {', '.join(missing)}. `make bench` installs every contender.", err=True)
    groups = groups or GROUPS
    rows = [row for group, rows in RACES.items() if group in groups for row in rows]
    rows = [row for row in rows if at_hand(row.ours) and any(map(at_hand, row.peers))]
    floors, overlaps = list(race(rows, rounds, scale)), []
    if "contexts" in groups:
        floors.append(race_contexts(rounds))
    if floors:
        click.echo(floors_table(floors))
    if "overlap" in groups and not can_make_hosts():
        click.echo("The overlap is left out: network namespaces need root and iproute2.", err=True)
    elif "overlap" in groups:
        overlaps = [race_overlap(name, overlap_size, rounds) for name in filter(at_hand, OVERLAPS)]
        click.echo(overlap_table(overlaps))
    if report:
        json.dump({"floors": floors, "overlaps": overlaps}, report, indent=2)


if __name__ == "__main__":
    main()
