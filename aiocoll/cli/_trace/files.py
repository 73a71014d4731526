"""Finds trace files, and reads that of one rank."""

import gzip
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from aiocoll_transports.protocol.observe.tracing import FORMAT, VERSION

_BROKEN_ARCHIVE = (EOFError, zlib.error, gzip.BadGzipFile)


class LaterFormatError(Exception):
    pass


class _Format(msgspec.Struct):
    format: str
    version: int


class _Header(msgspec.Struct):
    run: str
    group: str
    member: str
    rank: int
    host: str
    monotonic_ns: int
    wall_ns: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _ContextLine(msgspec.Struct, array_like=True, tag="context"):
    number: int
    context: str
    rank: int
    size: int


class _CallLine(msgspec.Struct, array_like=True, tag="call"):
    context: int
    start: int
    end: int | None
    name: tuple[str, int | str]
    failure: str | None


_decode_line = msgspec.json.Decoder(_ContextLine | _CallLine).decode


@dataclass(eq=False)
class Trace:
    header: _Header
    calls: list["TracedCall"] = field(default_factory=list)
    contexts: dict[int, _ContextLine] = field(default_factory=dict)
    damaged_lines: int = 0
    offset: int = 0
    """What to add to this rank's times for those of the common axis."""


@dataclass(eq=False, slots=True)
class TracedCall:
    trace: Trace
    context: _ContextLine
    start: int
    end: int | None
    signature: str
    tag: int | str
    failure: str | None

    @property
    def kind(self) -> str:
        return self.signature.partition("(")[0]

    @property
    def is_message(self) -> bool:
        return self.kind in ("send", "recv", "sendrecv")

    @property
    def common_start(self) -> int:
        return self.start + self.trace.offset


def find(folder: Path, on_error: Callable[[OSError], None]) -> list[Path]:
    """Those in `folder` and below it, each original before its copies. Links to folders are followed once."""
    found, visited = [], {folder.resolve()}
    for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=True):
        found += [Path(parent, name) for name in folders + names if name.endswith((".jsonl", ".jsonl.gz"))]
        fresh = {Path(parent, name).resolve(): name for name in sorted(folders)}
        folders[:] = [name for real, name in fresh.items() if real not in visited]
        visited.update(fresh)
    return sorted(found, key=lambda path: (len(path.parts), len(path.name), path))


def read(path: Path) -> Trace | None:
    """As much as can be read; None for a file that is no trace."""
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        try:
            header = _read_header(file.readline(1 << 16))
        except _BROKEN_ARCHIVE:
            return None
        if header is None:
            return None
        trace = Trace(header, offset=header.wall_ns - header.monotonic_ns)
        calls: dict[tuple[int, int], TracedCall] = {}
        for text in filter(bytes.strip, _lines(file, trace)):
            try:
                line = _decode_line(text)
                if isinstance(line, _ContextLine):
                    trace.contexts[line.number] = line
                else:  # a call's end replaces the line that said it was waiting
                    call = TracedCall(
                        trace, trace.contexts[line.context], line.start, line.end, *line.name, line.failure
                    )
                    calls[line.start, line.context] = call
            except (ValueError, KeyError, RecursionError):
                trace.damaged_lines += 1
    trace.calls = [calls[key] for key in sorted(calls)]
    return trace


def _lines(file: Iterable[bytes], trace: Trace) -> Iterator[bytes]:
    try:
        yield from file
    except _BROKEN_ARCHIVE:
        trace.damaged_lines += 1


def _read_header(text: bytes) -> _Header | None:
    try:
        kind = msgspec.json.decode(text, type=_Format)
        if kind.format != FORMAT:
            return None
        if kind.version > VERSION:
            raise LaterFormatError(
                f"is of format version {kind.version}, and this aiocoll reads up to {VERSION}"
            )
        return msgspec.json.decode(text, type=_Header)
    except (ValueError, RecursionError):
        return None
