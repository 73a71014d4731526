"""All traffic with one peer: flow control, and many messages at once as bounded frames. No I/O.

A message goes at once if it is small and there is credit for it, since the peer may have to hold
it; the credit comes back when the peer has used or discarded it. Any other message is offered, and
its bytes wait for a grant. So the peer can always drain the link, and what it holds is bounded.

    state of a send   leaves it when                           for
    QUEUED            its first frame is written               OFFERED, STREAMING or WRITTEN
    OFFERED           the grant comes                          STREAMING
    STREAMING         its last frame is written                WRITTEN
    WRITTEN, DROPPED  the link has given back all that it borrowed, which ends the send

First frames keep the order of posting, which is the order of matching. They alternate with the
frames of messages under way, and those take turns, so a small message overtakes a large one.
"""

from collections import deque

cimport cython
from libc.string cimport memcpy, memset

from aiocoll_transports.protocol.wire.frames cimport (
    CANCEL, CREDIT, DATA, EAGER, GRANT, MAX_EAGER, MAX_HEAD, MAX_NOTE, MAX_SIGNATURE, MAX_TAG,
    MESSAGE_COST, NOTE, OFFER, PAYLOAD_UNIT, WINDOW, envelope_length,
)

from aiocoll_transports.errors import InternalError, TransportError

SIGNATURE_LIMIT = MAX_SIGNATURE


cdef enum:
    BYTES_PER_RUN = 1 << 20
    FRAME_EFFORT = 4096  # what writing any frame costs, in bytes of copying
    BULK_FRAME = 32 << 10
    NO_ROOM = -1


cdef union Head:
    Header header
    char raw[MAX_HEAD]


cdef class Party(Waitable):
    """The call that a transfer belongs to, as far as a channel needs to know it."""

    cdef int transferred(self, Transfer transfer, size_t sent, size_t received) except -1:
        raise NotImplementedError

    cdef int stranded(self, Channel channel) except -1:
        raise NotImplementedError


@cython.no_gc
cdef class Transfer(Waitable):
    """One send or receive that a call has posted."""


@cython.final
@cython.no_gc
cdef class Send(Transfer):
    pass


cdef class Receiver:
    """Takes the bytes of one incoming message."""

    cdef char* landing(self) noexcept:
        return NULL

    cdef uint32_t expose(self, size_t nbytes) except? 0:
        """Show the link where the `nbytes` after those granted belong. Returns its number for the place."""
        return 0

    cdef int absorb(self, const char* payload, size_t nbytes) except -1:
        raise NotImplementedError

    cdef int progressed(self) except -1:
        """A frame of the message is complete."""
        raise NotImplementedError

    cdef int withdrawn(self) except -1:
        raise NotImplementedError


cdef class Router:
    """The owner of channels. Subclasses add `dial`, `on_note`, `on_link_ended` and `on_link_failed`.

    Faults are injected by `gate(channel, nbytes)`, which sees each frame just before it is written and
    gives how many bytes of its payload may go, or -1 to hold the frame back until a `flush`.
    """

    cdef Receiver new_receiver(self):
        raise NotImplementedError

    cdef int route(self, Receiver receiver, const Header* header, const char* envelope) except -1:
        raise NotImplementedError


