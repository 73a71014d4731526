"""The processes of one job on this host, from their start to the last one's end.

The ranks share a process group that the launcher is not in, so a terminal's Ctrl-C reaches them only
through the launcher, once. The group's leader is a guard: a shell that waits on a pipe from the launcher
and kills the group when that pipe closes, which it does however the launcher ends.
"""

import asyncio
import concurrent.futures
import contextlib
import math
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from aiocoll._run import run
from aiocoll_transports.net.processors import these_processors

MAX_RANKS = 1024
# A signal that the kernel gives to another thread does not wake the main one, which runs its handler.
_LONGEST_WAIT = 0.1
_GUARD = "trap '' HUP INT QUIT TERM USR1 USR2 TSTP TTIN TTOU; echo; read _; kill -KILL 0"


@dataclass(frozen=True)
class Exit:
    """How a rank's process ended."""

    rank: int
    returncode: int  # negative: killed by that signal
    told_to_stop: bool

    @property
    def status(self) -> int:
        """The exit status that a shell would report."""
        return self.returncode if self.returncode >= 0 else 128 - self.returncode

    def __str__(self) -> str:
        return f"rank {self.rank} {name_ending(self.returncode)}"


def name_ending(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with code {returncode}"
    try:
        return f"was killed by {signal.Signals(-returncode).name}"
    except ValueError:
        return f"was killed by signal {-returncode}"


@dataclass(frozen=True)
class Node:
    """This host's place among `count` that each start as many ranks, and meet at a store of the user's."""

    store: str = field(repr=False)
    rank: int = 0
    count: int = 1


class LocalJob:
    """A context manager that serves a store, starts ranks that can find it, and leaves no process behind.

    As one `node` of several it serves no store, and its ranks inherit their token from the environment.

    Ranks that have to stop get `grace` seconds to do so on their own, and as long again after SIGTERM.
    """

    def __init__(
        self, size: int, *, grace: float, token: str | None = None, tls: Any = None, node: Node | None = None
    ) -> None:
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f"size must be an int, the number of processes, not {size!r}")
        if not 1 <= size <= MAX_RANKS:
            raise ValueError(f"size must be from 1 to {MAX_RANKS} processes, not {size}")
        first = node.rank * size if node else 0
        self.ranks = range(first, first + size)
        self._node = node
        self._grace = grace
        self._token = token or os.urandom(24).hex()
        self._tls = tls
        self._processes: list[subprocess.Popen[bytes]] = []
        self._exits: list[Exit] = []
        # A SimpleQueue waits for ever if a signal's handler outlasts its timeout.
        self._events: queue.Queue[Exit] = queue.Queue()
        self._deadline = math.inf
        self._last_signal: signal.Signals | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if self._node:
                size = len(self.ranks) * self._node.count
                self._shared = {"AIOCOLL_STORE": self._node.store, "AIOCOLL_SIZE": str(size)}
            else:
                self._shared = {
                    "AIOCOLL_STORE": stack.enter_context(_store_in_background(self._token, self._tls)),
                    "AIOCOLL_SIZE": str(len(self.ranks)),
                    "AIOCOLL_TOKEN": self._token,
                }
            self._group = stack.enter_context(_guarded_process_group())
            stack.callback(self._kill_and_reap)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    def start(
        self, command: Sequence[str], defaults: Mapping[str, str] | None = None, **popen_options: Any
    ) -> subprocess.Popen[bytes]:
        """Start the next rank. `defaults` are environment variables that the user's own override."""
        rank = self.ranks[len(self._processes)]
        environment = {
            "OMP_NUM_THREADS": str(max(1, int(these_processors().capacity) // len(self.ranks))),
            **(defaults or {}),
            **os.environ,
            **self._shared,
            "AIOCOLL_RANK": str(rank),
            "AIOCOLL_LOCAL_RANK": str(len(self._processes)),
        }
        process = subprocess.Popen(command, env=environment, process_group=self._group, **popen_options)
        self._processes.append(process)
        threading.Thread(target=self._watch, args=(rank, process), daemon=True).start()
        return process

    def send_signal(self, signum: int) -> None:
        """Signal every rank and all that they started, once each."""
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                if process.returncode is None and os.getpgid(process.pid) != self._group:
                    process.send_signal(signum)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._group, signum)

    def stop(self, signum: signal.Signals) -> None:
        """Signal the ranks, and have `wait` press harder if they stay. Safe in a signal handler."""
        self._last_signal = signum
        self._deadline = math.inf if signum == signal.SIGKILL else time.monotonic() + self._grace
        self.send_signal(signum)

    def wait(self, *, keep_going: bool = False) -> list[Exit]:
        """Wait for all ranks and list them in the order they ended. A failure stops the rest by default."""
        while len(self._exits) < len(self._processes):
            timeout = min(max(0, self._deadline - time.monotonic()), _LONGEST_WAIT)
            try:
                ended = self._events.get(timeout=timeout)
            except queue.Empty:
                if time.monotonic() >= self._deadline:
                    had_warning = self._last_signal in (signal.SIGTERM, signal.SIGKILL)
                    self.stop(signal.SIGKILL if had_warning else signal.SIGTERM)
                continue
            self._exits.append(ended)
            if ended.returncode and not keep_going:
                self._deadline = min(self._deadline, time.monotonic() + self._grace)
        return self._exits

    def _watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        returncode = process.wait()
        self._events.put(Exit(rank, returncode, told_to_stop=self._last_signal is not None))

    def _kill_and_reap(self) -> None:
        self.send_signal(signal.SIGKILL)
        for process in self._processes:
            process.wait()


@contextlib.contextmanager
def _guarded_process_group() -> Iterator[int]:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD], stdin=pipe, stdout=pipe, env={}, process_group=0
    ) as guard:
        assert guard.stdout is not None
        guard.stdout.readline()  # from here on it survives the signals meant for the ranks
        yield guard.pid


@contextlib.contextmanager
def _store_in_background(token: str, tls: Any) -> Iterator[str]:
    """Serve a store from a thread, so that the caller may block and may have a loop of its own."""
    from aiocoll._stores.server import serve_store

    url: concurrent.futures.Future[str] = concurrent.futures.Future()
    finished: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def serve() -> None:
        async with serve_store(token=token, tls=tls) as server:
            url.set_result(server.url)
            await asyncio.wrap_future(finished)

    with concurrent.futures.ThreadPoolExecutor(1, "aiocoll-store") as thread:
        serving = thread.submit(lambda: run(serve()))
        try:
            either: list[concurrent.futures.Future[Any]] = [url, serving]
            concurrent.futures.wait(either, return_when=concurrent.futures.FIRST_COMPLETED)
            if not url.done():
                serving.result()
            yield url.result()
        finally:
            finished.set_result(None)
