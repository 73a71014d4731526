"""How sequence numbers restart, so that a tag that has fallen out of use costs no memory.

A sequence number is a generation, which `agree` raises, and a count of calls within it. From time
to time the ranks find, for each tag, a *base* below which every rank has finished every call, and
subtract it from all their numbers. A tag left at zero is like one never used, and is forgotten.

Frames carry an epoch, the count of such renumberings, and calls go on meanwhile. The ranks see to
it that no frame is more than one epoch off: all know the bases before any applies them, and all
earlier frames have been read before new bases are chosen.
"""

from collections.abc import Iterable, Mapping

from aiocoll_transports.errors import TransportError
from aiocoll_transports.protocol.faults.agreement import Agreements
from aiocoll_transports.protocol.matching.call import Call
from aiocoll_transports.protocol.matching.ledger import UPKEEP, Ledger

CALLS_PER_GENERATION = 1 << 40
_EPOCHS = 256


def _rebased(sequence: int, base: int) -> int | None:
    if sequence < base:
        return None
    if sequence // CALLS_PER_GENERATION == base // CALLS_PER_GENERATION:
        return sequence - base
    return sequence - (base - base % CALLS_PER_GENERATION)


class Numbering:
    def __init__(self, ledger: Ledger, agreements: Agreements) -> None:
        self._ledger = ledger
        self._agreements = agreements
        self._last_bases: Mapping[bytes, int] = {}
        self._next_bases: Mapping[bytes, int] | None = None

    def tags(self) -> list[bytes]:
        return [tag for tag in self._ledger.lanes if not tag.startswith(UPKEEP)]

    def floors(self, tags: Iterable[bytes]) -> list[int]:
        """For each tag, the number below which this rank has finished all calls."""
        floors = {tag: min([lane.next_sequence, *lane.calls]) for tag, lane in self._ledger.lanes.items()}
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
        ledger.epoch = (ledger.epoch + 1) % _EPOCHS
        for lane in list(ledger.lanes.values()):
            lane.next_sequence = _rebased(lane.next_sequence, bases.get(lane.tag, 0)) or 0
            if lane.calls:
                lane.calls = {call.sequence: call for call in self._renumbered(lane.calls.values())}
            ledger.drop_if_unused(lane)
        self._agreements.renumber(lambda tag, sequence: _rebased(sequence, bases.get(tag, 0)))
        ledger.replace_history(self._renumbered(ledger.past_calls()))

    def translate(self, tag: bytes, epoch: int, sequence: int) -> int | None:
        """A peer's number in this rank's epoch, or None for a call that is over everywhere."""
        lead = (epoch - self._ledger.epoch) % _EPOCHS
        if lead == _EPOCHS - 1:
            return _rebased(sequence, self._last_bases.get(tag, 0))
        if lead == 1 and self._next_bases is not None:
            self.apply()
        elif lead:
            raise TransportError("a frame of an epoch that cannot be")
        return sequence

    def _renumbered(self, calls: Iterable[Call]) -> list[Call]:
        kept = []
        for call in calls:
            sequence = _rebased(call.sequence, self._last_bases.get(call.tag, 0))
            if sequence is not None:
                call.sequence, call.epoch = sequence, self._ledger.epoch
                kept.append(call)
        return kept
