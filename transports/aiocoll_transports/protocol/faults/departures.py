"""The ways in which a member can be gone."""

from typing import Literal, NamedTuple

from aiocoll_transports.protocol.wire.notes import Failure


class Departure(NamedTuple):
    kind: Literal["died", "left", "gone", "unusable"]
    """
    died      Its link ended with no farewell, or its host is out of reach. Every collective fails.
    left      It closed the context. Only calls that still need it fail: it may have done its part.
    gone      It was no longer there when dialled, so it may have done either. Treated as `left`.
    unusable  It is there, but the transport that was asked for does not work.
    """
    story: str
    """Completes a sentence that begins "rank 3"."""
    cause: Failure | None = None
    """The loss that made it leave."""

    def supersedes(self, known: "Departure | None") -> bool:
        return known is None or (known.kind, self.kind) == ("gone", "died")
