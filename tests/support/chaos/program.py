"""What a seed makes: rounds of calls, with faults on single ranks and disasters that strike whole ones.

A member is a rank of the first context, or the one joiner after them. Roots and culprits are
taken modulo the size of whatever context is current, so a program fits any group that is left.
"""

import itertools
import os
import random
import signal
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from aiocoll.algorithms import names
from support.calls import CALLS, LAYOUTS, OPS, REDUCING, REPLICATED, Case

TAGS = [0, "a", 7]
CANCELS = ["cancel", "cancel at once"]
REFUSALS = ["bad timeout", "unknown keyword"]
MISMATCHES = ["other type", "other shape", "other call"]
_OF_ANY = [*CANCELS, *REFUSALS, "bad algorithm", "timeout"]
_OF_COLLECTIVES = [*_OF_ANY, "other call", "skip"]
_OF_BUFFERS = ["other type", "other shape", "bad buffer", "missing argument"]
# In these, some ranks bring no buffer that could be wrong.
_UNDESCRIBED = ["barrier", "scatter", "scatterv", "broadcast_object", "allgather_object"]

# Each call, and the faults that it may meet.
FAULTS = {
    **dict.fromkeys(CALLS, _OF_COLLECTIVES + _OF_BUFFERS),
    **dict.fromkeys([*_UNDESCRIBED, "broadcast_stream", "split"], _OF_COLLECTIVES),
    "subgroup": _OF_ANY,
    "messages": [*CANCELS, *REFUSALS],
    "sendrecv": [],
}
_ALGORITHMS = CALLS | {"broadcast_stream": "broadcast", "split": "barrier", "subgroup": "barrier"}


@dataclass(frozen=True)
class Step:
    """One call on every rank. The seed of its case numbers it, so no two steps have the same values."""

    case: Case
    fault: str | None = None
    culprit: int = 0
    delay: float = 0.001
    """Until the culprit cancels or times out."""


class Signal(NamedTuple):
    delay: float
    victim: int
    number: signal.Signals


class Partition(NamedTuple):
    delay: float
    side: list[int]
    lasts: float | None
    deaf_to: list[int] | None = None
    """If given, only what these send to `side` is dropped."""


class Reset(NamedTuple):
    """Of the connections between one member and some others."""

    delay: float
    member: int
    peers: list[int]


@dataclass
class Round:
    lanes: dict[int | str, list[Step]]
    """By tag. The steps of a lane start in order, all are in flight at once, and `agree` follows them."""
    signals: list[Signal] = field(default_factory=list)
    partition: Partition | None = None
    resets: list[Reset] = field(default_factory=list)
    sweeps: bool = False
    ending: str | None = None
    """ "shrink", "exclude" or "grow". With None, the group shrinks only if a roll call fails."""
    outcast: int | None = None
    refused: Step | None = None
    """An `agree`, `shrink` or `grow` after the lanes, which one rank gets wrong."""

    @property
    def steps(self):
        return [step for lane in self.lanes.values() for step in lane]

    @property
    def has_bad_tag(self):
        """Then any of its collectives may mismatch."""
        return any(step.fault == "bad tag" for step in self.steps)

    @property
    def victims(self):
        return {each.victim for each in self.signals if each.number == signal.SIGKILL}


@dataclass
class Program:
    size: int
    rounds: list[Round]
    seed: int = 0
    settings: dict = field(default_factory=dict)
    hosts: str = ""
    """A letter for each member, if they are not all on one."""
    blocking: frozenset[int] = frozenset()
    stock_loop: frozenset[int] = frozenset()
    """The members on asyncio's loop and not uvloop."""

    @property
    def loses_ranks(self):
        return any(round_.victims or round_.partition or round_.ending == "exclude" for round_ in self.rounds)


