"""Asks every rank whether it has made a call, over links to the ranks a power of two away.

The asker starts with the ranks that it has links to. Each rank that answers then relays the question to
its own neighbours. A question carries its whole route, so relays keep no state, and a silent rank is asked
again by another route. Any rank whose loop runs is a relay, whether or not it has made the call.
"""

import itertools
from typing import TYPE_CHECKING

from aiocoll_transports.errors import TransportError
from aiocoll_transports.protocol.faults import probes
from aiocoll_transports.protocol.matching.call import Call
from aiocoll_transports.protocol.wire import notes
from aiocoll_transports.protocol.wire.notes import Attendance, Question, Reply

if TYPE_CHECKING:
    from aiocoll_transports.protocol.communicator import Communicator

# A rank whose neighbours are all silent can only be dialled. At most this many are.
MOST_DIALLED = 64
# A relay drops what it would have to queue behind this many frames, since the next rank may not be reading.
LONGEST_BACKLOG = 10_000

_numbers = itertools.count()


def neighbours(rank: int, size: int) -> list[int]:
    distances = (sign << power for power in range((size - 1).bit_length()) for sign in (1, -1))
    return list(dict.fromkeys((rank + distance) % size for distance in distances))


class RollCall:
    def __init__(self, comm: "Communicator", call: Call) -> None:
        self._comm, self._call = comm, call
        self._number = next(_numbers)
        self._routes: dict[int, tuple[int, ...]] = {comm.rank: (comm.rank,)}
        """To each rank that has answered."""
        self._asked = {comm.rank}
        self._rounds = 0
        self.attendance: dict[int, Attendance] = {comm.rank: _presence(comm, call)}
        comm.roll_calls[self._number] = self
        linked = [comm.ranks[channel] for channel in comm.linked_channels() if channel.link is not None]
        self._ask_for_the_first_time(comm.rank, [*linked, *neighbours(comm.rank, comm.size)])

    def end(self) -> None:
        self._comm.roll_calls.pop(self._number, None)

    def silent(self) -> list[int]:
        comm = self._comm
        return [
            rank
            for rank, channel in enumerate(comm.channels)
            if rank not in self.attendance and channel not in comm.departed
        ]

    def ask_again(self) -> None:
        """Ask each silent rank by way of another of its neighbours."""
        self._rounds += 1
        for rank in self.silent():
            if relays := self._relays_to(rank):
                self._ask(relays[self._rounds % len(relays)], rank)

    def dial_the_isolated(self) -> None:
        isolated = (rank for rank in self.silent() if rank not in self._asked)
        self._ask_for_the_first_time(self._comm.rank, list(itertools.islice(isolated, MOST_DIALLED)))

    def on_reply(self, reply: Reply) -> None:
        rank = reply.route[-1]
        self.attendance[rank] = reply.attendance
        if reply.attendance != "gone" and rank not in self._routes:
            self._routes[rank] = reply.route
            self._ask_for_the_first_time(rank, neighbours(rank, self._comm.size))

    def _relays_to(self, rank: int) -> list[int]:
        return [relay for relay in neighbours(rank, self._comm.size) if relay in self._routes]

    def _ask_for_the_first_time(self, relay: int, ranks: list[int]) -> None:
        for rank in ranks:
            if rank not in self._asked:
                self._ask(relay, rank)

    def _ask(self, relay: int, rank: int) -> None:
        self._asked.add(rank)
        route = (*self._routes[relay], rank)
        if len(route) <= notes.LONGEST_ROUTE:
            _pass_on(self._comm, Question(*probes.address(self._comm, self._call), self._number, route), 1)


def on_note(comm: "Communicator", note: Question | Reply) -> None:
    if not comm.size:
        return  # a rank that has yet to make the context knows no ranks, and silence says as much
    route = note.route
    if comm.rank not in route or max(route) >= comm.size or len(set(route)) < len(route):
        raise TransportError("a note whose route makes no sense")
    if isinstance(note, Reply):
        _pass_on(comm, note, -1)
    elif route[-1] == comm.rank:
        _reply(comm, note, _attendance(comm, note))
    else:
        _pass_on(comm, note, 1)


def _pass_on(comm: "Communicator", note: Question | Reply, direction: int) -> None:
    hop = note.route.index(comm.rank) + direction
    if hop < 0:
        if isinstance(note, Reply) and (roll_call := comm.roll_calls.get(note.number)):
            roll_call.on_reply(note)
        return
    channel = comm.channels[note.route[hop]]
    if departure := comm.departed.get(channel):
        if hop == len(note.route) - 1 and isinstance(note, Question) and departure.kind in ("left", "gone"):
            _reply(comm, note, "gone")
    elif channel.backlog < LONGEST_BACKLOG:
        channel.send_note(notes.encode(note))


def _reply(comm: "Communicator", question: Question, attendance: Attendance) -> None:
    _pass_on(comm, Reply(comm.context, question.number, question.route, attendance), -1)


def _attendance(comm: "Communicator", question: Question) -> Attendance:
    try:
        sequence = comm.renumber(question.tag, question.epoch, question.sequence)
    except TransportError:  # a relay has held the question for epochs, so its call is long over
        return "ended"
    if sequence is None:
        return "ended"
    if sequence >= comm.next_sequence(question.tag):
        return "absent"
    call = comm.find_call(question.tag, sequence)
    return "ended" if call is None or call.over else _presence(comm, call)


def _presence(comm: "Communicator", call: Call) -> Attendance:
    return "behind" if call in comm.waiting_for_program else "present"
