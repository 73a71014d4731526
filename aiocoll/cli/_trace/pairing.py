"""Finds the ranks' parts of each collective, and by those puts their clocks on one axis."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from aiocoll.cli._trace.files import Trace, TracedCall

# No rank can end one of these before every rank has started it.
_SYNCHRONISING = ("allreduce", "barrier", "allgather", "alltoall", "reduce_scatter", "agree")


def pair_up(traces: Sequence[Trace]) -> list[list[TracedCall]]:
    """For each collective call of one run, the part of each rank that has made it."""
    parts: dict[object, list[TracedCall]] = defaultdict(list)
    for trace in traces:
        made: Counter[object] = Counter()
        for call in trace.calls:
            order: tuple[object, ...] = call.context.context, call.tag
            if call.kind in ("agree", "shrink", "grow"):
                order += (call.kind == "agree",)
            else:
                order += ("after agreement", made[*order, True])  # `agree` lines up its tag's order anew
            if not call.is_message:
                parts[order, made[order]].append(call)
                made[order] += 1
    return list(parts.values())


def align(traces: Sequence[Trace], paired: Sequence[Sequence[TracedCall]]) -> None:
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
    traces: Sequence[Trace], paired: Sequence[Sequence[TracedCall]]
) -> Iterator[tuple[TracedCall, TracedCall]]:
    """Pairs of parts of one call. The first is from the longest trace, which sets the time."""
    longest = max(traces, key=lambda trace: len(trace.calls))
    for parts in paired:
        ended = [call for call in parts if call.end and not call.failure and call.kind in _SYNCHRONISING]
        reference = next((call for call in ended if call.trace is longest), None)
        if reference is not None:
            yield from ((reference, call) for call in ended if call is not reference)
