"""One link made of several, each over its own interface or adapter.

Frames are dealt out to the lanes by a rule that depends only on their lengths. The receiver follows the
same rule, so it knows which lane has the next frame, and nothing is added to the wire. It holds the other
lanes, whose frames wait where they are and later land in place. Only a link that cannot hold has its
early frames copied.
"""

from collections import deque

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from aiocoll_transports.protocol.wire.frames cimport Header, envelope_length
from aiocoll_transports.protocol.wire.link cimport Link, Sink

from aiocoll_transports.errors import TransportError


cdef enum:
    MAX_LANES = 16
    # A lane keeps its turn for this many bytes, so that a run of small frames stays on one.
    TURN = 32 * 1024
    # What a byte costs on the fastest lane, and at most on the slowest.
    LEAST_COST = 64
    MOST_COST = 1 << 20
    MAX_EARLY = 256 << 20

LANE_LIMIT = MAX_LANES


cdef struct Rota:
    int lanes
    int lane
    uint64_t dealt                # bytes in this turn
    uint64_t cost[MAX_LANES]
    uint64_t load[MAX_LANES]      # beyond that of the lane with the least


cdef void deal(Rota* rota, const Header* header) noexcept:
    """Count a frame. Once a turn is over, the next goes to the lane that would be idle first."""
    cdef int lane
    cdef uint64_t least
    rota.dealt += sizeof(Header) + envelope_length(header) + header.length
    if rota.dealt < TURN:
        return
    rota.load[rota.lane] += rota.dealt * rota.cost[rota.lane]
    rota.dealt = rota.lane = 0
    for lane in range(rota.lanes):
        if rota.load[lane] < rota.load[rota.lane]:
            rota.lane = lane
    least = rota.load[rota.lane]
    for lane in range(rota.lanes):
        rota.load[lane] -= least


cdef class StripedLink


@cython.final
cdef class Lane(Sink):
    """The sink of one of the links. It passes frames on if it is their turn, and keeps them if not."""

    cdef StripedLink whole
    cdef Link link
    cdef Header header
    cdef object early
    cdef bytearray keeping
    cdef bint over

    cdef int run(self) except -1:
        return self.whole.sink.schedule()

    cdef int begin(self, const Header* header, const char* envelope) except -1:
        self.header = header[0]
        if self.whole.due is self:
            return self.whole.sink.begin(header, envelope)
        self.whole.early_bytes += sizeof(Header) + envelope_length(header) + header.length
        if self.whole.early_bytes > MAX_EARLY:
            raise TransportError("too many frames out of turn")
        self.keeping = bytearray((<const char*>header)[:sizeof(Header)] + envelope[:envelope_length(header)])
        return 0

    cdef char* landing(self) noexcept:
        return self.whole.sink.landing() if self.keeping is None else NULL

    cdef int landed(self, size_t nbytes) except -1:
        return self.whole.sink.landed(nbytes)

    cdef int absorb(self, const char* payload, size_t nbytes) except -1:
        if self.keeping is None:
            return self.whole.sink.absorb(payload, nbytes)
        self.keeping += payload[:nbytes]
        return 0

    cdef int finish(self) except -1:
        if self.keeping is None:
            self.whole.sink.finish()
            self.whole.received(&self.header)
        else:
            self.early.append(self.keeping)
            self.keeping = None
        return self.whole.deliver_early()

    cdef int returned(self, object loan, bint sent) except -1:
        return self.whole.sink.returned(loan, sent)

    cdef int ended(self, str reason) except -1:
        self.over = True
        self.whole.drain()  # the peer's last frames may be waiting on the other lanes
        self.whole.end(reason)
        return 0

    cdef int failed(self, object error) except -1:
        return self.whole.fail(error)


