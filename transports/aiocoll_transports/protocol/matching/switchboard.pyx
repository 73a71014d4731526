"""The way from a frame's (context, tag, sequence) to its call, for all channels of one endpoint."""

from libc.stdint cimport uint64_t
from libc.string cimport memcmp

from aiocoll_transports.protocol.wire.channel cimport OFFERED, Receiver, Router, Send
from aiocoll_transports.protocol.wire.frames cimport Header
from aiocoll_transports.protocol.matching.ledger cimport Lane, Ledger
from aiocoll_transports.protocol.matching.call cimport FETCH_ONLY, TO_FETCHER, TO_SERVER, Arrival, Call, Mailbox

from aiocoll_transports.errors import TransportError
from aiocoll_transports.protocol.matching.ledger import DEFAULT_TAG

cdef bytes default_tag = DEFAULT_TAG


cdef class Switchboard(Router):
    cdef readonly dict scopes
    cdef public Py_ssize_t max_unmatched
    cdef Ledger recent
    cdef uint64_t arrivals

    def __init__(self, reactor, max_unmatched):
        self.reactor = reactor
        self.scopes = {}
        self.max_unmatched = max_unmatched

    def remove_scope(self, context):
        self.recent = None
        self.scopes.pop(context, None)

    cdef Receiver new_receiver(self):
        cdef Arrival arrival = Arrival.__new__(Arrival)
        self.arrivals += 1
        arrival.serial = self.arrivals
        return arrival

    cdef int route(self, Receiver receiver, const Header* header, const char* envelope) except -1:
        cdef Arrival arrival = <Arrival>receiver
        cdef Ledger ledger = self.recent
        cdef Mailbox mailbox
        cdef Call call = None
        cdef Lane lane = None
        cdef bytes tag
        cdef const char* signature = envelope + header.tag_length
        cdef uint64_t sequence = header.sequence
        arrival.strand = header.strand

        if envelope[0] == ord("m") and header.tag_length == 2 and envelope[1] in (TO_SERVER, TO_FETCHER):
            return self.route_aside(arrival, envelope[1] == TO_SERVER, sequence)
        if ledger is None or ledger.context != header.context:
            ledger = self.recent = self.scope_for(header.context)
        if ledger is None or ledger.closed or (ledger.departed and arrival.channel in ledger.departed):
            return refuse(self, arrival, self.refuse_closed)

        tag = default_tag if equal(default_tag, envelope, header.tag_length) else envelope[:header.tag_length]
        if envelope[0] == ord("m"):
            mailbox = ledger.mailbox(tag)
            if header.strand == FETCH_ONLY and arrival.awaits_grant:
                arrival.fetch_only, arrival.strand = True, 0
        else:
            if header.epoch != ledger.epoch:
                renumbered = ledger.renumber(tag, header.epoch, sequence)
                if renumbered is None:
                    return arrival.discard()
                sequence = renumbered
            lane = ledger.default_lane if tag is default_tag else ledger._lane(tag)
            call = lane.calls.get(sequence) if sequence < lane.next_sequence else ledger._early_call(lane, sequence)
            if call is not None and call.started and not call.failed:
                if equal(call.signature, signature, header.signature_length):
                    arrival.signature = call.signature
                else:
                    ledger.mismatched(call, arrival.channel, signature[:header.signature_length])
            if call is None or call.failed:
                if arrival.awaits_grant:
                    self.count_question(arrival.channel)
                    ledger.late_offer(arrival.channel, arrival.number, tag, sequence)
                return arrival.discard()
            mailbox = call.mailbox

        if arrival.signature is None:
            arrival.signature = signature[:header.signature_length]
        return mailbox.match(arrival) or self.hold(mailbox, arrival)

    cdef int route_aside(self, Arrival arrival, bint to_server, uint64_t request_number) except -1:
        """A side call goes by the number of the request that began it. It goes on while its context closes."""
        cdef Call side = None
        cdef Send offer
        cdef Arrival request
        if to_server and not request_number:
            offer = arrival.channel.sending.get(arrival.strand)
            if offer is None:  # it has been withdrawn
                return arrival.discard()
            if offer.state != OFFERED or (<Call>offer.party).serve is None or not arrival.awaits_grant:
                raise TransportError("a request for a message that cannot be fetched")
            (<Call>offer.party).serve(offer, arrival)
            return 0
        if to_server:
            request = arrival.channel.receiving.get(request_number)
            if request is not None and request.receive is not None:
                side = <Call>request.receive.party
        else:
            side = arrival.channel.sender_of(request_number)
        if side is None or side.principal is None or side.failed:
            return arrival.discard()
        side.sequence, arrival.signature = request_number, side.signature
        return side.mailbox.match(arrival) or self.hold(side.mailbox, arrival)

    cdef int hold(self, Mailbox mailbox, Arrival arrival) except -1:
        if arrival.awaits_grant and arrival.channel.unmatched >= self.max_unmatched:
            mailbox.vacate()
            mailbox.roster.tidy(mailbox.tag)
            return refuse(self, arrival, self.refuse_excess)
        return mailbox.hold(arrival)


cdef inline bint equal(bytes known, const char* text, size_t length) noexcept:
    return <size_t>len(known) == length and memcmp(<const char*>known, text, length) == 0


cdef int refuse(switchboard, Arrival arrival, tell) except -1:
    if arrival.awaits_grant:
        switchboard.count_question(arrival.channel)
        tell(arrival.channel, arrival.number)
    return arrival.discard()
