"""Says where one run's time went, which rank is late, and where it went wrong.

A rank goes by the number in its file's name, whatever a derived context calls it.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from aiocoll.cli._trace.files import Trace, TracedCall
from aiocoll_transports.protocol.observe.wording import name_ranks


def title(traces: Sequence[Trace]) -> str:
    header = traces[0].header
    begun = datetime.fromtimestamp(header.wall_ns // 10**9)
    ranks = name_ranks({trace.header.rank for trace in traces})
    return f"group {header.group!r}, run {header.run}, {ranks}, begun {begun}"


def findings(traces: Sequence[Trace], paired: Sequence[Sequence[TracedCall]]) -> Iterator[str]:
    yield from _times(traces)
    size = max((context.size for trace in traces for context in trace.contexts.values()), default=0)
    if len(traces) < size:
        yield f"only {len(traces)} of {size} ranks have a file here: copy in those of the other hosts"
    yield from _stragglers(paired)
    messages = _messages(traces)
    # A `recv` may well wait for ever or be cancelled, so a collective says more.
    yield from list(_first_failure(traces, paired)) or _first_failure(traces, messages)
    yield from list(_first_unfinished(traces, paired)) or _first_unfinished(traces, messages)


def _times(traces: Sequence[Trace]) -> Iterator[str]:
    """Calls and total are those of an average rank among those that made such calls."""
    by_kind: dict[str, list[float]] = defaultdict(list)
    callers: dict[str, set[Trace]] = defaultdict(set)
    for trace in traces:
        for call in trace.calls:
            if call.end:
                by_kind[call.kind].append((call.end - call.start) / 1e6)
                callers[call.kind].add(trace)
    yield f"{'call':18}{'calls':>10}{'total ms':>12}{'median ms':>12}{'longest ms':>12}"
    for kind, times in sorted(by_kind.items(), key=lambda item: -sum(item[1])):
        ranks = len(callers[kind])
        figures = sum(times) / ranks, statistics.median(times), max(times)
        yield f"{kind:18}{len(times) / ranks:10.0f}" + "".join(f" {figure:11.3f}" for figure in figures)


def _stragglers(paired: Sequence[Sequence[TracedCall]]) -> Iterator[str]:
    made: Counter[Trace] = Counter()
    last: Counter[Trace] = Counter()
    by_chance: dict[Trace, float] = defaultdict(float)
    delay: dict[Trace, float] = defaultdict(float)
    for parts in paired:
        if len(parts) == parts[0].context.size > 1:
            for call in parts:
                made[call.trace] += 1
                by_chance[call.trace] += 1 / len(parts)
            *_, before, latest = sorted(parts, key=lambda call: call.common_start)
            last[latest.trace] += 1
            delay[latest.trace] += (latest.common_start - before.common_start) / 1e6

    def record(trace: Trace) -> str:
        return f"in {last[trace]} of {made[trace]} collectives, by {delay[trace]:.1f} ms in all"

    # Some rank is always last most often. It stands out only if that is nearer to always than to chance.
    usual = [trace for trace in last if last[trace] > (by_chance[trace] + made[trace]) / 2]
    yield from (f"rank {trace.header.rank} is usually last: {record(trace)}" for trace in usual)
    if last and not usual:
        yield "no rank is usually last"
    if last and (worst := max(delay, key=delay.__getitem__)) not in usual:
        yield f"rank {worst.header.rank} cost most: it was last {record(worst)}"


def _messages(traces: Sequence[Trace]) -> list[list[TracedCall]]:
    """Those that differ only in rank and time go together."""
    alike: dict[str, list[TracedCall]] = defaultdict(list)
    for call in (call for trace in traces for call in trace.calls if call.is_message):
        alike[_name(call)].append(call)
    return list(alike.values())


def _first_failure(traces: Sequence[Trace], paired: Sequence[Sequence[TracedCall]]) -> Iterator[str]:
    failed = [(call, parts) for parts in paired for call in parts if call.failure and call.end]
    if failed:
        first, parts = min(failed, key=lambda each: (each[0].end or 0) + each[0].trace.offset)
        ranks = _ranks(call for call in parts if call.failure)
        yield f"{_name(first)} failed on {ranks}: {first.failure}{_absent(traces, parts)}"


def _first_unfinished(traces: Sequence[Trace], paired: Sequence[Sequence[TracedCall]]) -> Iterator[str]:
    stuck = [(call, parts) for parts in paired for call in parts if call.end is None]
    if stuck:
        first, parts = min(stuck, key=lambda each: each[0].common_start)
        ranks = _ranks(call for call in parts if call.end is None)
        yield f"{_name(first)} never ended on {ranks}{_absent(traces, parts)}"


def _absent(traces: Sequence[Trace], parts: Sequence[TracedCall]) -> str:
    """The members of the call's context whose files do not have it."""
    context = parts[0].context.context
    members = {trace for trace in traces if any(own.context == context for own in trace.contexts.values())}
    absent = [trace.header.rank for trace in members - {call.trace for call in parts}]
    return f"; there is no trace of it on {name_ranks(absent)}" if absent and not parts[0].is_message else ""


def _name(call: TracedCall) -> str:
    return call.signature if call.tag == 0 else f"{call.signature} with tag {call.tag!r}"


def _ranks(calls: Iterable[TracedCall]) -> str:
    return name_ranks({call.trace.header.rank for call in calls})
