"""`aiocoll bench --plot`: time and bus bandwidth against size."""

import importlib.util
import os
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import click

from aiocoll.cli._measure import Row

_SUFFIXES = (".png", ".svg", ".pdf")


class _PlotFile(click.ParamType[Path]):
    """Checked before the run, so that no measurement is lost to a plot that cannot be made."""

    name = "file"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = Path(str(value)).expanduser()
        if path.suffix.lower() not in _SUFFIXES:
            self.fail(f"{str(path)!r} must end in one of {', '.join(_SUFFIXES)}.", param, ctx)
        if not os.access(path.parent, os.W_OK):
            self.fail(f"{str(path)!r} is not in a folder that can be written to.", param, ctx)
        if importlib.util.find_spec("matplotlib") is None:
            self.fail("plotting needs matplotlib: pip install matplotlib.", param, ctx)
        return path


PLOT_FILE = _PlotFile()


def plot(title: str, rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(title)
    time_axes, rate_axes = figure.subplots(1, 2, sharex=True)
    for label, group in groupby(rows, lambda row: f"{row.type} {row.op or ''}".strip()):
        series = list(group)
        sizes = [max(1, row.size) for row in series]
        time_axes.loglog(sizes, [row.time_us for row in series], ".-", label=label)
        rate_axes.plot(sizes, [row.busbw_gbps for row in series], ".-")
    time_axes.set(xlabel="bytes", ylabel="time, µs")
    rate_axes.set(xlabel="bytes", ylabel="bus bandwidth, GB/s")
    time_axes.legend(frameon=False, fontsize="small")
    for axes in time_axes, rate_axes:
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)
