"""Runs commands, each within its share of the time, and keeps one report of all that they print."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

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
        self._report.write(f"{text}\n".encode(errors="replace"))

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
        failures = 0
        for index, command in enumerate(step.commands):
            status = None if self._must_stop(end) else self._execute(command, step.environment, end)
            if status is None and not (step.must_finish or failures or self._interrupted):
                return f"passed {index} of {len(step.commands)} commands, and had no time for more"
            if status is None:
                cause = "interrupted" if self._interrupted else "OUT OF TIME"
                progress = f" in command {index + 1} of {len(step.commands)}" * (len(step.commands) > 1)
                return cause + progress + f"; {failures} FAILED before" * bool(failures)
            if not step.is_success(status):
                self.write(f"FAILED with status {status}")
                failures += 1
        if failures and len(step.commands) > 1:
            return f"FAILED in {failures} of {len(step.commands)} commands"
        return "FAILED" if failures else "passed"

    def _must_stop(self, end: float) -> bool:
        return self._interrupted or time.monotonic() >= end

    def _execute(self, command: Sequence[str], additions: Mapping[str, str], end: float) -> int | None:
        """Its exit status, or None if it had to be ended."""
        self.write(f"\n$ {shlex.join(command)}")
        try:
            process = subprocess.Popen(
                command,
                cwd=self._folder,
                env={**self._environment, **additions},
                stdin=subprocess.DEVNULL,
                stdout=self._report,
                stderr=self._report,
                process_group=0,
            )
        except OSError as error:
            self.write(error.strerror or str(error))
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


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
