"""Surveys: the ranks of a collective find the least of their numbers, where some may take no part.

Those run their usual schedule, at no cost to it, and count as having 0. So a survey goes by notes, which such
a rank answers without its call's help. In round k, a rank needs the least number of the 2^k ranks that end
with the one 2^k before it. It asks that one, and unasked tells the one 2^k after it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from aiocoll_transports.protocol.matching.call import Call
from aiocoll_transports.protocol.wire import notes
from aiocoll_transports.protocol.wire.channel import Channel

if TYPE_CHECKING:
    from aiocoll_transports.protocol.communicator import Communicator


class Survey:
    """One rank's part. Its call has it from the start, so that no question finds the call without."""

    def __init__(self, number: int) -> None:
        self.least = number
        self.awaited: Channel | None = None
        self._round = 0
        self._heard: dict[int, int] = {}
        self._running: tuple[Communicator, Call, Callable[[], None]] | None = None

    def run(self, comm: "Communicator", call: Call, on_end: Callable[[], None]) -> None:
        """`on_end()` is called once `least` is that of all ranks, or the call has failed."""
        self._running = comm, call, on_end
        call.notify_of_failure(self)
        self.go_on()

    def hear(self, note: notes.Survey) -> None:
        if note.least is not None:
            # The 0 with which a rank answers once its call is over comes after its real number.
            self._heard.setdefault(note.round, note.least)
            self.go_on()

    def go_on(self) -> None:
        """As far as what has been heard allows. A rank that has left without a word took no part."""
        if self._running is None:
            return
        comm, call, on_end = self._running
        while not call.over and (distance := 1 << self._round) < comm.size:
            if self.awaited is None:
                self.awaited = comm.channels[comm.rank - distance]
                self._tell(comm, call, comm.channels[(comm.rank + distance) % comm.size], self.least)
                self._tell(comm, call, self.awaited, None)
            if self._round not in self._heard and self.awaited not in comm.departed:
                comm.waits_on(call, self.awaited)
                return
            self.least = min(self.least, self._heard.get(self._round, 0))
            self.awaited, self._round = None, self._round + 1
        self.awaited = self._running = None
        on_end()

    give_up = go_on

    def _tell(self, comm: "Communicator", call: Call, channel: Channel, least: int | None) -> None:
        address = comm.context, call.tag, comm.epoch, call.sequence
        _send(comm, channel, notes.Survey(*address, self._round, least))


def on_note(
    comm: "Communicator", channel: Channel, note: notes.Survey, sequence: int, call: Call | None
) -> None:
    """For a call that has been made here, and has not failed. It is None if it is over and forgotten."""
    if call is not None and call.survey is not None:
        call.survey.hear(note)
    elif note.least is None:
        _send(comm, channel, notes.Survey(comm.context, note.tag, comm.epoch, sequence, note.round, 0))


def _send(comm: "Communicator", channel: Channel, note: notes.Survey) -> None:
    comm.endpoint.require(channel)
    channel.send_note(notes.encode(note))
    channel.flush()
