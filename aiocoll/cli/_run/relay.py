"""Copies the ranks' output to the launcher's, with each line marked by its rank."""

import os
import select
import selectors
import threading
import time
from typing import IO, Self

# The start of a line waits for its end, within these limits, so that no other rank's output splits it.
_LINE_PATIENCE = 0.5
_LONGEST_HELD = 16 * 2**20
_READ_SIZE = 2**20  # as much as a pipe can hold
_TAIL_SIZE = 2**16


class _Destination:
    """A file that ranks take turns to write lines to."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._mid_line: RankOutput | None = None

    def write(self, stream: "RankOutput", data: bytes) -> None:
        if self._mid_line is not stream:
            self.end_line()
            data = stream.prefix + data
        self._mid_line = None if data.endswith(b"\n") else stream
        self._write(data[:-1].replace(b"\n", b"\n" + stream.prefix) + data[-1:])

    def end_line(self, only: "RankOutput | None" = None) -> None:
        if self._mid_line is not None and only in (None, self._mid_line):
            self._mid_line = None
            self._write(b"\n")

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])


class RankOutput:
    """One rank's standard output or error. `tail` is the last of what it wrote."""

    def __init__(self, pipe: IO[bytes], prefix: bytes, destination: _Destination) -> None:
        os.set_blocking(pipe.fileno(), False)
        self.pipe = pipe
        self.prefix = prefix
        self.tail = b""
        self.flush_at: float | None = None
        self._destination = destination
        self._held = bytearray()

    def copy(self) -> bool:
        """Pass on the whole lines that have arrived. False at the end of the stream."""
        try:
            data = os.read(self.pipe.fileno(), _READ_SIZE)
        except BlockingIOError:
            return True
        self.tail = (self.tail + data)[-_TAIL_SIZE:]
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self._held += lines + newline
            self.flush()
        self._held += rest
        if len(self._held) >= _LONGEST_HELD:
            self.flush()
        elif self._held and self.flush_at is None:
            self.flush_at = time.monotonic() + _LINE_PATIENCE
        return bool(data)

    def flush(self) -> None:
        held, self.flush_at = bytes(self._held), None
        self._held.clear()
        if held:
            self._destination.write(self, held)

    def finish(self) -> None:
        self.flush()
        self._destination.end_line(only=self)


class Relay:
    """A context manager with a thread that copies streams. Leave it once their writers have been ended."""

    def __init__(self, ranks: range, *, prefixed: bool) -> None:
        width = len(str(ranks[-1]))
        self._prefixes = (b"[%*d] " % (width, rank) if prefixed else b"" for rank in ranks)
        self._stdout = _Destination(1)
        self._stderr = self._stdout if os.path.sameopenfile(1, 2) else _Destination(2)
        self._streams: list[RankOutput] = []
        self._selector = selectors.DefaultSelector()
        self._finished = os.eventfd(0)
        self._selector.register(self._finished, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._copy_all, name="aiocoll-output")
        self.errors: list[RankOutput] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        os.eventfd_write(self._finished, 1)
        if self._thread.is_alive():
            self._thread.join()
        self._selector.close()
        os.close(self._finished)

    def add(self, stdout: IO[bytes], stderr: IO[bytes]) -> None:
        """Take over the next rank's pipes."""
        prefix = next(self._prefixes)
        self.errors.append(RankOutput(stderr, prefix, self._stderr))
        for stream in RankOutput(stdout, prefix, self._stdout), self.errors[-1]:
            self._streams.append(stream)
            self._selector.register(stream.pipe, selectors.EVENT_READ, stream)

    def start(self) -> None:
        self._thread.start()

    def _copy_all(self) -> None:
        last_round = False
        while not last_round:
            first_flush = min((s.flush_at for s in self._streams if s.flush_at is not None), default=None)
            timeout = None if first_flush is None else first_flush - time.monotonic()
            ready = {key.data for key, _ in self._selector.select(timeout)}
            # Not every pipe need reach its end: a daemon that a rank started may hold one for ever.
            last_round = None in ready
            now = time.monotonic()
            for stream in list(self._streams):
                if last_round or stream in ready or (stream.flush_at is not None and stream.flush_at <= now):
                    self._advance(stream, now, last_round)

    def _advance(self, stream: RankOutput, now: float, last_round: bool) -> None:
        try:
            if stream.copy() and not last_round:
                if stream.flush_at is not None and stream.flush_at <= now:
                    stream.flush()
                return
            stream.finish()
        except OSError:
            pass  # nobody reads on, as after `| head`: closing the pipe tells the rank so
        self._streams.remove(stream)
        self._selector.unregister(stream.pipe)
        stream.pipe.close()
