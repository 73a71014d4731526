"""The two ends of a side call, in which a receiver fetches a large message that it has claimed.

The message's offer keeps its place in the order and is never granted. The receiver sends a *request*, which
names the offer and is itself an offer that is never granted. So either rank gives up as it would any large
send, and the other hears of it at once. Between the two, the side call has a mailbox of its own, as a
collective has. Its last message is the receiver's *thanks*.

Until the thanks are written, a cancelled `recv` puts back the offer, and the next one fetches it afresh.
From that moment the sender is free, so offer and request are both forgotten without a word, and a cancelled
`recv` puts back the bytes.
"""

import mmap

import numpy as np

cimport cython
from libc.stdint cimport uint32_t

from aiocoll._engine.group cimport Group, Strand
from aiocoll_transports.devices.span cimport Span
from aiocoll_transports.protocol.wire.channel cimport OFFERED, WRITTEN, Channel, Send, Transfer
from aiocoll_transports.protocol.wire.frames cimport MAX_EAGER
from aiocoll_transports.protocol.matching.call cimport (
    FETCH_ONLY, TO_FETCHER, TO_SERVER, Arrival, Call, Receive, new_call,
)
from aiocoll_transports.reactor cimport Waitable

from aiocoll_transports.errors import TransportError

cdef Span THANKS = Span.of(np.empty(0, np.uint8))


def offer(Group group not None, peer, size_t nbytes, serve):
    """Send a message that can only be fetched. `serve(offer, request)` must then start a `Server`."""
    group.call.serve = serve
    return group.checked(send_blank(group.call, group.channel(peer), nbytes, FETCH_ONLY))


cdef Send send_blank(Call call, Channel channel, size_t nbytes, uint32_t strand):
    """An offer with nothing behind it but address space."""
    cdef uint32_t outer = call.strand
    blank = np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
    call.strand = strand
    try:
        return call.send(channel, Span.of(blank))
    finally:
        call.strand = outer


cdef int forget_offer(Send send) except -1:
    if send.state == OFFERED:
        del send.channel.sending[send.number]
        send.state = WRITTEN
        send.channel.drop(send)
    return 0


cdef class End(Waitable):
    """Done once the thanks have passed. It acts on that at once: the peer's farewell may be the next frame."""

    cdef readonly Group group
    cdef Call side

    cdef int begin(self, Group group, Transfer about, char direction) except -1:
        cdef Call principal = group.call
        cdef Call side = new_call(principal.roster, b"m%c" % direction, 0, True)
        side.signature, side.started, side.principal = b"", True, principal
        if principal.sides is None:
            principal.sides = {}
        principal.sides[about] = side
        principal.adopt(side)
        self.side, self.group = side, group.derive()
        self.group.call = side
        return 0

    def run(self, coroutine):
        """Start the side call's own work, though not on the spot: a link may be delivering a frame."""
        cdef Strand strand = Strand.__new__(Strand)
        strand.reactor, strand.call, strand.coroutine = self.side.roster.reactor, self.side, coroutine
        strand.joined = Waitable.__new__(Waitable)
        strand.joined.pending = 1
        strand.schedule()
        return strand.joined

    cdef int watch(self, Transfer thanks) except -1:
        self.pending = 1
        self.adopt(thanks)
        return self.settle()

    cdef int settle(self) except -1:
        if self.pending == 1:
            self.on_thanks()
        return Waitable.settle(self)

    cdef int on_thanks(self) except -1:
        """They have passed, or never will."""
        raise NotImplementedError


@cython.final
cdef class Server(End):
    cdef Send offer

    def __init__(self, Group group not None, Send offer not None, Arrival request not None):
        earlier = group.call.sides and group.call.sides.get(offer)
        if earlier and not earlier.over:
            raise TransportError("two requests for one message")
        self.begin(group, offer, TO_FETCHER)
        self.offer, self.side.request, self.side.sequence = offer, request, request.number
        request.receive = self.side.receive(offer.channel, None)  # so that the side call hears of a withdrawal
        cdef Receive thanks = self.side.receive(offer.channel, THANKS)
        self.side.post(thanks)
        self.watch(thanks)

    cdef int on_thanks(self) except -1:
        if not self.side.failed:
            self.side.request.discard()
            forget_offer(self.offer)
        return 0


@cython.final
cdef class Fetcher(End):
    cdef Receive receive
    cdef Send request, thanks
    cdef object read_back
    cdef bint thanked

    def __init__(self, Group group not None, Receive claimed not None):
        cdef Arrival offer = claimed.arrival
        self.begin(group, claimed, TO_SERVER)
        self.receive = claimed
        self.request = send_blank(self.side, offer.channel, MAX_EAGER + 1, offer.number)

    def thank(self, read_back):
        """All has come. If it must be put back, `read_back()` gives it as a span on the host, or None."""
        self.read_back, self.receive.before_put_back = read_back, self._before_put_back
        self.thanks = self.side.send(self.request.channel, THANKS)
        self.watch(self.thanks)
        return self.group.checked(self)

    cdef int on_thanks(self) except -1:
        receive, self.receive = self.receive, None
        return self.conclude(receive)

    cdef int conclude(self, Receive receive) except -1:
        cdef Arrival arrival = receive.arrival
        if self.thanks.state == WRITTEN and not self.thanked and arrival is not None:
            self.thanked = True
            arrival.discard()
            arrival.awaits_grant = arrival.fetch_only = False
            arrival.received, arrival.complete = arrival.size, True
            forget_offer(self.request)
        return 0

    def _before_put_back(self, Receive receive):
        self.conclude(receive)  # the link may have the thanks on loan
        if self.thanked:
            receive.span = self.read_back()
            if receive.span is None:
                receive.arrival = None
