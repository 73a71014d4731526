"""`aiocoll run`: starts a script as the ranks of a job that are on this host."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

import click

from aiocoll._launch.job import Exit, Job, Node
from aiocoll.cli import _blame
from aiocoll.cli._inspector import Inspector
from aiocoll.cli._relay import Relay
from aiocoll.cli._types import DURATION, RANKS
from aiocoll.rendezvous._url import parse_url, split_url

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT)
# A wrapper such as `make` or `timeout` may pass on a signal that the launcher got as well.
_SAME_KEYPRESS = 0.5


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n", "--ranks", type=RANKS, required=True, metavar="N", help="How many processes to start here."
)
@click.option(
    "--nnodes", type=click.IntRange(1, 2**20), default=1, metavar="H", help="How many hosts run this."
)
@click.option("--node-rank", type=click.IntRange(0), metavar="R", help="This host's number, from 0.")
@click.option("--store", metavar="URL", help="Where the hosts meet; with --nnodes, AIOCOLL_STORE by default.")
@click.option("-m", "--module", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@click.option("--no-python", is_flag=True, help="SCRIPT is a program of its own.")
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
    ranks: int,
    nnodes: int,
    node_rank: int | None,
    store: str | None,
    is_module: bool,
    no_python: bool,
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
    """
    command = [*_program(script, is_module=is_module, no_python=no_python), *args]
    job = Job(ranks, grace=grace, node=_node(nnodes, node_rank, store))
    inspector = Inspector(job.ranks)
    signals = _SignalForwarder(job, inspector)
    with Relay(job.ranks) as relay, job, contextlib.closing(inspector), signals.installed():
        for rank in job.ranks:
            _start_rank(job, relay, inspector, command, reads_input=rank == 0)
        relay.start()
        signals.release()
        exits = job.wait(keep_going=keep_going)

    tails = {rank: stream.tail for rank, stream in zip(job.ranks, relay.errors, strict=True)}
    cause = _blame.root_cause(exits, tails)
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


def _start_rank(
    job: Job, relay: Relay, inspector: Inspector, command: Sequence[str], *, reads_input: bool
) -> None:
    # Reading the terminal from outside its foreground process group would suspend the job.
    stdin = None if reads_input and not os.isatty(0) else subprocess.DEVNULL
    defaults = {"PYTHONUNBUFFERED": "1", **inspector.environment}
    try:
        process = job.start(command, defaults, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    except OSError as error:
        raise click.ClickException(f"cannot start {command[0]!r}: {error.strerror}") from None
    assert process.stdout is not None
    assert process.stderr is not None
    relay.add(process.stdout, process.stderr)


def _report(cause: Exit, exits: Sequence[Exit], error_tail: bytes) -> None:
    others = sorted(ended.rank for ended in exits if ended.returncode and ended is not cause)
    if others and (traceback := _blame.last_traceback(error_tail)):
        click.echo(f"aiocoll: the first failure, on rank {cause.rank}:", err=True)
        click.echo(traceback.rstrip(), err=True)
    rest = f"; then {'ranks' if others[1:] else 'rank'} {', '.join(map(str, others))} ended" if others else ""
    click.echo(f"aiocoll: {cause}{rest}", err=True)


class _SignalForwarder:
    """Passes the launcher's signals to the ranks. They wait for `release`, so that none is missed."""

    def __init__(self, job: Job, inspector: Inspector) -> None:
        self._inspector = inspector
        self.stopped_by: signal.Signals | None = None
        self._job = job
        self._stopped_at = 0.0
        self._held: list[int] | None = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            for signum in (*_STOPPING, *_PASSED_ON, signal.SIGUSR1):
                if signal.getsignal(signum) != signal.SIG_IGN:  # as SIGHUP is under `nohup`
                    restore.callback(signal.signal, signum, signal.signal(signum, self._handle))
            yield

    def release(self) -> None:
        held, self._held = self._held, None
        for signum in held or ():
            self._handle(signum, None)

    def _handle(self, signum: int, frame: object) -> None:
        if self._held is not None:
            self._held.append(signum)
        elif signum == signal.SIGUSR1:
            self._inspector.print_soon()
        elif signum in _PASSED_ON:
            self._job.send_signal(signum)
            if signum == signal.SIGTSTP:
                signal.raise_signal(signal.SIGSTOP)
        elif self.stopped_by is None:
            self.stopped_by, self._stopped_at = signal.Signals(signum), time.monotonic()
            self._job.stop(self.stopped_by)
        elif signum == signal.SIGINT and time.monotonic() - self._stopped_at > _SAME_KEYPRESS:
            self._job.stop(signal.SIGKILL)
