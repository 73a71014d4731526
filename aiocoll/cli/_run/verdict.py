"""Says in one line who holds up whom, from the ranks' reports.

It starts at the call that has waited longest. A rank that holds that up may itself wait in another, which is
then followed too, so the line ends at a rank that waits for nobody, or closes a circle.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from aiocoll._diagnostics.inspection import ContextReport, PendingCall, ProcessReport
from aiocoll_transports.protocol.observe.wording import name_ranks, printable

# What is said of one rank, as in ("has not called it", "is running train.py:58").
Phrases: TypeAlias = tuple[str, ...]

_PLURALS = {"waits": "wait", "has": "have", "is": "are", "was": "were"}
_FIRST_CLAUSES, _LAST_CLAUSES = 3, 4
_LINES_SHOWN = 3


class _Wait(NamedTuple):
    rank: int
    context: ContextReport
    call: PendingCall


def verdict(reports: Sequence[ProcessReport], silent: Mapping[int, str]) -> str:
    """`silent` says of each rank that gave no report why not, as in "is stopped"."""
    clauses = _Inquiry(reports, silent).clauses()
    if len(clauses) > _FIRST_CLAUSES + _LAST_CLAUSES:
        clauses[_FIRST_CLAUSES:-_LAST_CLAUSES] = ["…"]
    return printable("; ".join(clauses))


class _Inquiry:
    """All ranks here are the launcher's, whatever a context calls them."""

    def __init__(self, reports: Sequence[ProcessReport], silent: Mapping[int, str]) -> None:
        self._reports = {report.rank: report for report in reports}
        self._silent = silent
        self._groups: dict[tuple[int, int], dict[int, ContextReport]] = defaultdict(dict)
        self._waits: dict[int, list[_Wait]] = defaultdict(list)
        for report in reports:
            for context in report.contexts:
                self._groups[context.identity][report.rank] = context
                self._waits[report.rank] += [_Wait(report.rank, context, call) for call in context.pending]
        self._said: dict[int, Phrases] = {}
        self._leads: deque[_Wait] = deque()

    def clauses(self) -> list[str]:
        first = _longest(wait for waits in self._waits.values() for wait in waits)
        if first is None:
            for rank in sorted({*self._reports, *self._silent}):
                self._account_for(rank)
            return ["no rank that answered waits in a call", *self._grouped()]
        self._said[first.rank] = self._in_call(first)
        self._leads.append(first)
        while self._leads:
            wait = self._leads.popleft()
            if wait.call.place is None:
                for rank in self._awaited(wait):
                    self._account_for(rank)
            else:
                self._follow_collective(wait, "it" if wait is first else wait.call.name)
        return list(self._grouped())

    def _follow_collective(self, wait: _Wait, name: str) -> None:
        assert wait.call.place is not None
        tag, number = wait.call.place
        group, absent = self._groups[wait.context.identity], []
        for rank in self._members(wait.context):
            if rank is None or rank in self._said:
                continue
            context = group.get(rank)
            own = next((c for c in context.pending if c.place == wait.call.place), None) if context else None
            if context and own:
                alike = own.signature == wait.call.signature
                self._said[rank] = self._in_call(_Wait(rank, context, own), "" if alike else own.signature)
            elif context and dict(context.next_numbers).get(tag, 0) > number:
                self._said[rank] = (f"has ended {name}",)
            else:
                absent.append(rank)
        for rank in absent:
            self._account_for(rank, *[f"has not called {name}"] * (rank in self._reports))

    def _account_for(self, rank: int, *known: str) -> None:
        """Say what a rank does instead of what others wait for."""
        if rank in self._said:
            return
        report = self._reports.get(rank)
        if report is None:
            doing = [self._silent.get(rank, "is on another host")]
        elif not report.blocks_loop and (wait := _longest(self._waits[rank])):
            doing = list(self._in_call(wait))
            self._leads.append(wait)
        elif report.running:
            doing = [f"is running {report.running}"]
        elif report.awaiting:
            lines = report.awaiting[:_LINES_SHOWN] + ["…"] * (len(report.awaiting) > _LINES_SHOWN)
            doing = [f"is suspended at {', '.join(lines)}"]
        else:
            doing = [] if known else ["is idle"]
        self._said[rank] = (*known, *doing)

    def _in_call(self, wait: _Wait, name: str = "") -> Phrases:
        name, members = name or wait.call.name, self._members(wait.context)
        if wait.call.place is None and (awaited := self._awaited(wait)):
            name += f" for {name_ranks(awaited)}"
        elif wait.call.place and {*self._reports, *self._silent} - {*members}:
            name += f" of {name_ranks(rank for rank in members if rank is not None)}"
        if (report := self._reports[wait.rank]).blocks_loop:
            return f"has called {name}", f"is running {report.running}"
        return (f"waits in {name}",)

    def _members(self, context: ContextReport) -> list[int | None]:
        members = list(context.job_ranks)
        for rank, theirs in self._groups[context.identity].items():
            members[theirs.rank] = rank
        return members

    def _awaited(self, wait: _Wait) -> list[int]:
        members = self._members(wait.context)
        return [rank for peer in wait.call.awaited if (rank := members[peer]) is not None]

    def _grouped(self) -> Iterator[str]:
        alike: dict[Phrases, list[int]] = defaultdict(list)
        for rank, phrases in self._said.items():
            alike[phrases].append(rank)
        for phrases, ranks in alike.items():
            yield f"{name_ranks(ranks)} {', and '.join(map(_plural, phrases) if ranks[1:] else phrases)}"


def _longest(waits: Iterable[_Wait]) -> _Wait | None:
    """A `recv` may well wait for ever, so a collective says more."""
    return max(waits, key=lambda wait: (wait.call.place is not None, wait.call.waited), default=None)


def _plural(phrase: str) -> str:
    verb, rest = phrase.split(" ", 1)
    return f"{_PLURALS.get(verb, verb)} {rest}"
