"""Reads the trace files of ranks, pairs up their calls, and puts their clocks on one axis."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from aiocoll_transports.protocol.tracing import FORMAT, VERSION

MESSAGES = ("send", "recv", "sendrecv")
# No rank can end one of these before every rank has started it.
_SYNCHRONISING = ("allreduce", "barrier", "allgather", "alltoall", "reduce_scatter", "agree")


class _Header(msgspec.Struct):
    run: str
    group: str
    rank: int
    host: str
    monotonic_ns: int
    wall_ns: int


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
    calls: list["Call"] = field(default_factory=list)
    damaged_lines: int = 0
    offset: int = 0
    """What to add to this rank's times for those of the common axis."""


@dataclass(eq=False, slots=True)
class Call:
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


def read(path: Path) -> Trace | None:
    """As much as can be read; None for a file that is no trace. Raises ValueError for a later format."""
    with path.open("rb") as file:
        try:
            first: Any = json.loads(file.readline(1 << 16))
            if first["format"] != FORMAT:
                return None
            version = int(first["version"])
            trace = Trace(msgspec.convert(first, _Header)) if version <= VERSION else None
        except (ValueError, KeyError, TypeError):
            return None
        if trace is None:
            raise ValueError(
                f"is of format version {version}, and this aiocoll reads up to {VERSION}; upgrade it"
            )
        contexts: dict[int, _ContextLine] = {}
        calls: dict[tuple[int, int], Call] = {}
        for line in filter(bytes.strip, file):
            try:
                record = _decode_line(line)
                if isinstance(record, _ContextLine):
                    contexts[record.number] = record
                else:  # a call's end replaces the line that said it was waiting
                    calls[record.start, record.context] = Call(
                        trace,
                        contexts[record.context],
                        record.start,
                        record.end,
                        *record.name,
                        record.failure,
                    )
            except (ValueError, KeyError):
                trace.damaged_lines += 1
    trace.calls = [calls[key] for key in sorted(calls)]
    trace.offset = trace.header.wall_ns - trace.header.monotonic_ns
    return trace


def pair_up(traces: Sequence[Trace]) -> list[list[Call]]:
    """For each collective call, the part of each rank that has made it."""
    parts: dict[object, list[Call]] = defaultdict(list)
    for trace in traces:
        made: Counter[object] = Counter()
        for call in trace.calls:
            order: tuple[object, ...] = trace.header.run, call.context.context, call.tag
            if call.kind in ("agree", "shrink", "grow"):
                order += (call.kind == "agree",)
            else:
                order += ("after agreement", made[*order, True])  # `agree` lines up its tag's order anew
            if call.kind not in MESSAGES:
                parts[order, made[order]].append(call)
                made[order] += 1
    return list(parts.values())


def align(traces: Sequence[Trace], paired: Sequence[Sequence[Call]]) -> None:
    """Correct each wall clock where it has a rank end a call before another rank has started it."""
    bounds: dict[Trace, list[int]] = defaultdict(lambda: [-(2**80), 2**80])
    for reference, call in _against_reference(traces, paired):
        assert reference.end is not None
        assert call.end is not None
        least, most = bounds[call.trace]
        shift = reference.trace.offset
        bounds[call.trace] = [
            max(least, reference.start + shift - call.end),
            min(most, reference.end + shift - call.start),
        ]
    for trace, (least, most) in bounds.items():
        if not least <= trace.offset <= most:
            trace.offset = (least + most) // 2


def _against_reference(
    traces: Sequence[Trace], paired: Sequence[Sequence[Call]]
) -> Iterator[tuple[Call, Call]]:
    """Pairs of parts of one call. The first is from the longest trace of its run, which sets the time."""
    references = {trace.header.run: trace for trace in sorted(traces, key=lambda trace: len(trace.calls))}
    for parts in paired:
        ended = [call for call in parts if call.end and not call.failure and call.kind in _SYNCHRONISING]
        reference = next((call for call in ended if call.trace is references[call.trace.header.run]), None)
        if reference is not None:
            yield from ((reference, call) for call in ended if call is not reference)
