"""`aiocoll bench`: times a collective over a range of sizes, with the flags and columns of nccl-tests."""

import importlib.util
import math
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import click
import psutil

import aiocoll
from aiocoll._collectives.operators import name_of
from aiocoll._settings import TRANSPORTS
from aiocoll._settings.launchers import detect_launcher
from aiocoll.cli._bench.measure import MAX_ITERATIONS, Effort
from aiocoll.cli._bench.series import Series
from aiocoll.cli._bench.workloads import DTYPE_ALIASES, DTYPES, OPS, WORKLOADS, Case
from aiocoll.cli._types import DURATION, RANKS, SIZE, OutputFile, WholeNumber
from aiocoll_transports.devices.cuda.driver import load as load_cupy

_DEFAULT_RANKS = 2
_MAX_SIZES = 10_000


def _choice(*names: str) -> "click.Choice[str]":
    return click.Choice(names, case_sensitive=False)


class _Collective(click.Choice[str]):
    """Also as nccl-tests and torch spell it, such as `all_reduce`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        letters = re.sub("[-_]", "", value.lower())
        known = (name for name in self.choices if name.replace("_", "") == letters)
        return super().convert(next(known, value), param, ctx)


class _ReportFile(OutputFile):
    """Only rank 0 writes it, so the other hosts of a job need not have its folder."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        launcher = detect_launcher()
        elsewhere = launcher and os.environ[launcher.rank].strip() != "0"
        return Path(value) if elsewhere else super().convert(value, param, ctx)


