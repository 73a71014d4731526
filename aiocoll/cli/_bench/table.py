"""Prints `aiocoll bench`'s rows as they come, above a progress bar if there is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import click

from aiocoll.cli._bench.measure import Row

# Heading, unit, width, and the field of a row with its format.
_COLUMNS = (
    ("size", "(B)", 11, "size", "d"),
    ("count", "(elements)", 11, "count", "d"),
    ("type", "", 10, "type", "s"),
    ("redop", "", 5, "op", "s"),
    ("time", "(us)", 10, "time_us", ".2f"),
    ("p50", "(us)", 10, "p50_us", ".2f"),
    ("p99", "(us)", 10, "p99_us", ".2f"),
    ("algbw", "(GB/s)", 7, "algbw_gb_per_s", ".2f"),
    ("busbw", "(GB/s)", 7, "busbw_gb_per_s", ".2f"),
    ("wrong", "", 6, "wrong", "d"),
)


@contextlib.contextmanager
def table(title: str, length: int) -> Iterator[Callable[[Row], None]]:
    """Print the headings, and return a function that prints one of `length` rows."""
    click.echo(f"# {title}")
    click.echo("#" + " ".join(heading.rjust(width) for heading, _, width, *_ in _COLUMNS))
    click.echo("#" + " ".join(unit.rjust(width) for _, unit, width, *_ in _COLUMNS).rstrip())
    if not sys.stderr.isatty():
        yield lambda row: click.echo(_line(row))
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    # It is drawn between rows only: a thread that redrew it would disturb the timings.
    progress = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    task = progress.add_task("", total=length)

    def show(row: Row) -> None:
        progress.stop()
        click.echo(_line(row))
        progress.advance(task)
        progress.start()

    with progress:
        yield show


def _line(row: Row) -> str:
    cells = ((getattr(row, field), spec, width) for _, _, width, field, spec in _COLUMNS)
    return " " + " ".join(
        ("-" if value is None else format(value, spec)).rjust(width) for value, spec, width in cells
    )
