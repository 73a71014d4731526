"""`aiocoll trace`: merges the ranks' traces into one for Perfetto, and says where the time went."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import msgspec

from aiocoll.cli import _trace_files
from aiocoll.cli._trace_files import Call, Trace
from aiocoll_transports.protocol.wording import name_ranks, printable


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="The merged trace.  [default: FOLDER/merged.json]",
)
def trace(folder: Path, output: Path | None) -> None:
    """Merge the traces that ranks wrote to FOLDER under AIOCOLL_TRACE=FOLDER.

    It writes a Chrome trace, which Perfetto opens, and prints the time in each collective and which
    rank is usually last.
    """
    traces = sorted(_read_all(folder), key=lambda trace: (trace.header.run, trace.header.rank))
    if not any(trace.calls for trace in traces):
        raise click.ClickException(
            f"{str(folder)!r} holds no traced call. Run a job with AIOCOLL_TRACE set to it."
        )
    paired = _trace_files.pair_up(traces)
    _trace_files.align(traces, paired)
    output = output or folder / "merged.json"
    try:
        output.write_bytes(msgspec.json.encode({"traceEvents": list(_events(traces))}))
    except OSError as error:
        raise click.ClickException(
            f"cannot write {str(output)!r}: {error.strerror}. Give another with -o."
        ) from None

    runs: dict[str, list[Trace]] = defaultdict(list)
    for each in traces:
        runs[each.header.run].append(each)
    for run, members in sorted(runs.items(), key=lambda item: item[1][0].header.wall_ns):
        click.echo(f"group {members[0].header.group!r}, run {printable(run)}, {len(members)} ranks")
        own = [parts for parts in paired if parts[0].trace.header.run == run]
        for line in (*_times(members), *_stragglers(own), *_unfinished(own)):
            click.echo(f"  {printable(line)}")
    click.echo(f"The merged trace is {str(output)!r}.")


def _read_all(folder: Path) -> Iterator[Trace]:
    for path in sorted(folder.glob("*.jsonl")):
        try:
            found = _trace_files.read(path)
        except (OSError, ValueError) as error:
            raise click.ClickException(f"{str(path)!r} {getattr(error, 'strerror', None) or error}") from None
        if found is None:
            click.echo(f"{str(path)!r} is no trace, and is left out", err=True)
            continue
        if found.damaged_lines:
            click.echo(
                f"{str(path)!r} is cut short or damaged: {found.damaged_lines} of its lines left out",
                err=True,
            )
        yield found


def _events(traces: Sequence[Trace]) -> Iterator[dict[str, object]]:
    origin = min(trace.calls[0].start + trace.offset for trace in traces if trace.calls)
    last = max((call.end or call.start) + trace.offset for trace in traces for call in trace.calls)
    for pid, trace in enumerate(traces, 1):
        name = f"{trace.header.group}: rank {trace.header.rank} on {trace.header.host}"
        yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
        free_from: list[int] = []  # slices of one track must nest, so calls that overlap take a track each
        for call in trace.calls:
            start, end = call.start + trace.offset, call.end + trace.offset if call.end else last
            track = next((track for track, free in enumerate(free_from) if free <= start), len(free_from))
            free_from[track : track + 1] = [end]
            outcome = call.failure or ("done" if call.end else "never ended")
            yield {
                "ph": "X",
                "pid": pid,
                "tid": track + 1,
                "name": call.kind,
                "ts": (start - origin) / 1e3,
                "dur": (end - start) / 1e3,
                "args": {
                    "call": call.signature,
                    "tag": call.tag,
                    "context": call.context.context,
                    "outcome": outcome,
                },
            }


def _times(traces: Sequence[Trace]) -> Iterator[str]:
    """Calls and time are those of an average rank."""
    by_kind: dict[str, list[float]] = defaultdict(list)
    for trace in traces:
        for call in trace.calls:
            if call.end:
                by_kind[call.kind].append((call.end - call.start) / 1e6)
    yield f"{'call':18}{'calls':>10}{'total ms':>12}{'median ms':>12}{'longest ms':>12}"
    for kind, times in sorted(by_kind.items(), key=lambda item: -sum(item[1])):
        figures = sum(times) / len(traces), statistics.median(times), max(times)
        yield f"{kind:18}{len(times) / len(traces):10.0f}" + "".join(f"{figure:12.3f}" for figure in figures)


def _stragglers(paired: Sequence[Sequence[Call]]) -> Iterator[str]:
    last: Counter[int] = Counter()
    delay: dict[int, float] = defaultdict(float)
    for parts in paired:
        if len(parts) == parts[0].context.size > 1:
            *_, (before, _), (latest, rank) = sorted(
                (c.start + c.trace.offset, c.trace.header.rank) for c in parts
            )
            last[rank] += 1
            delay[rank] += (latest - before) / 1e6
    if last:
        rank, count = last.most_common(1)[0]
        share = f"{count} of {last.total()} collectives"
        yield f"rank {rank} is usually last: in {share}, by {delay[rank]:.1f} ms in all"
        if (worst := max(delay, key=delay.__getitem__)) != rank:
            yield f"rank {worst} cost most: last {last[worst]} times, by {delay[worst]:.1f} ms"


def _unfinished(paired: Sequence[Sequence[Call]]) -> Iterator[str]:
    stuck = [parts for parts in paired if any(call.end is None for call in parts)]
    if stuck:
        parts = min(stuck, key=lambda parts: min(call.start + call.trace.offset for call in parts))
        waiting = name_ranks(call.context.rank for call in parts if call.end is None)
        absent = set(range(parts[0].context.size)) - {call.context.rank for call in parts}
        cause = f"; there is no trace of it on {name_ranks(absent)}" if absent else ""
        yield f"{parts[0].signature} with tag {parts[0].tag!r} never ended on {waiting}{cause}"
