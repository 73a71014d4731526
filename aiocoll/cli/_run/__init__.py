"""`aiocoll run`: starts a script as the ranks of a job that are on this host."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

import click

from aiocoll._launch.job import Exit, LocalJob, Node
from aiocoll._stores.schemes import parse_url
from aiocoll._stores.url import split_url
from aiocoll.cli._run import blame
from aiocoll.cli._run.inspector import Inspector
from aiocoll.cli._run.relay import Relay
from aiocoll.cli._run.signals import SignalForwarder
from aiocoll.cli._types import DURATION, RANKS, WholeNumber
from aiocoll_transports.protocol.observe.wording import name_ranks


# The spellings of mpirun and torchrun work too, and torchrun's with underscores.
@click.command(
    context_settings={
        "allow_interspersed_args": False,
        "token_normalize_func": lambda name: name.replace("_", "-"),
    }
)
@click.option(
    "-n",
    "-np",
    "--ranks",
    "--nproc-per-node",
    "ranks",
    type=RANKS,
    metavar="N",
    help="How many processes to start here.",
)
@click.option("--nnodes", type=WholeNumber(1), default=1, metavar="H", help="How many hosts run this.")
@click.option("--node-rank", type=WholeNumber(0), metavar="R", help="This host's number, from 0.")
@click.option("--store", metavar="URL", help="Where the hosts meet; with --nnodes, AIOCOLL_STORE by default.")
@click.option("-m", "--module", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@click.option("--no-python", is_flag=True, help="SCRIPT is a program of its own.")
@click.option("--no-prefix", is_flag=True, help="Do not put the rank before each line of output.")
@click.option("--keep-going", is_flag=True, help="When a rank fails, let the others live.")
@click.option(
    "--grace",
    type=DURATION,
    default="5s",
    metavar="TIME",
    help="How long ranks that must stop are given before SIGTERM, and again before SIGKILL.",
)
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    ranks: int | None,
    nnodes: int,
    node_rank: int | None,
    store: str | None,
    is_module: bool,
    no_python: bool,
    no_prefix: bool,
    keep_going: bool,
    grace: float,
    script: str,
    args: Sequence[str],
) -> None:
    """Run SCRIPT as N ranks on this host.

    In each, aiocoll.connect() needs no arguments. Whatever follows SCRIPT is passed to it.

    \b
      aiocoll run -n 4 train.py --epochs 3
      aiocoll run -n 4 -m package.train
      aiocoll run -n 8 --nnodes 2 --node-rank 0 --store node0:29400 train.py

    With --store, give every host the same secret in AIOCOLL_TOKEN.

    If the job is stuck, send this command SIGUSR1: it prints who waits for whom.
    """
    if ranks is None:
        raise click.UsageError(f"Give the number of ranks before the script: aiocoll run -n 4 {script}")
    command = [*_program(script, is_module=is_module, no_python=no_python), *args]
    job = LocalJob(ranks, grace=grace, node=_node(nnodes, node_rank, store))
    inspector = Inspector()
    signals = SignalForwarder(job, inspector)
    relay = Relay(job.ranks, prefixed=not no_prefix)
    with relay, job, contextlib.closing(inspector), signals.installed():
        for rank in job.ranks:
            _start_rank(job, relay, inspector, command, rank)
        relay.start()
        signals.release()
        exits = job.wait(keep_going=keep_going)

    tails = {rank: stream.tail for rank, stream in zip(job.ranks, relay.errors, strict=True)}
    cause = blame.root_cause(exits, tails)
    if cause is None:
        return
    if cause.told_to_stop and signals.stopped_by is not None:
        click.echo(f"aiocoll: stopped by {signals.stopped_by.name}", err=True)
        sys.exit(128 + signals.stopped_by)
    _report(cause, exits, tails[cause.rank])
    sys.exit(cause.status)


def _node(count: int, rank: int | None, store: str | None) -> Node | None:
    if rank is None and count > 1:
        raise click.UsageError(f"--nnodes {count} needs --node-rank: this host's number, 0 to {count - 1}.")
    if rank is not None and rank >= count:
        raise click.UsageError(f"--node-rank {rank} must be less than --nnodes, which is {count}.")
    store = (store or "").strip() or (os.environ.get("AIOCOLL_STORE", "").strip() if count > 1 else "")
    if not store:
        if count == 1:
            return None
        raise click.UsageError(
            f"--nnodes {count} needs --store (or AIOCOLL_STORE), such as tcp://HOST:29400 with the "
            "address of the host that has --node-rank 0."
        )
    try:
        parse_url(store)
    except ValueError as error:
        raise click.BadParameter(str(error).removeprefix("store="), param_hint="--store") from None
    if split_url(store).scheme == "mpi":
        raise click.UsageError("--store mpi:// serves only processes that mpirun starts: give another store.")
    return Node(store, rank or 0, count)


def _program(script: str, *, is_module: bool, no_python: bool) -> list[str]:
    if is_module and no_python:
        raise click.UsageError("-m and --no-python exclude each other: give one of them.")
    if is_module:
        return [sys.executable, "-m", script]
    if no_python:
        if shutil.which(script) is None:
            raise click.UsageError(
                f"{script!r} is not a program on PATH, nor the path of an executable file."
            )
        return [script]
    if not os.path.exists(script):
        raise click.UsageError(
            f"There is no file {script!r}. Give the path of a Python script, "
            "or put -m before a module or --no-python before a program."
        )
    return [sys.executable, "--", script]


def _start_rank(job: LocalJob, relay: Relay, inspector: Inspector, command: Sequence[str], rank: int) -> None:
    # Reading the terminal from outside its foreground process group would suspend the job.
    stdin = None if rank == 0 and not os.isatty(0) else subprocess.DEVNULL
    defaults = {"PYTHONUNBUFFERED": "1", **inspector.environment}
    try:
        process = job.start(command, defaults, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    except OSError as error:
        raise click.ClickException(f"cannot start {command[0]!r}: {error.strerror}") from None
    assert process.stdout is not None
    assert process.stderr is not None
    relay.add(process.stdout, process.stderr)
    inspector.processes[rank] = process


def _report(cause: Exit, exits: Sequence[Exit], error_tail: bytes) -> None:
    others = [ended.rank for ended in exits if ended.returncode and ended is not cause]
    if others and (traceback := blame.last_traceback(error_tail)):
        click.echo(f"aiocoll: the first failure, on rank {cause.rank}:", err=True)
        click.echo(traceback.rstrip(), err=True)
    rest = f"; then {name_ranks(others)} ended" if others else ""
    click.echo(f"aiocoll: {cause}{rest}", err=True)
