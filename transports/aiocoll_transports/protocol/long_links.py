"""How much a member keeps in flight, so that links with a long round trip are filled.

A connector measures what each link holds. Two things follow from that, and ranks need agree on neither. The
peer enlarges the window of credit for that link. And every member of the job runs its pipelines deeper, since
a ring is only as full as its shallowest rank keeps it.
"""

from typing import TYPE_CHECKING

from aiocoll_transports.protocol.wire import notes
from aiocoll_transports.protocol.wire.channel import FIRST_WINDOW, LARGEST_WINDOW, Channel
from aiocoll_transports.protocol.wire.notes import InFlight

if TYPE_CHECKING:
    from aiocoll_transports.protocol.endpoint import Endpoint

# Ordinary pipelines fill a link that holds less.
LEAST_IN_FLIGHT = 1 << 20
# What all of a member's windows together may grow by.
MOST_GROWTH = 256 << 20


class LongLinks:
    def __init__(self, endpoint: "Endpoint") -> None:
        self._endpoint = endpoint
        self._asked_for: dict[Channel, int] = {}

    def on_measured(self, channel: Channel, nbytes: float, is_in_use: bool) -> None:
        """Only a link that has been seen to carry so much gets a larger window, for those are rationed."""
        if nbytes <= LEAST_IN_FLIGHT:
            return
        rounded = 1 << (int(min(nbytes, LARGEST_WINDOW)) - 1).bit_length()
        if is_in_use and rounded > self._asked_for.get(channel, FIRST_WINDOW):
            self._asked_for[channel] = rounded
            channel.send_note(notes.encode(InFlight(rounded, is_of_this_link=True)))
        self._deepen(rounded)

    def on_note(self, channel: Channel, note: InFlight) -> None:
        nbytes = min(note.nbytes, LARGEST_WINDOW)
        if note.is_of_this_link:
            grown = sum(each.window - FIRST_WINDOW for each in self._endpoint.wanted_channels)
            channel.window = min(nbytes, channel.window + MOST_GROWTH - grown)
        self._deepen(nbytes)

    def news(self) -> list[InFlight]:
        return [InFlight(self._endpoint.in_flight)] if self._endpoint.in_flight else []

    def _deepen(self, nbytes: int) -> None:
        if nbytes >= max(2 * self._endpoint.in_flight, LEAST_IN_FLIGHT):
            self._endpoint.in_flight = nbytes
            for channel in list(self._endpoint.wanted_channels):
                channel.send_note(notes.encode(InFlight(nbytes)))
