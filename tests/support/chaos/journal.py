"""What happened in a run, as a list of these entries. All ranks read one clock."""

from typing import NamedTuple

from support.chaos.program import Step

# The question of the `agree` that ends a program.
LAST = ("last",)


class Called(NamedTuple):
    """A step has ended on one member."""

    member: int
    members: tuple[int, ...]
    step: Step
    began: float
    ended: float
    outcome: str
    """ "right", or the name of the error."""
    text: str = ""
    blamed: tuple[int, ...] = ()


class Agreed(NamedTuple):
    member: int
    members: tuple[int, ...]
    question: tuple
    vote: bool
    answer: bool
    ended: float


class Regrouped(NamedTuple):
    member: int
    members: tuple[int, ...]
    question: tuple
    answer: tuple[int, ...]
    """The members of the new context."""
    ended: float


class TurnedAway(NamedTuple):
    """`agree`, `shrink`, `grow` or joining has raised `PeerLostError`, which ends this member's run."""

    member: int
    members: tuple[int, ...]
    text: str
    ended: float


class Finished(NamedTuple):
    member: int
    members: tuple[int, ...]
    ended: float


class Lost(NamedTuple):
    """From `since` on, the others may find this member gone."""

    member: int
    how: str
    since: float


class Partitioned(NamedTuple):
    since: float


class WasReset(NamedTuple):
    since: float


class Violation(NamedTuple):
    check: str
    """A key of `verdict.CHECKS`."""
    text: str
