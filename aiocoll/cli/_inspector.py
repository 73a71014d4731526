"""The launcher's side of SIGUSR1: asks every rank for its flight recorder, and says who holds up whom."""

import contextlib
import os
import secrets
import socket
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

import click
import msgspec

from aiocoll._inspection import VARIABLE, ContextReport, Pending, Report
from aiocoll_transports.protocol.wording import name_ranks, printable

ANSWER_TIME = 2.0


class Inspector:
    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._listener = socket.socket(socket.AF_UNIX)
        self._sockets: list[socket.socket] = []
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
            click.echo(
                "\n".join([*_recorders(reports, self._ranks), f"aiocoll: {verdict(reports)}"]), err=True
            )

    def _ask(self) -> Iterator[Report]:
        with contextlib.suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                _, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                if uid == os.geteuid():
                    self._sockets.append(sock)
                else:
                    sock.close()
        for sock in self._sockets:
            sock.setblocking(False)
            with contextlib.suppress(OSError):
                while sock.recv(1 << 16):  # an answer that came too late for the last question
                    pass
            with contextlib.suppress(OSError):
                sock.send(b"?", socket.MSG_NOSIGNAL)
        due = time.monotonic() + ANSWER_TIME
        for sock in self._sockets:
            sock.settimeout(max(0.01, due - time.monotonic()))
            with contextlib.suppress(OSError, ValueError), sock.makefile("rb") as answers:
                yield msgspec.json.decode(answers.readline(), type=Report)


def _recorders(reports: Sequence[Report], ranks: Sequence[int]) -> Iterator[str]:
    for report in reports:
        lines = [line for context in report.contexts for line in context.text.split("\n")] or [
            "no open context"
        ]
        lines += [f"is running {report.code}"] if report.code else []
        yield from (f"[{report.rank}] {printable(line)}" for line in lines)
    if silent := set(ranks) - {report.rank for report in reports}:
        yield f"aiocoll: no answer from {name_ranks(silent)}: not yet connected, stopped, or ended"


def verdict(reports: Sequence[Report]) -> str:
    """One line on the call that has waited longest, in the ranks of its context."""
    groups: dict[tuple[int, int], dict[int, ContextReport]] = defaultdict(dict)
    code = {}
    for report in reports:
        for context in report.contexts:
            groups[context.identity][context.rank] = context
            code[context.identity, context.rank] = report.code
    waits = [
        (call, context) for group in groups.values() for context in group.values() for call in context.pending
    ]
    if not waits:
        return "no rank is waiting in a call"
    # A `recv` may well wait for ever, so a collective says more.
    call, context = max(waits, key=lambda wait: (wait[0].place is not None, wait[0].waited))
    if call.place is None:
        return printable(f"rank {context.rank} waits in {call.name} for {name_ranks(call.awaited)}")

    group, states = groups[context.identity], defaultdict(list)
    for rank in range(context.size):
        states[_state(group.get(rank), call)].append(rank)
    clauses = []
    for (one, many), ranks in sorted(states.items(), key=lambda state: context.rank not in state[1]):
        clause = f"{name_ranks(ranks)} {many if ranks[1:] else one}"
        place = code.get((context.identity, ranks[0]))
        clauses.append(f"{clause}, and is running {place}" if place and not ranks[1:] else clause)
    return printable("; ".join(clauses))


def _state(context: ContextReport | None, call: Pending) -> tuple[str, str]:
    """What a rank has to do with `call`, said of one rank and of several."""
    assert call.place is not None
    if context is None:
        return "gave no answer", "gave no answer"
    for own in context.pending:
        if own.place == call.place:
            what = call.name if own.signature == call.signature else own.signature
            return f"waits in {what}", f"wait in {what}"
    tag, number = call.place
    if dict(context.next_numbers).get(tag, 0) > number:
        return "has ended it", "have ended it"
    return "has not called it", "have not called it"