@cython.final
cdef class Channel(Sink):
    def __init__(self, Router router not None, member):
        self.router = router
        self.reactor = router.reactor
        self.member = member

    cpdef want(self):
        """Have a link made, if there is none."""
        if not self.wanted and not self.closed:
            self.wanted = True
            self.urgent, self.fresh, self.streaming = deque(), deque(), deque()
            self.sending, self.receiving = {}, {}
            if self.link is None:
                self.router.dial(self)

    def unwant(self):
        """No link has come, and no transfer waits for one: drop the notes, and dial anew when next wanted."""
        self.wanted, self.backlog = False, 0
        self.urgent = self.fresh = self.streaming = None

    def attach(self, Link link not None):
        self.link = link
        self.want()
        self.credit = link.window
        link.open(self)
        self.schedule()

    def flushed(self):
        """Whether all that was queued would arrive even if the channel were closed now."""
        return self.closed or (not self.backlog and (self.link is None or self.link.flushed()))

    def close(self):
        """Stop for good. Calls with transfers here must have been failed."""
        if self.closed:
            return
        self.closed = True
        if not self.wanted:
            return
        self.backlog = 0
        self.urgent = self.fresh = self.streaming = None
        receiving, self.receiving = self.receiving, {}
        for receiver in receiving.values():
            (<Receiver>receiver).withdrawn()
        if self.frame_receiver is not None and not self.frame_receiver.number:
            self.frame_receiver.withdrawn()
        if self.link is not None:
            self.link.close()

    def send_note(self, bytes note not None):
        if len(note) > MAX_NOTE:
            raise InternalError(f"a note of {len(note)} bytes does not fit a frame")
        self.want()
        self._queue_urgent(NOTE, 0, note)

    def flush(self):
        """Write what is queued now, rather than when the reactor gets to it."""
        self.run()

    def sender_of(self, number):
        """The call whose message `number` is under way, or None."""
        send = self.sending.get(number)
        return None if send is None else (<Send>send).party

    # Outgoing

    cdef int expect(self) except -1:
        """Count one more unfinished transfer, for the sake of which the link is polled."""
        self.expected += 1
        if self.link is not None:
            return self.reactor.attend(self.link)
        self.want()
        return 0

    cdef int submit(self, Send send) except -1:
        self.expect()
        if len(send.party.tag) > MAX_TAG or len(send.party.signature) > MAX_SIGNATURE:
            raise InternalError("an envelope does not fit a frame")
        if self.backlog or self.link is None or self._write_part(send) == NO_ROOM:
            self.fresh.append(send)
            self.backlog += 1
        if self.backlog:
            self.run()
        return 0

    cdef int drop(self, Send send) except -1:
        """Send no more of `send`. It ends once the link has let go of its buffer."""
        cdef SendState state = send.state
        send.state = DROPPED
        if state == OFFERED or state == STREAMING:
            del self.sending[send.number]
            self._queue_urgent(CANCEL, send.number, b"")
        if send.loans:
            self.link.recall(send)
        else:
            self._conclude(send)
        return 0

    cdef int _queue_urgent(self, uint8_t kind, uint32_t number, bytes payload) except -1:
        # Never written on the spot: we may be inside the link, which is delivering a frame.
        if not self.closed:
            self.urgent.append((kind, number, payload))
            self.backlog += 1
            self.schedule()
        return 0

    cdef int run(self) except -1:
        cdef Py_ssize_t budget = BYTES_PER_RUN, written
        while self.backlog and self.link is not None:
            if budget <= 0:
                return self.schedule()
            if self.urgent:
                written = 0 if self._write_urgent() else NO_ROOM
            elif self.streaming and (self.stream_next or not self.fresh):
                written = self._write_next(self.streaming)
            else:
                written = self._write_next(self.fresh)
            if written == NO_ROOM:
                return self.reactor.attend(self.link)
            budget -= written + FRAME_EFFORT
        return 0

    cdef int _write_urgent(self) except -1:
        cdef Header header
        cdef bytes payload
        memset(&header, 0, sizeof(Header))
        header.kind, header.message, payload = self.urgent[0]
        header.length = len(payload)
        if not self.link.has_room(sizeof(Header) + header.length, True):
            return False
        if self.router.gate is not None and self.router.gate(self, 0) == NO_ROOM:
            return False
        self.urgent.popleft()
        self.backlog -= 1
        if header.kind == GRANT and self.link.stretch:
            self._grant_stretch(&header)
        self._write(&header, payload, None)
        return True

    cdef Py_ssize_t _write_next(self, object queue) except -2:
        cdef Send send = queue.popleft()
        cdef Py_ssize_t written = 0
        self.backlog -= 1
        if send.state != DROPPED:
            written = self._write_part(send)
        if written == NO_ROOM:
            queue.appendleft(send)
            self.backlog += 1
        else:
            self.stream_next = queue is self.fresh
        return written

    cdef Py_ssize_t _write_part(self, Send send) except -2:
        """Write the next frame of `send`. Returns its payload's length, or NO_ROOM."""
        cdef Head head
        cdef Header* header = &head.header
        cdef Party party = send.party
        cdef size_t size = send.span.nbytes, cost = 0
        cdef const char* payload = send.span.data + send.written
        memset(header, 0, sizeof(Header))
        header.kind = DATA
        header.length = min(size - send.written, self.link.frame_size)
        if send.state == QUEUED:
            header.tag_length, header.signature_length = len(party.tag), len(party.signature)
            cost = size + MESSAGE_COST + envelope_length(header)
            header.kind = EAGER
            if size > MAX_EAGER or cost > self.credit:
                header.kind, header.length, cost = OFFER, 0, 0
        elif send.stretches is not None:
            fit_to_stretch(header, send, self.link)
        if not self.link.has_room(sizeof(Header) + envelope_length(header) + header.length, False):
            return NO_ROOM
        if self.router.gate is not None:
            allowed = self.router.gate(self, header.length)
            if allowed == NO_ROOM:
                return NO_ROOM
            header.length = allowed

        if send.state == QUEUED:
            header.size, header.strand = size, send.strand
            header.context, header.sequence, header.epoch = party.context, party.sequence, party.epoch
            memcpy(head.raw + sizeof(Header), <char*>party.tag, header.tag_length)
            memcpy(head.raw + sizeof(Header) + header.tag_length, <char*>party.signature, header.signature_length)
            if header.kind == OFFER or header.length < size:
                self.last_number += 1
                while not self.last_number or self.last_number in self.sending:
                    self.last_number += 1
                send.number = self.last_number
                self.sending[send.number] = send
        header.message = send.number
        self.credit -= cost

        send.written += header.length
        if header.kind == OFFER:
            send.state = OFFERED
        elif send.written < size:
            send.state = STREAMING
            if send.stretches is None or send.written < send.granted:
                self.streaming.append(send)
                self.backlog += 1
        else:
            send.state = WRITTEN
            if send.number:
                del self.sending[send.number]
        send.loans += 1
        if not self._write(header, payload, send):
            self.returned(send, True)
        return header.length

    cdef int _write(self, Header* header, const char* payload, Send loan) except -1:
        header.credit, self.owed = self.owed, 0
        self.charged -= header.credit
        try:
            return self.link.write(header, payload, loan)
        except BaseException as error:  # Ctrl-C, say. Nobody knows how much of the frame went out.
            self.link.fail(error)
            if loan is not None:
                self.returned(loan, False)
            raise

    cdef int returned(self, object loan, bint sent) except -1:
        if type(loan) is not Send:
            return (<Transfer?>loan).party.settle()
        cdef Send send = <Send>loan
        if not sent and send.state != DROPPED:
            send.party.stranded(self)
        send.loans -= 1
        if not send.loans and send.state >= WRITTEN:
            self._conclude(send)
        return 0

    cdef int _conclude(self, Send send) except -1:
        self.expected -= 1
        send.span = None  # a dropped send stays in its queue for as long as the link has no room
        return send.party.transferred(send, send.written, 0)

    # Incoming

    cdef int grant(self, Receiver receiver) except -1:
        receiver.awaits_grant, receiver.grant_queued = False, True
        return self._queue_urgent(GRANT, receiver.number, b"")

    cdef int _grant_stretch(self, Header* header) except -1:
        cdef Receiver receiver = self.receiving.get(header.message)
        if receiver is None:
            return 0
        header.size = min(receiver.size - receiver.granted, self.link.stretch)
        header.strand = receiver.expose(header.size)
        receiver.granted += header.size
        receiver.grant_queued = False
        return self._grant_ahead(receiver)

    cdef int _grant_ahead(self, Receiver receiver) except -1:
        """Prepare the next stretch while the last one is filled."""
        if not receiver.grant_queued and receiver.granted < receiver.size:
            if receiver.granted <= receiver.received + self.link.stretch:
                self.grant(receiver)
        return 0

    cdef int _take_grant(self, Send send, const Header* header) except -1:
        cdef bint waiting = send.state == OFFERED or send.written == send.granted
        if self.link.stretch:
            check_part(header.size, send.span.nbytes - send.granted)
            send.granted += header.size
            send.stretches = [*(send.stretches or ()), (send.granted, header.strand)]
        if waiting:
            send.state = STREAMING
            self.streaming.append(send)
            self.backlog += 1
            self.schedule()
        return 0

    cdef int forget(self, Receiver receiver) except -1:
        self.receiving.pop(receiver.number, None)
        return 0

    cdef int refund(self, Receiver receiver) except -1:
        cdef bint was_little = self.owed < WINDOW // 4
        self.owed += receiver.cost
        receiver.cost = 0
        if was_little and self.owed >= WINDOW // 4:
            self._queue_urgent(CREDIT, 0, b"")
        return 0

    cdef int begin(self, const Header* header, const char* envelope) except -1:
        cdef Receiver receiver = None
        cdef Send send
        self.frame_kind = header.kind
        self.link.heavy = header.length >= BULK_FRAME
        self.credit += header.credit
        if self.credit > WINDOW:
            raise TransportError("more credit than it was given")
        if header.kind == EAGER or header.kind == OFFER:
            self._begin_message(header, envelope)
        elif header.kind == DATA:
            receiver = self.frame_receiver = self.receiving.get(header.message)
            if receiver is None or receiver.awaits_grant:
                raise TransportError("data that was neither announced nor granted")
            check_part(header.length, receiver.size - receiver.received)
        elif header.kind == GRANT:
            send = self.sending.get(header.message)  # it may have been dropped meanwhile
            if send is not None and (send.state == OFFERED or send.stretches is not None):
                self._take_grant(send, header)
        elif header.kind == CANCEL:
            receiver = self.receiving.pop(header.message, None)
            if receiver is not None:
                receiver.withdrawn()
        return 0

    cdef int _begin_message(self, const Header* header, const char* envelope) except -1:
        cdef Receiver receiver = self.router.new_receiver()
        receiver.channel, receiver.number, receiver.size = self, header.message, header.size
        if header.kind == OFFER:
            receiver.awaits_grant = True
        else:
            receiver.cost = header.size + MESSAGE_COST + envelope_length(header)
            if header.size > MAX_EAGER or self.charged + receiver.cost > WINDOW:
                raise TransportError("a message that it had no credit for")
            check_part(header.length, header.size)
            self.charged += receiver.cost
            self.frame_receiver = receiver
        if header.kind == OFFER or header.length < header.size:
            if not header.message or header.message in self.receiving:
                raise TransportError("two messages under one number")
            self.receiving[header.message] = receiver
        else:
            receiver.number = 0
        return self.router.route(receiver, header, envelope)

    cdef char* landing(self) noexcept:
        return NULL if self.frame_receiver is None else self.frame_receiver.landing()

    cdef int landed(self, size_t nbytes) except -1:
        self.frame_receiver.received += nbytes
        return 0

    cdef int absorb(self, const char* payload, size_t nbytes) except -1:
        if self.frame_kind == NOTE:
            self.frame_note = payload[:nbytes]
        elif nbytes:
            self.frame_receiver.absorb(payload, nbytes)
            self.frame_receiver.received += nbytes
        return 0

    cdef int finish(self) except -1:
        cdef Receiver receiver = self.frame_receiver
        if receiver is not None:
            self.frame_receiver = None
            if receiver.number and receiver.received == receiver.size:
                self.forget(receiver)
            elif receiver.granted:
                self._grant_ahead(receiver)
            receiver.progressed()
        elif self.frame_kind == NOTE:
            self.router.on_note(self, self.frame_note)
        return 0

    cdef int ended(self, str reason) except -1:
        self.router.on_link_ended(self, reason)
        return 0

    cdef int failed(self, object error) except -1:
        self.router.on_link_failed(self, error)
        return 0


cdef int fit_to_stretch(Header* header, Send send, Link link) except -1:
    """Give the next frame of `send` the place of its stretch, and end it no later than that."""
    cdef size_t end
    if send.written == send.stretches[0][0] and len(send.stretches) > 1:
        del send.stretches[0]
    end, header.strand = send.stretches[0]
    header.length = min(end - send.written, link.placed_frame_size if header.strand else link.frame_size)
    return 0


cdef inline int check_part(size_t length, size_t outstanding) except -1:
    if length > outstanding or (length < outstanding and (not length or length % PAYLOAD_UNIT)):
        raise TransportError("a part that does not fit its message")
    return 0
