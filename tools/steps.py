"""Runs commands, each within its share of the time, and keeps one report of all that they print."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

GRACE = 4.0
"""Seconds between Ctrl-C, at which pytest lists its failures so far, and the end of a process group."""

# Steps get only these variables, so no traceback can quote a secret, and no setting leads to another host.
_PASSED_ON = re.compile(
    r"PATH|HOME|TMPDIR|LANG|CC|CXX|CPATH|LIBRARY_PATH|CONDA_PREFIX|(C|CPP|LD|AIOCOLL_C)FLAGS"
    r"|PYTHON(PATH|HOME|USERBASE|NOUSERSITE)|(LC|LD|CCACHE|CUDA|CUPY|NVIDIA|NCCL|PYTORCH|JAX|XLA)_\w+"
)
_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|AUTH|CREDENTIAL")


def harmless_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if _PASSED_ON.fullmatch(name) and not _SECRET.search(name) and "://" not in value
    }


@dataclass
class Step:
    name: str
    share: float
    """The fraction that it may take of the time that is left."""
    commands: Sequence[Sequence[str]]
    environment: Mapping[str, str] = field(default_factory=dict)
    is_success: Callable[[int], bool] = lambda status: status == 0
    must_finish: bool = True
    jobs: int = 1
    """How many of its commands run at once."""


class Run:
    """Output goes straight into `report`, so that even SIGKILL leaves what there was."""

    def __init__(self, report: Path, deadline: float, environment: Mapping[str, str], folder: Path) -> None:
        self._path, self._deadline, self._environment, self._folder = report, deadline, environment, folder
        self._summary: list[str] = []
        self._interrupted = False
        self.succeeded = True
        report.write_bytes(b"")
        self._report = report.open("ab", buffering=0)

    def __enter__(self) -> "Run":
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        self._handlers = {number: signal.signal(number, self._interrupt) for number in numbers}
        return self

    def __exit__(self, *error: object) -> None:
        self._report.close()
        self._path.write_bytes("".join(self._summary).encode() + self._path.read_bytes())
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _interrupt(self, *_: object) -> None:
        self._interrupted = True

    def write(self, text: str) -> None:
        _print(self._report, text)

    def announce(self, text: str) -> None:
        """For the terminal, and the top of the report."""
        self._summary.append(f"{text}\n")
        with contextlib.suppress(OSError):  # the terminal has hung up
            print(text, flush=True)

    def take(self, steps: Sequence[Step]) -> None:
        for step in steps:
            began = time.monotonic()
            self.write(f"\n==== {step.name} ====")
            outcome = self._take(step, began + step.share * (self._deadline - GRACE - began))
            self.succeeded &= outcome.startswith("passed")
            self.write(line := f"{step.name:32}{time.monotonic() - began:4.0f} s  {outcome}")
            self.announce(line)

    def _take(self, step: Step, end: float) -> str:
        with ThreadPoolExecutor(step.jobs) as pool:
            attempts = [pool.submit(self._attempt, step, command, end) for command in step.commands]
            # Only this thread runs signals' handlers, and a signal that another took would not wake it.
            while wait(attempts, 0.05).not_done:
                pass
        results = [attempt.result() for attempt in attempts]
        count, failures = len(results), results.count(False)
        if None in results and not (step.must_finish or failures or self._interrupted):
            return f"passed {results.count(True)} of {count} commands, and had no time for more"
        if None in results:
            cause = "interrupted" if self._interrupted else "OUT OF TIME"
            progress = f" with {results.count(None)} of {count} commands unfinished" * (count > 1)
            return cause + progress + f"; {failures} FAILED" * bool(failures)
        if failures and count > 1:
            return f"FAILED in {failures} of {count} commands"
        return "FAILED" if failures else "passed"

    def _attempt(self, step: Step, command: Sequence[str], end: float) -> bool | None:
        """Whether it succeeded, or None if it did not get to finish."""
        if self._must_stop(end):
            return None
        with self._output(step) as output:
            _print(output, f"\n$ {shlex.join(command)}")
            if (status := self._execute(command, step.environment, end, output)) is None:
                _print(output, "ENDED before it had finished")
                return None
            if not (succeeded := step.is_success(status)):
                _print(output, f"FAILED with status {status}")
            return succeeded

    @contextlib.contextmanager
    def _output(self, step: Step) -> Iterator[IO[bytes]]:
        """Commands that run side by side each add theirs in one piece, when they end."""
        if step.jobs == 1:
            yield self._report
            return
        with tempfile.TemporaryFile("a+b", buffering=0) as own:
            yield own
            own.seek(0)
            self._report.write(own.read())

    def _must_stop(self, end: float) -> bool:
        return self._interrupted or time.monotonic() >= end

    def _execute(
        self, command: Sequence[str], additions: Mapping[str, str], end: float, output: IO[bytes]
    ) -> int | None:
        """Its exit status, or None if it had to be ended."""
        try:
            process = subprocess.Popen(
                command,
                cwd=self._folder,
                env={**self._environment, **additions},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        except OSError as error:
            _print(output, error.strerror or str(error))
            return 127
        try:
            while (status := _wait(process, 0.05)) is None and not self._must_stop(end):
                pass
            if status is None:
                os.killpg(process.pid, signal.SIGINT)
                _wait(process, GRACE)
            return status
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            _wait(process, 1)  # no longer: one that is stuck in a driver may never end


def _print(output: IO[bytes], text: str) -> None:
    output.write(f"{text}\n".encode(errors="replace"))


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
