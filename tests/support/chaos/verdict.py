"""The checks. None asks how long anything took in real time: only what came before what."""

import math
from collections import Counter, defaultdict

from support.chaos.journal import (
    LAST,
    Agreed,
    Called,
    Finished,
    Lost,
    Partitioned,
    Regrouped,
    TurnedAway,
    Violation,
    WasReset,
)
from support.chaos.part import SPOILERS
from support.chaos.program import CANCELS, MISMATCHES

CHECKS = {
    # Made by the player and the stage.
    "value": "A call that succeeds has the right result.",
    "input": "A buffer that is only read is unchanged, even after an error.",
    "release": "No buffer is written after its call has ended.",
    "refusal": "A bad argument raises TypeError or ValueError.",
    "crash": "No rank raises anything unforeseen, and no process dies by itself or prints anything.",
    "hang": "Every rank comes to its end.",
    "descriptor": "A process that has closed its contexts holds no socket or shared memory.",
    "leftover": "No process outlives its rank.",
    # Made here.
    "error": "A call fails only for a cause, and with the error that the manual names for it.",
    "blame": "PeerLostError names only ranks that are gone.",
    "barrier": "No barrier ends before every rank has called.",
    "delay": "On the simulated clock, whatever is wrong comes out promptly.",
    "false yes": "agree is true only if every member voted so.",
    "false no": "agree is true if every member voted so and none is gone.",
    "consensus": "Survivors hear the same from every agree, shrink and grow.",
    "membership": "A new context has all who are not gone, in their order, and nobody who was excluded.",
    "expulsion": "A rank is turned away only if it was excluded, or may be in a minority.",
    "split brain": "A new context outnumbers the ranks that it leaves running.",
}


# These have no place in the order of collectives.
_UNNUMBERED = ["messages", "sendrecv", "subgroup"]


def _errors_of(fault, is_culprit):
    if fault in CANCELS:
        return {"CancelledError", "TimeoutError"} if is_culprit else {"AbortedError"}
    if fault in SPOILERS:
        return {"TypeError", "ValueError"} if is_culprit else {"AbortedError"}
    if fault in MISMATCHES:
        return {"MismatchError"}
    if fault == "timeout":
        return {"CollectiveTimeoutError"} if is_culprit else {"AbortedError"}
    return {"AbortedError"} if fault == "skip" else set()


class Verdict:
    """`longest_call` is for a clock on which the load of the machine does not count."""

    def __init__(self, program, journal, longest_call=math.inf):
        self.program, self.longest_call = program, longest_call
        self.entries = defaultdict(list)
        for entry in journal:
            self.entries[type(entry)].append(entry)
        self.killed = {lost.member for lost in self.entries[Lost] if lost.how == "killed"}
        self.violations = [
            *self.entries[Violation],
            *self.check_calls(),
            *self.check_barriers(),
            *self.check_votes(),
            *self.check_consensus(),
            *self.check_groups(),
        ]

    @property
    def outcomes(self):
        """How often each thing happened. A call counts once for each rank."""
        return Counter(
            [
                *(call.outcome for call in self.entries[Called]),
                *(kind for _, kind in {entry.question for entry in self.entries[Regrouped]}),
                *(["killed"] * len(self.killed)),
                *(["turned away"] * len(self.entries[TurnedAway])),
            ]
        )

    def is_partitioned(self, when=math.inf):
        return any(partition.since <= when for partition in self.entries[Partitioned])

    def gone(self, entry):
        """The members of an entry's context that it had a right to find gone."""
        lost = self.lost(entry.ended)
        is_cut_off = entry.member in lost or self.is_partitioned(entry.ended)
        return set(entry.members) if is_cut_off else lost & set(entry.members)

    def lost(self, when):
        return {lost.member for lost in self.entries[Lost] if lost.since <= when}

    def exited(self, when):
        ends = self.entries[Finished] + self.entries[TurnedAway]
        return self.lost(when) | {end.member for end in ends if end.ended <= when}

    def check_calls(self):
        out_of_step = {step for round_ in self.program.rounds if round_.has_bad_tag for step in round_.steps}
        for call in self.entries[Called]:
            step, gone = call.step, self.gone(call)
            fault = None if step.case.call == "messages" else step.fault  # its culprit tries again
            allowed = {
                "right",
                *_errors_of(fault, call.members[step.culprit % len(call.members)] == call.member),
            }
            if fault == "bad tag" or (step in out_of_step and step.case.call not in _UNNUMBERED):
                fault, allowed = "bad tag", allowed | {"MismatchError", "AbortedError"}
            # Whoever fails to make a new context leaves it, and its ranks have numbers of their own.
            derives = step.case.call in ("split", "subgroup")
            if any(reset.since <= call.ended for reset in self.entries[WasReset]):
                # A rank that has lost data may go on to agree before the news of why has come round.
                fault, allowed = fault or "reset", allowed | {"DataLostError", "AbortedError"}
            if gone or (derives and fault):
                allowed |= {"PeerLostError", "AbortedError"}
            if call.outcome not in allowed:
                yield Violation("error", str(call))
            elif not derives and not {call.members[rank] for rank in call.blamed} <= gone:
                yield Violation("blame", str(call))
            if call.ended - call.began > self.longest_call and not self.is_partitioned():
                yield Violation("delay", str(call))

    def check_barriers(self):
        barriers = defaultdict(list)
        for call in self.entries[Called]:
            if call.step.case.call == "barrier":
                barriers[call.step, call.members].append(call)
        for calls in barriers.values():
            last = max(calls, key=lambda call: call.began)
            for call in calls:
                if call.outcome == "right" and call.ended < last.began:
                    yield Violation("barrier", f"{call} ended before {last}")

    def check_votes(self):
        votes = defaultdict(dict)
        for entry in self.entries[Agreed]:
            votes[entry.question, entry.members][entry.member] = entry.vote
        for entry in self.entries[Agreed]:
            cast = votes[entry.question, entry.members]
            if entry.answer and not all(cast.values()):
                yield Violation("false yes", f"{entry} after {cast}")
            # A member that was killed later may have voted no, and not lived to write that down.
            if not entry.answer and sum(cast.values()) == len(entry.members) and not self.gone(entry):
                yield Violation("false no", f"{entry} after {cast}")

    def check_consensus(self):
        """Each side of a partition has answers of its own, so only those that end together must agree."""
        ends = {e.member: e.members for e in self.entries[Agreed] if e.question == LAST and e.answer}
        heard = {}
        for entry in self.entries[Agreed] + self.entries[Regrouped]:
            if entry.member in self.killed or (self.is_partitioned() and entry.member not in ends):
                continue
            side = ends[entry.member] if self.is_partitioned() else None
            first = heard.setdefault((type(entry), entry.question, side), entry)
            if first.answer != entry.answer:
                yield Violation("consensus", f"{first} but {entry}")

    def check_groups(self):
        for entry in self.entries[Regrouped]:
            number, kind = entry.question
            outcast = self.program.rounds[number].outcast if kind == "exclude" else None
            kept = set(entry.members) - self.gone(entry) | set(entry.answer)
            expected = [member for member in entry.members if member in kept and member != outcast]
            if list(entry.answer) != expected + [self.program.size] * (kind == "grow"):
                yield Violation("membership", str(entry))
            left_out = set(entry.members) - set(entry.answer) - {outcast}
            if len(left_out - self.exited(entry.ended)) >= len(expected):
                yield Violation("split brain", str(entry))
        for entry in self.entries[TurnedAway]:
            if 2 * len(self.gone(entry)) < len(entry.members):
                yield Violation("expulsion", str(entry))