@click.command(epilog=f"COLLECTIVE is allreduce by default, or one of {', '.join(list(WORKLOADS)[1:])}.")
@click.argument("collective", type=_Collective(list(WORKLOADS)), default="allreduce", metavar="[COLLECTIVE]")
@click.option(
    "-n", "--ranks", type=RANKS, metavar="N", help=f"Processes to start.  [default: {_DEFAULT_RANKS}]"
)
@click.option("-b", "--minbytes", type=SIZE, metavar="SIZE", help="The first size.  [default: 8]")
@click.option("-e", "--maxbytes", type=SIZE, metavar="SIZE", help="The last size.  [default: 128M]")
@click.option("-f", "--stepfactor", type=float, metavar="X", help="Multiply the size by X.  [default: 2]")
@click.option("-i", "--stepbytes", type=SIZE, metavar="SIZE", help="Add to the size instead.")
@click.option(
    "-d",
    "--datatype",
    type=_choice(*DTYPES, *DTYPE_ALIASES, "all"),
    default="float32",
    metavar="TYPE",
    help="A NumPy type's name, bfloat16, or all.",
)
@click.option("-o", "--op", type=_choice(*OPS, "mean", "all"), default="sum", help="The reduction.")
@click.option("-r", "--root", type=WholeNumber(0), default=0, metavar="RANK", help="The root.")
@click.option("-c", "--check", type=bool, default="1", metavar="0|1", help="Verify the results.")
@click.option(
    "--rewrite", type=bool, default="1", metavar="0|1", help="Rewrite the input in each timed call."
)
@click.option(
    "-w",
    "--warmup-iters",
    "--warmup_iters",
    "warmup",
    type=WholeNumber(0, MAX_ITERATIONS),
    default=5,
    metavar="N",
    help="Untimed calls for each row.",
)
@click.option("--iters", type=WholeNumber(1, MAX_ITERATIONS), metavar="N", help="Timed calls for each row.")
@click.option(
    "--time", "seconds", type=DURATION, default="0.2s", metavar="TIME", help="Or, time for each row."
)
@click.option(
    "--transport",
    type=_choice(*(name for name in TRANSPORTS if name != "inproc")),
    help="[default: AIOCOLL_TRANSPORT, or auto]",
)
@click.option("--device", type=_choice("cpu", "cuda"), default="cpu", help="Where the buffers are.")
@click.option("--algorithm", default="auto", metavar="NAME", help="One of the collective's algorithms.")
@click.option(
    "--json",
    "json_path",
    type=_ReportFile(),
    help="Also write the results to this file.",
)
@click.option(
    "--plot",
    "plot_path",
    type=_ReportFile(".png", ".svg", ".pdf"),
    help="Also plot them: .png, .svg or .pdf.",
)
def bench(
    collective: str,
    ranks: int | None,
    minbytes: int | None,
    maxbytes: int | None,
    stepfactor: float | None,
    stepbytes: int | None,
    datatype: str,
    op: str,
    root: int,
    check: bool,
    rewrite: bool,
    warmup: int,
    iters: int | None,
    seconds: float,
    transport: str | None,
    device: str,
    algorithm: str,
    json_path: Path | None,
    plot_path: Path | None,
) -> None:
    """Time a collective and verify its results.

    It starts N ranks on this host. Under a launcher, such as mpirun, it is one rank of that job.

    \b
      aiocoll bench allreduce -n 4 -b 8 -e 128M -f 2
    """
    workload = WORKLOADS[collective]
    launched = bool(os.environ.get("AIOCOLL_RANK", "").strip() or detect_launcher())
    if algorithm != "auto" and not workload.has_algorithms:
        raise click.UsageError(f"{collective} has no algorithms: leave out --algorithm {algorithm!r}.")
    if device == "cuda" and collective.endswith("_object"):
        raise click.UsageError(f"{collective} takes no GPU buffers: leave out --device cuda.")
    if not 0 < seconds < math.inf:
        raise click.UsageError(f"--time must be more than 0 and finite, not {seconds}.")
    if plot_path and importlib.util.find_spec("matplotlib") is None:
        raise click.UsageError("--plot needs matplotlib: pip install matplotlib.")
    sizes = _sizes(minbytes, maxbytes, stepfactor, stepbytes) if workload.has_data else [0]
    _check_memory(sizes[-1], 1 if launched else ranks or _DEFAULT_RANKS)
    cases = [
        Case(count, DTYPES[dtype], reduction, root, algorithm)
        for dtype, reduction in _types_and_ops(datatype, op if workload.has_op else "sum")
        for count in dict.fromkeys(size // DTYPES[dtype].itemsize for size in sizes)
    ]
    effort = Effort(warmup, iters, seconds, check, rewrite)
    series = Series(collective, cases, effort, json_path, plot_path, device)

    try:
        if device == "cuda":
            load_cupy()
        if launched:
            wrong = aiocoll.run(_join(series, ranks, transport))
        else:
            wrong = max(aiocoll.spawn(series.run, ranks or _DEFAULT_RANKS, transport=transport))
    except (aiocoll.AiocollError, TypeError, ValueError, OSError) as error:
        raise click.ClickException(str(error)) from None
    if wrong:
        raise click.ClickException(f"{wrong} elements were wrong.")


def _sizes(first: int | None, last: int | None, factor: float | None, step: int | None) -> list[int]:
    if first is None:
        first = 8 if last is None else min(8, last)
    if last is None:
        last = max(128 * 2**20, first)
    if first > last:
        raise click.UsageError(f"-b {first} is above -e {last}: give the smaller size as -b.")
    if factor is not None and step is not None:
        raise click.UsageError("-f and -i exclude each other: give one of them.")
    if step == 0:
        raise click.UsageError("-i 0 never reaches -e: give a step such as 1M.")
    if factor is not None and not 1 < factor < math.inf:
        raise click.UsageError(f"-f {factor:g} never reaches -e: give a factor above 1, such as 2.")

    def steps(size: int) -> Iterator[int]:
        while size <= last:
            yield size
            size = size + step if step else max(size + 1, int(min(size * (factor or 2), last * 2 + 1)))

    sizes = list(islice(steps(first), _MAX_SIZES + 1))
    if len(sizes) > _MAX_SIZES:
        raise click.UsageError(f"That is more than {_MAX_SIZES} sizes: take larger steps with -i or -f.")
    return sizes


def _check_memory(size: int, local_ranks: int) -> None:
    if size * local_ranks > (available := psutil.virtual_memory().available):
        raise click.UsageError(
            f"{local_ranks} buffers of {size} bytes do not fit in the {available} that are free: lower -e."
        )


def _types_and_ops(datatype: str, op: str) -> list[tuple[str, Any]]:
    dtypes = DTYPES if datatype == "all" else [DTYPE_ALIASES.get(datatype, datatype)]
    ops = OPS if op == "all" else [name_of(op) or op]
    pairs = [(dtype, name) for dtype in dtypes for name in ops if DTYPES[dtype].kind in OPS[name][1]]
    if not pairs:
        raise click.UsageError(f"-o {op} is not defined for -d {datatype}: change one of them.")
    return pairs


async def _join(series: Series, ranks: int | None, transport: str | None) -> int:
    async with aiocoll.connect(transport=transport) as ctx:
        if ranks not in (None, ctx.size):
            raise click.UsageError(f"-n {ranks} differs from the launcher's {ctx.size} ranks: leave it out.")
        return await series.run(ctx)