class _Author:
    """`nbytes` has the weight of each size of buffer, and `recovery` the calls that the stage allows."""

    def __init__(self, seed, sizes, nbytes, recovery):
        self.rng = random.Random(seed)
        self.size = self.rng.randint(*sizes)
        self.nbytes, self.recovery = nbytes, recovery
        self.numbers = itertools.count(1)
        self.cases = []

    def chance(self, probability):
        return self.rng.random() < probability

    def some(self, probability):
        return frozenset(member for member in range(self.size + 1) if self.chance(probability))

    def case(self):
        rng = self.rng
        if self.cases and self.chance(0.35):  # a call like an earlier one takes the cached path
            return replace(rng.choice(self.cases[-3:]), seed=next(self.numbers))
        call = "allreduce" if self.chance(0.1) else rng.choice(list(FAULTS))
        op = rng.choice(["sum", rng.choice(list(OPS))]) if call in REDUCING else "sum"
        dtype = rng.choice(OPS[op][1])
        algorithm = rng.choice(names(_ALGORITHMS[call])) if call in _ALGORITHMS else "auto"
        case = Case(
            call,
            rng.choice(["auto", algorithm]),
            dtype,
            op,
            self.shape(call, np.dtype(dtype).itemsize),
            ("contiguous",) if self.chance(0.6) else tuple(rng.choices(LAYOUTS, k=3)),
            out=self.chance(0.4),
            replicas=rng.choice([0, 0, 1, 2, 3]) if call in REPLICATED else 0,
            root=rng.randrange(840),
            seed=next(self.numbers),
            shared=rng.choice([(False,), (False,), (True,), (True, False, False)]),
        )
        self.cases.append(case)
        return case

    def shape(self, call, itemsize):
        (most,) = self.rng.choices(list(self.nbytes), self.nbytes.values())
        if not most:
            return self.rng.choice([(), (0,), (1,), (3, 0)])
        rows = self.rng.randint(1, 7)
        pieces = self.size if call in ("allgather", "gather", "scatter", "alltoall", "alltoallv") else 1
        columns = max(1, self.rng.randint(most // 4, most) // (rows * itemsize * pieces))
        return (rows * columns,) if self.chance(0.2) else (rows, columns)

    def step(self):
        case = self.case()
        fault = self.rng.choice(FAULTS[case.call]) if FAULTS[case.call] and self.chance(0.25) else None
        return Step(case, fault, self.rng.randrange(840), self.rng.expovariate(1000))

    def lane(self):
        steps = [self.step() for _ in range(self.rng.choice([1, 1, 2, 3, 4]))]
        # A call after a skipped one would pair with the wrong one, and rightly so.
        skipped = next((index for index, step in enumerate(steps) if step.fault == "skip"), len(steps))
        return steps[: skipped + 1]

    def add_bad_tag(self, lane):
        """Follow it with its twin, which could pair with the peers' earlier call unnoticed."""
        while (case := self.case()).call not in CALLS:
            pass
        twin = replace(case, seed=next(self.numbers))
        lane[:0] = Step(case, "bad tag", self.rng.randrange(840)), Step(twin)

    def round(self):
        round_ = Round({tag: self.lane() for tag in self.rng.sample(TAGS, self.rng.randint(1, 3))})
        round_.ending = "shrink" if self.chance(0.2) else None
        if self.chance(0.1):
            self.add_bad_tag(self.rng.choice(list(round_.lanes.values())))
        if self.chance(0.15):
            call = self.rng.choice(self.recovery)
            fault = self.rng.choice(REFUSALS + ["bad tag"] * (call == "agree"))
            round_.refused = Step(Case(call, seed=next(self.numbers)), fault, self.rng.randrange(840))
            if fault == "bad tag":
                round_.ending = "shrink"  # nothing else lines up `agree` again
        if self.chance(0.2):
            victim, delay = self.rng.randrange(self.size), self.rng.expovariate(300)
            pause = self.rng.choice([0.002, 0.02, 0.02, 0.3])  # a call that waits 0.25 s asks around
            round_.signals += [
                Signal(delay, victim, signal.SIGSTOP),
                Signal(delay + pause, victim, signal.SIGCONT),
            ]
        return round_

    def add_resets(self, rounds, rates):
        for round_ in rounds if self.chance(0.4) else ():
            for _ in range(self.rng.choice([0, 1, 3, 10])):
                member, *peers = self.rng.sample(range(self.size), self.rng.randint(2, self.size))
                round_.resets.append(Reset(self.rng.expovariate(self.rng.choice(rates)), member, peers))

    def rounds(self, count, most_lost):
        rounds = [self.round() for _ in range(count)]
        if "grow" in self.recovery and self.chance(0.4):
            self.rng.choice(rounds[:-1]).ending = "grow"
        for member in self.rng.sample(range(self.size), min(most_lost, self.rng.choice([0, 0, 1, 1, 2, 3]))):
            round_ = self.rng.choice(rounds)
            if self.chance(0.2):
                round_.ending, round_.outcast = "exclude", member
                continue
            if self.chance(0.3) and (regroupings := [each for each in rounds if each.ending]):
                round_ = self.rng.choice(regroupings)
                round_.lanes = {}  # so that the death comes in the midst of the regrouping
            delay = self.rng.expovariate(self.rng.choice([1000, 200, 30]))
            round_.signals.append(Signal(delay, member, signal.SIGKILL))
        return rounds


def for_simulation(seed):
    author = _Author(seed, (2, 8), {0: 2, 40: 4, 1000: 4}, ["agree", "shrink"])
    rng, size = author.rng, author.size
    rounds = author.rounds(rng.randint(2, 5), size - 1)
    for round_ in rounds:
        round_.sweeps = author.chance(0.4)
        if author.chance(0.08):
            side = rng.sample(range(size), rng.randrange(1, size))
            lasts = rng.choice([None, 1.0, 4.999, 5.001, 20.0])
            others = [member for member in range(size) if member not in side]
            deaf_to = rng.choice([None, others, rng.sample(others, rng.randint(1, len(others)))])
            round_.partition = Partition(rng.expovariate(300), side, lasts, deaf_to)
    author.add_resets(rounds, [1000, 300])
    return Program(size, rounds, seed, {"chunk_size": rng.choice([128, 1000, "256K"]), "liveness_timeout": 5})


def for_processes(seed):
    nbytes = {0: 8, 64: 30, 4096: 30, 2**16: 18, 2**19: 9, 2**22: 3, 2**23: 2}
    author = _Author(seed, (3, 6), nbytes, ["agree", "shrink", "grow"])
    rng, size = author.rng, author.size
    rounds = author.rounds(rng.randint(6, 10), size - 2)
    transport = rng.choice(["shm", "tcp", "auto"])
    settings = {"tcp_streams": rng.choice([1, 3])}
    if transport != "shm":
        author.add_resets(rounds, [300, 30])
    if transport == "tcp" and author.chance(0.25) and all(round_.ending != "grow" for round_ in rounds):
        deaf = rng.randrange(size)
        others = [member for member in range(size) if member != deaf]
        rng.choice(rounds).partition = Partition(rng.expovariate(100), [deaf], None, others)
        settings["liveness_timeout"] = 2
    return Program(
        size,
        rounds,
        seed,
        {
            **settings,
            "transport": transport,
            "single_copy": seed % 4 != 3,
            "chunk_size": rng.choice(["16K", "256K", "256K"]),
            "progress": os.getenv("AIOCOLL_PROGRESS") or ("loop" if seed % 3 == 2 else "auto"),
        },
        hosts="".join(rng.choices("ab", k=size + 1)) if transport == "auto" else "",
        blocking=author.some(rng.choice([0, 0.5, 0.5, 1])),
        stock_loop=author.some(0.3),
    )
