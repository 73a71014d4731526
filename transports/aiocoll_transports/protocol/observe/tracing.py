"""Writes one member's calls to a trace file: JSON Lines, in the format that `docs/debugging.md` gives."""

import asyncio
import itertools
import logging
import os
import socket
import time
from functools import lru_cache
from typing import TYPE_CHECKING

import msgspec

from aiocoll_transports.protocol.matching.call import Call
from aiocoll_transports.protocol.matching.ledger import MESSAGE, UPKEEP, Ledger, decode_tag

if TYPE_CHECKING:
    from aiocoll_transports.protocol.communicator import Communicator

log = logging.getLogger("aiocoll")

FORMAT, VERSION = "aiocoll-trace", 1
# What a killed rank loses at most, while its loop turns.
FLUSH_AFTER = 0.1

_encode_lines = msgspec.json.Encoder().encode_lines


class Tracer:
    def __init__(self, folder: str, run: int, name: str, root: "Communicator") -> None:
        self._endpoint = root.endpoint
        self._numbers = itertools.count()
        self._due: dict[Ledger, None] = {}
        self._shown_waiting: set[Ledger] = set()
        self._timer: asyncio.TimerHandle | None = None
        path = os.path.join(folder, f"rank-{root.rank}-{run:016x}-{root.endpoint.member:x}.jsonl")
        self._fd: int | None = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        header = {
            "format": FORMAT,
            "version": VERSION,
            "run": f"{run:x}",
            "group": _storable(name),
            "member": f"{root.endpoint.member:x}",
            "rank": root.rank,
            "host": _storable(socket.gethostname()),
            "monotonic_ns": time.monotonic_ns(),
            "wall_ns": time.time_ns(),
        }
        self._write(_encode_lines([header]))

    def follow(self, comm: "Communicator") -> None:
        comm.tracer = self
        number = comm.trace_number = next(self._numbers)
        self._write(_encode_lines([("context", number, f"{comm.context:x}", comm.rank, comm.size)]))

    def has_news(self, ledger: Ledger) -> None:
        """Called for the first line since `ledger` was flushed, and again when it holds a batch."""
        # The end of a wait goes out at once: should the rank now block, its file must not show it waiting.
        if ledger in self._due or ledger in self._shown_waiting:
            self._shown_waiting.discard(ledger)
            self._flush(ledger)
            return
        self._due[ledger] = None
        if self._timer is None and self._fd is not None:
            self._timer = self._endpoint.reactor.loop.call_later(FLUSH_AFTER, self._flush_all)

    def still_waiting(self, ledger: Ledger, call: Call) -> None:
        """Show a call that may never end. If it does, a second line with the same start follows."""
        if call.started_ns and not call.tag.startswith(UPKEEP):
            ledger.traced += b'["call",%d,%d,null%s' % (
                ledger.trace_number,
                call.started_ns,
                self.line_ending(call),
            )
            self._flush(ledger)
            self._shown_waiting.add(ledger)

    def line_ending(self, call: Call) -> bytes:
        """What follows the times on a call's line."""
        failure = call.failure and _storable(call.failure.text)
        return b",%s,%s]\n" % (_name(call.tag, call.signature, call.kind), msgspec.json.encode(failure))

    def close(self) -> None:
        self._flush_all()
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _flush_all(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        while self._due:
            self._flush(self._due.popitem()[0])

    def _flush(self, ledger: Ledger) -> None:
        lines, ledger.traced = ledger.traced, bytearray()
        self._due.pop(ledger, None)
        self._write(lines)

    def _write(self, lines: bytes | bytearray) -> None:
        if self._fd is None or self._endpoint.forked:
            return
        try:
            data = memoryview(lines)
            while data:
                data = data[os.write(self._fd, data) :]
        except OSError as error:  # a full disk must not fail the job
            log.warning("the trace stops here, for it cannot be written: %s", error)
            os.close(self._fd)
            self._fd = None


@lru_cache(maxsize=1024)
def _name(tag: bytes, signature: bytes, kind: str) -> bytes:
    text = signature.decode(errors="replace")
    if tag.startswith(MESSAGE):
        text = f"{kind}({text})" if text else kind
    user_tag = decode_tag(tag)
    return msgspec.json.encode([text, _storable(user_tag) if isinstance(user_tag, str) else user_tag])


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