@cython.final
cdef class StripedLink(Link):
    """Spreads frames over `links` in proportion to `speeds`, and ends when any of them does.

    The two ends must give their links in the same order, and the same speeds. A `frame_size` below the
    links' own spreads smaller messages.
    """

    cdef list lanes
    cdef Lane due
    cdef Rota outgoing
    cdef Rota incoming
    cdef size_t early_bytes

    def __init__(self, links, speeds=None, frame_size=None):
        cdef Lane lane
        links = list(links)
        speeds = [1] * len(links) if speeds is None else list(speeds)
        if not 0 < len(links) <= MAX_LANES or len(speeds) != len(links) or min(speeds) <= 0:
            raise ValueError(f"give 1 to {MAX_LANES} links and a positive speed for each, not {speeds}")
        self.transport = links[0].transport
        self.window = min([link.window for link in links])
        self.frame_size = min([link.frame_size for link in links] + ([frame_size] if frame_size else []))
        self.lanes = []
        for index, link in enumerate(links):
            lane = Lane()
            lane.whole, lane.link, lane.early = self, link, deque()
            self.lanes.append(lane)
            self.outgoing.cost[index] = min(max(speeds) * LEAST_COST // speeds[index], MOST_COST)
        self.outgoing.lanes = len(links)
        self.incoming = self.outgoing
        self.due = self.lanes[0]

    @property
    def links(self):
        return [(<Lane>lane).link for lane in self.lanes]

    def start(self):
        cdef Lane lane
        for lane in self.lanes:
            lane.reactor = self.reactor
            lane.link.open(lane)
            lane.link.hold(lane is not self.due)

    def flushed(self):
        return all([link.flushed() for link in self.links])

    def close(self):
        cdef Lane lane
        if not self.closed:
            self.closed = True
            for lane in self.lanes:
                lane.early.clear()
                lane.link.close()

    def disown(self):
        self.closed = True
        for link in self.links:
            link.disown()

    def drain(self):
        cdef Lane lane = None
        self.check_started()
        while lane is not self.due and not (self.closed or self.due.over):
            lane = self.due
            lane.link.drain()

    cpdef recall(self, object loan):
        for lane in self.lanes:
            (<Lane>lane).link.recall(loan)

    cdef int has_room(self, size_t nbytes, bint urgent) except -1:
        cdef Link link = (<Lane>self.lanes[self.outgoing.lane]).link
        if link.has_room(nbytes, urgent):
            return True
        self.reactor.attend(link)
        return False

    cdef int write(self, const Header* head, const char* payload, object loan) except -1:
        cdef Link link = (<Lane>self.lanes[self.outgoing.lane]).link
        deal(&self.outgoing, head)
        return link.write(head, payload, loan)

    cdef int received(self, const Header* header) except -1:
        deal(&self.incoming, header)
        if self.lanes[self.incoming.lane] is not self.due and not self.closed:
            self.due.link.hold(True)
            self.due = self.lanes[self.incoming.lane]
            self.due.link.hold(False)
        return 0

    cdef int deliver_early(self) except -1:
        cdef Header header
        cdef bytearray frame
        cdef const char* envelope
        try:
            while self.early_bytes and self.due.early:
                frame = self.due.early.popleft()
                self.early_bytes -= len(frame)
                memcpy(&header, <char*>frame, sizeof(Header))
                envelope = <char*>frame + sizeof(Header)
                self.hand_over(&header, envelope, envelope + envelope_length(&header))
                self.received(&header)
        except BaseException as error:
            self.broke(error)
        return 0

    # The reactor polls the lanes themselves. The whole only tells them whether a call is waiting.

    cdef int pump(self) except -1:
        cdef Lane lane
        for lane in self.lanes:
            lane.expected = self.sink.expected
            if lane.expected:
                self.reactor.attend(lane.link)
        return False

    cdef int arm(self) except -1:
        return not self.poll()

    cdef bint expecting(self) noexcept:
        # For as long as any lane does, so that the whole is still polled when that should stop.
        if not self.closed:
            for lane in self.lanes:
                if (<Lane>lane).link.expecting():
                    return True
        return False
