"""How sequence numbers restart, so that a tag that has fallen out of use costs no memory.

A sequence number is a generation, which `agree` raises, and a count of calls within it. From time
to time the ranks find, for each tag, a *base* below which every rank has finished every call, and
subtract it from all their numbers. A tag left at zero is like one never used, and is forgotten.

Frames carry an epoch, the count of such renumberings, and calls go on meanwhile. The ranks see to
it that no frame is more than one epoch off: all know the bases before any applies them, and all
earlier frames have been read before new bases are chosen.

A tag whose one call failed on some ranks, and which the others never use, would stay at zero there for
good. It is an *orphan*. The newest are kept, so that a late call fails; the others pass the older ones by.
"""

from collections.abc import Iterable, Mapping

from aiocoll_transports.errors import TransportError
from aiocoll_transports.protocol.faults.agreement import Agreements
from aiocoll_transports.protocol.matching.ledger import MESSAGE, UPKEEP, Ledger, rebase

_EPOCHS = 256
ORPHANS_KEPT = 4096


class Numbering:
    def __init__(self, ledger: Ledger, agreements: Agreements) -> None:
        self._ledger = ledger
        self._agreements = agreements
        self._failed_first: dict[bytes, None] = {}
        self._last_bases: Mapping[bytes, int] = {}
        self._next_bases: Mapping[bytes, int] | None = None

    def first_call_failed(self, tag: bytes) -> None:
        self._failed_first[tag] = None

    def old_orphans(self) -> list[bytes]:
        lanes = self._ledger.lanes()
        return [tag for tag in self._failed_first if lanes.get(tag) == 1][:-ORPHANS_KEPT]

    def tags(self) -> list[bytes]:
        return [tag for tag in self._ledger.lanes() if not tag.startswith((MESSAGE, UPKEEP))]

    def floors(self, tags: Iterable[bytes]) -> list[int]:
        """For each tag, the number below which this rank has finished all calls."""
        floors = {tag: self._ledger.floor(tag) for tag in self.tags()}
        for tag, sequence in self._agreements.unsettled():  # these outlive a call that was cancelled
            floors[tag] = min(floors.get(tag, 0), sequence)
        return [floors.get(tag, 0) for tag in tags]

    def prepare(self, bases: Mapping[bytes, int]) -> None:
        self._next_bases = bases

    def apply(self) -> None:
        """Enter the next epoch, unless a peer's frame has made us do so already."""
        ledger, bases = self._ledger, self._next_bases
        if bases is None:
            return
        self._last_bases, self._next_bases = bases, None
        self._failed_first = {tag: None for tag in self._failed_first if not bases.get(tag)}
        ledger.next_epoch(dict(bases))
        self._agreements.renumber(lambda tag, sequence: rebase(sequence, bases.get(tag, 0)))
        ledger.early_notes = {
            (tag, rebase(sequence, bases.get(tag, 0)) or 0): held
            for (tag, sequence), held in ledger.early_notes.items()
        }

    def translate(self, tag: bytes, epoch: int, sequence: int) -> int | None:
        """A peer's number in this rank's epoch, or None for a call that is over everywhere."""
        lead = (epoch - self._ledger.epoch) % _EPOCHS
        if lead == _EPOCHS - 1:
            return rebase(sequence, self._last_bases.get(tag, 0))
        if lead == 1 and self._next_bases is not None:
            self.apply()
        elif lead:
            raise TransportError("a frame of an epoch that cannot be")
        return sequence
