"""Runs every benchmark that `make bench` has, and writes their tables (report.md) and plots into a folder."""

import json
import subprocess
import sys
import time
from pathlib import Path

import click
import numpy as np
from contenders import TITLES
from matplotlib.figure import Figure
from tables import markdown, name_size, name_time

HERE = Path(__file__).parent
RACES = {
    "two": "--sizes 8,2K,64K,100K,1M,3M,16M,128M",
    "crowded": "--sizes 8,2K,64K,1M,3M,16M,128M --ranks 4,8 --transports shm",
    "others": "--sizes 8,64K,1M,5M,64M --transports shm "
    "--collectives broadcast,allgather,reduce_scatter,alltoall",
}
OTHERS = ["citizen.py", "scaling.py", "fused.py", "idle.py", "observing.py"]


def run(program, *arguments):
    click.echo(f"{program} {' '.join(map(str, arguments))}", err=True)
    return subprocess.check_output([sys.executable, HERE / program, *map(str, arguments)], text=True)


def table(cells):
    names = [name for name in TITLES if any(name in cell["median_us"] for cell in cells)]
    rows = [["call", "ranks", "link", "size", *(TITLES[name] for name in names), "ratio"]]
    rows.append(["---", "---:", "---", *["---:"] * (len(names) + 2)])
    for cell in cells:
        where = cell["collective"], str(cell["ranks"]), cell["transport"], name_size(cell["bytes"])
        times = (name_time(cell["median_us"].get(name)) for name in names)
        rows.append([*where, *times, "" if cell["ratio"] is None else f"{cell['ratio']:.2f}"])
    return markdown(rows)


def memcpy_rate(nbytes):
    """The best GB/s at which one core copies a buffer of this size."""
    source, target = np.ones(nbytes, np.uint8), np.ones(nbytes, np.uint8)
    times = []
    for _ in range(9):
        began = time.perf_counter()
        np.copyto(target, source)
        times.append(time.perf_counter() - began)
    return nbytes / min(times) / 1e9


def plot(cells, transport, path):
    """Two ranks, for which the bus bandwidth of an allreduce is its size over its time."""
    cells = [cell for cell in cells if cell["transport"] == transport]
    sizes = np.array([cell["bytes"] for cell in cells])
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle(f"allreduce of float32, 2 ranks, {'one host' if transport == 'shm' else 'loopback TCP'}")
    time_axes, rate_axes = figure.subplots(1, 2)
    for name in (name for name in TITLES if name in cells[0]["median_us"]):
        times = np.array([cell["median_us"][name] for cell in cells])
        style = {"marker": "o", "markersize": 3, "linewidth": 2.5 if name == "aiocoll" else 1}
        time_axes.loglog(sizes, times, label=TITLES[name], **style)
        rate_axes.semilogx(sizes, sizes / times / 1e3, **style)
    copied = sizes[sizes >= 1 << 20]
    rate_axes.semilogx(copied, list(map(memcpy_rate, copied)), "--", color="gray", label="memcpy on one core")
    ticks = [8, 1 << 10, 64 << 10, 2 << 20, 128 << 20]
    for axes, label in (time_axes, "time, µs"), (rate_axes, "bus bandwidth, GB/s"):
        axes.set_xticks(ticks, map(name_size, ticks))
        axes.set(ylabel=label)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rounds", type=click.IntRange(1), default=3, help="Of the races.")
@click.option("--to", "folder", type=click.Path(file_okay=False, path_type=Path), default="build/bench")
def main(rounds, folder):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "report.md").open("w", buffering=1) as report:
        click.echo(output := run("targets.py", "--rounds", rounds, "--json", folder / "targets.json"))
        report.write(f"## targets.py\n\n{output}\n")
        for race, arguments in RACES.items():
            path = folder / f"{race}.json"
            click.echo(run("race.py", *arguments.split(), "--rounds", rounds, "--json", path))
            cells = json.loads(path.read_text())["cells"]
            report.write(f"## race.py {arguments}\n\nMedian µs a call.\n\n{table(cells)}\n")
            if race == "two":
                for transport in "shm", "tcp":
                    plot(cells, transport, folder / f"allreduce-{transport}.png")
        for program in OTHERS:
            click.echo(output := run(program))
            report.write(f"## {program}\n\n{output}\n")
    click.echo(f"The tables and plots are in {folder}.")


if __name__ == "__main__":
    main()
