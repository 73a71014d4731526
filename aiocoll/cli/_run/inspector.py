"""The launcher's side of SIGUSR1: asks every rank for its flight recorder, and prints them."""

import contextlib
import os
import secrets
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Iterator

import click
import msgspec
import psutil

from aiocoll._diagnostics.inspection import VARIABLE, ProcessReport
from aiocoll._launch.job import name_ending
from aiocoll.cli._run.verdict import verdict
from aiocoll_transports.protocol.observe.wording import name_ranks, printable

_ANSWER_TIME = 2.0


class Inspector:
    def __init__(self) -> None:
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        """By rank."""
        self._listener = socket.socket(socket.AF_UNIX)
        self._sockets: dict[socket.socket, int] = {}  # with the process at the other end
        self._busy = threading.Lock()
        name = f"aiocoll-inspector-{secrets.token_hex(8)}"
        self.environment = {VARIABLE: name}
        self._listener.bind(f"\0{name}")
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)

    def close(self) -> None:
        for sock in self._listener, *self._sockets:
            sock.close()

    def print_soon(self) -> None:
        """Safe in a signal handler."""
        threading.Thread(target=self._print, daemon=True).start()

    def _print(self) -> None:
        with self._busy:
            reports = sorted(self._ask(), key=lambda report: report.rank)
            unheard = self.processes.keys() - {report.rank for report in reports}
            silent = {rank: self._why_silent(self.processes[rank]) for rank in sorted(unheard)}
            lines = [f"[{report.rank}] {printable(line)}" for report in reports for line in _recorder(report)]
            lines += [f"[{rank}] {why}" for rank, why in silent.items()]
            click.echo("\n".join([*lines, f"aiocoll: {verdict(reports, silent)}"]), err=True)

    def _why_silent(self, process: subprocess.Popen[bytes]) -> str:
        if process.returncode is not None:
            return name_ending(process.returncode)
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(process.pid)
            family = [parent, *parent.children(recursive=True)]  # the rank may be under a shell script
            asked = [each for each in family if each.pid in self._sockets.values()]
            if {each.status() for each in asked or [parent]} & {
                psutil.STATUS_STOPPED,
                psutil.STATUS_TRACING_STOP,
            }:
                return "is stopped"
            if not asked:
                return "has not connected"
        return f"gave no answer in {_ANSWER_TIME:g} s, as when a long computation holds the GIL"

    def _ask(self) -> Iterator[ProcessReport]:
        with contextlib.suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                if uid == os.geteuid():
                    self._sockets[sock] = pid
                else:
                    sock.close()
        for sock in self._sockets:
            sock.setblocking(False)
            with contextlib.suppress(OSError):
                while sock.recv(1 << 16):  # an answer that came too late for the last question
                    pass
            with contextlib.suppress(OSError):
                sock.send(b"?", socket.MSG_NOSIGNAL)
        due = time.monotonic() + _ANSWER_TIME
        for sock in self._sockets:
            sock.settimeout(max(0.01, due - time.monotonic()))
            with contextlib.suppress(OSError, ValueError), sock.makefile("rb") as answers:
                yield msgspec.json.decode(answers.readline(), type=ProcessReport)


def _recorder(report: ProcessReport) -> Iterator[str]:
    for context in report.contexts:
        title, *lines = context.text.split("\n")
        members = [rank for rank in context.job_ranks if rank is not None]
        yield (
            title if members == list(range(len(members))) else f"{title}, a context of {name_ranks(members)}"
        )
        yield from lines
    if not report.contexts:
        yield "has no open context"
    if report.running:
        yield f"is running {report.running}"
    yield from (f"has a task suspended at {line}" for line in report.awaiting)
