"""Both ends of `spawn`: a rank reads the call from one memory file and writes its report to another."""

import contextlib
import math
import mmap
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import IO, Any

import aiocoll
from aiocoll._launch import pickling
from aiocoll._launch.job import Exit, LocalJob
from aiocoll._run import run
from aiocoll._settings import resolve
from aiocoll_transports.errors import AbortedError, PeerLostError
from aiocoll_transports.shm import memfd

GRACE = 1.0
_BOOTSTRAP = f"""\
import sys
call, report, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from {__name__} import be_rank
be_rank(int(call), int(report))"""


class RemoteTraceback(Exception):
    """The traceback of an error in another process, shown as that error's cause."""


@dataclass
class RankFailure:
    error: Any  # an exception once it has been unpickled
    traceback: str
    time: float  # on the monotonic clock, which a host's processes share
    is_consequence: bool


def run_ranks(
    fn: Callable[..., Awaitable[object]],
    size: int,
    args: tuple[object, ...],
    options: dict[str, Any],
    *,
    return_exceptions: bool,
) -> list[Any]:
    token = resolve(token=options.get("token"), environ={}).token
    job = LocalJob(size, grace=GRACE, token=token, tls=options.get("tls"))
    with contextlib.ExitStack() as files:
        call = files.enter_context(_memory_file())
        call.write(_pickle_call(fn, args, options))
        call.flush()
        reports = [files.enter_context(_memory_file()) for _ in range(size)]
        with job:
            for report in reports:
                descriptors = call.fileno(), report.fileno()
                command = [sys.executable, "-c", _BOOTSTRAP, *map(str, [*descriptors, *sys.path])]
                job.start(command, stdin=subprocess.DEVNULL, pass_fds=descriptors)
            try:
                exits = job.wait(keep_going=return_exceptions)
            except KeyboardInterrupt:
                job.stop(signal.SIGINT)
                job.wait()
                raise
        outcomes = {ended.rank: _read_outcome(reports[ended.rank], ended) for ended in exits}

    failures = [outcome for outcome in outcomes.values() if isinstance(outcome, RankFailure)]
    if failures and not return_exceptions:
        raise min(failures, key=lambda failure: (failure.is_consequence, failure.time)).error
    by_rank = [outcomes[rank] for rank in range(size)]
    return [outcome.error if isinstance(outcome, RankFailure) else outcome for outcome in by_rank]


def _memory_file() -> IO[bytes]:
    return open(memfd.create("aiocoll-spawn"), "w+b")


def _pickle_call(fn: object, args: tuple[object, ...], options: dict[str, Any]) -> bytes:
    try:
        return pickling.dumps((fn, args, options))
    except Exception as error:
        suspects = {
            f"fn ({fn!r})": fn,
            **{f"args[{index}]": arg for index, arg in enumerate(args)},
            **options,
        }
        culprit = next((name for name, value in suspects.items() if not _can_pickle(value)), "the call")
        raise TypeError(
            f"{culprit} cannot be sent to another process: {error}. "
            "Make locks, sockets and open files inside fn, rather than passing or capturing them"
        ) from error


def _can_pickle(value: object) -> bool:
    try:
        pickling.dumps(value)
    except Exception:
        return False
    return True


def _read_outcome(report: IO[bytes], ended: Exit) -> object:
    report.seek(0)
    try:
        outcome = pickle.load(report)
    except (EOFError, pickle.UnpicklingError):
        return _death(ended)
    if not isinstance(outcome, RankFailure):
        return _death(ended) if ended.returncode else outcome
    outcome.error.__cause__ = RemoteTraceback(f"on rank {ended.rank}\n{outcome.traceback}".rstrip())
    outcome.error.add_note(f"Raised on rank {ended.rank}.")
    return outcome


def _death(ended: Exit) -> RankFailure:
    error = PeerLostError(f"{ended} before it had finished", [ended.rank])
    # A signal is nobody's answer to another rank's error, but an exit may be.
    when = -math.inf if ended.returncode < 0 and not ended.told_to_stop else math.inf
    return RankFailure(error, "", when, is_consequence=ended.told_to_stop)


def be_rank(call_descriptor: int, report_descriptor: int) -> None:
    """The life of a spawned process."""
    os.set_inheritable(report_descriptor, False)
    with open(report_descriptor, "wb") as report:
        reported: BaseException | None = None

        def report_failure(error: BaseException) -> None:
            nonlocal reported
            if reported is None and not isinstance(error, SystemExit):
                reported = error
                when, text = time.monotonic(), "".join(traceback.format_exception(error))
                report.write(
                    pickling.dumps(RankFailure(pickling.portable(error), text, when, _is_echo(error)))
                )
                report.flush()

        async def main() -> object:
            async with aiocoll.connect(**options) as ctx:
                try:
                    return await fn(ctx, *args)
                except BaseException as error:
                    report_failure(error)  # before leaving the context makes the others fail too
                    raise

        try:
            with mmap.mmap(call_descriptor, 0, access=mmap.ACCESS_READ) as call:
                os.close(call_descriptor)
                fn, args, options = pickle.loads(call)
            report.write(_pickle_result(run(main())))
        except SystemExit:
            raise
        except BaseException as error:
            report_failure(error)
            sys.exit(1)


def _pickle_result(result: object) -> bytes:
    try:
        return pickling.dumps(result)
    except Exception as error:
        raise TypeError(
            f"the {type(result).__name__} that fn returned cannot be sent to the parent: {error}. "
            "Return plain data"
        ) from error


def _is_echo(error: BaseException) -> bool:
    """Whether `error` only says that another rank failed."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_echo, error.exceptions))
    return isinstance(error, PeerLostError | AbortedError)
