"""What the launcher does with the signals that it gets."""

import contextlib
import signal
import time
from collections.abc import Iterator

from aiocoll._launch.job import LocalJob
from aiocoll.cli._run.inspector import Inspector

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT)
# A wrapper such as `make` or `timeout` may pass on a signal that the launcher got as well.
_SAME_KEYPRESS = 0.5


class SignalForwarder:
    """Passes the launcher's signals to the ranks. They wait for `release`, so that none is missed."""

    def __init__(self, job: LocalJob, inspector: Inspector) -> None:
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
