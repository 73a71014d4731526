"""Pairs the messages that arrive with the receives that calls post.

Each collective call has a mailbox of its own, and `send` and `recv` share one per tag. Within a
mailbox, messages of one peer and strand meet receives in order. A message that finds its receive
posted lands in place; otherwise it is held, as a copy or as a mere offer, until the receive comes.

Where a GPU takes part, a receive may *claim* an offer rather than grant it, and fetch the bytes in a side
call: see `aiocoll/_gpu/aside.pyx`. The offer stays open meanwhile, so it can be withdrawn or put back.

Transfers are linked to each other rather than kept in lists, which a call would have to allocate.
Whatever goes wrong is reported to the roster, whose Python subclass decides on the error.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING
from libc.string cimport memcpy

from aiocoll_transports cimport reserve
from aiocoll_transports.protocol.wire.channel cimport OFFERED, WRITTEN
from aiocoll_transports.protocol.wire.frames cimport MAX_EAGER

from aiocoll_transports.errors import DeviceError

LARGEST_EAGER = MAX_EAGER


@cython.final
cdef class Tally:
    """Running totals, of payload only."""


cdef class Roster:
    """What the calls of one context share."""

    def __init__(self, Reactor reactor not None, uint64_t context):
        self.reactor = reactor
        self.context = context
        self.departed = {}
        self.mailboxes = {}
        self.peer_tallies = {}

    cdef Mailbox mailbox(self, bytes tag):
        cdef Mailbox mailbox = self.mailboxes.get(tag)
        if mailbox is None:
            mailbox = self.mailboxes[tag] = new_mailbox(self, tag, True)
        return mailbox


@cython.final
@cython.no_gc
cdef class Receive(Transfer):
    cdef int store(self, size_t offset, const char* payload, size_t nbytes) except -1:
        cdef char* target = self.span.data + offset
        if self.kernel is None:
            if target != payload:  # else the peer has written it there
                memcpy(target, payload, nbytes)
        elif self.incoming_first:
            self.kernel.function(target, payload, self.operand.data + offset, nbytes // self.kernel.itemsize)
        else:
            self.kernel.function(target, self.operand.data + offset, payload, nbytes // self.kernel.itemsize)
        return 0


@cython.final
cdef class Arrival(Receiver):
    """An incoming message. Its bytes go to its stash if it has one, else to its receive, else nowhere."""

    cdef char* landing(self) noexcept:
        if self.stash is not None:
            return PyByteArray_AS_STRING(self.stash) + self.received
        if self.receive is not None and self.receive.kernel is None:
            return self.receive.span.data + self.received
        return NULL

    cdef uint32_t expose(self, size_t nbytes) except? 0:
        cdef Receive receive = self.receive
        cdef uint32_t place
        if receive is None:
            return 0
        if receive.kernel is not None:
            return self.channel.link.expose(self.number, NULL, nbytes, None)
        place = self.channel.link.expose(self.number, receive.span.data + self.granted, nbytes, receive)
        if place:
            receive.exposed_to = self.channel
            receive.party.pending += 1
        return place

    cdef int absorb(self, const char* payload, size_t nbytes) except -1:
        if self.stash is not None:
            memcpy(self.landing(), payload, nbytes)
        elif self.receive is not None:
            self.receive.store(self.received, payload, nbytes)
        return 0

    cdef int progressed(self) except -1:
        cdef Receive receive = self.receive
        self.complete = self.received == self.size
        if receive is not None and self.stash is not None:
            receive.store(0, PyByteArray_AS_STRING(self.stash), self.received)
            self.stash = None
        if self.complete and self.mailbox is None:
            self.channel.refund(self)
            if receive is not None:
                self.receive = None
                receive.party.transferred(receive, 0, self.size)
        return 0

    cdef int withdrawn(self) except -1:
        cdef Receive receive = self.receive
        cdef Mailbox mailbox = self.mailbox
        if mailbox is not None:
            mailbox.arrived.remove(self)
            self.unqueue()
            mailbox.vacate()
            mailbox.roster.tidy(mailbox.tag)
        self.receive = self.stash = None
        self.channel.refund(self)
        if receive is not None:
            receive.arrival = None
            (<Call>receive.party).withdrawn(self.channel)
        return 0

    cdef int bind(self, Receive receive) except -1:
        if receive.span is not None and self.size < <size_t>receive.span.nbytes:
            receive = (<Call>receive.party).roster.detour(receive, self.size)
        if not (<Call>receive.party).accepts(receive, self):
            return self.discard()
        self.receive, receive.arrival = receive, self
        if self.fetch_only or receive.span is None:
            receive.claimed = True
            receive.party.transferred(receive, 0, 0)
        elif self.awaits_grant:
            self.channel.grant(self)
        elif self.channel.frame_receiver is not self:  # in mid-frame the stash may end in half an element
            self.progressed()
        return 0

    cdef int discard(self) except -1:
        self.receive = self.stash = None
        if self.awaits_grant:
            self.channel.forget(self)
        elif self.complete:
            self.channel.refund(self)
        return 0

    cdef int unqueue(self) except -1:
        self.mailbox = None
        self.channel.unmatched -= self.awaits_grant
        return 0

    cdef int put_back(self, Receive receive) except -1:
        """Part from a receive that was cancelled, and wait for another with all that has come."""
        cdef Mailbox mailbox = (<Call>receive.party).roster.mailbox(receive.party.tag)
        self.receive = receive.arrival = None
        if self.stash is None and not self.awaits_grant:
            try:
                self.stash = reserve.allocate(self.size)
            except MemoryError as error:  # the next receive must not get a later message in its place
                mailbox.vacate()
                self.channel.reactor.loop.call_soon(self.channel.router.withdraw, error)
                return 0
            memcpy(PyByteArray_AS_STRING(self.stash), receive.span.data, self.received)
        if not mailbox.match(self):
            mailbox.hold(self)
        return 0


cdef Mailbox new_mailbox(Roster roster, bytes tag, bint shared):
    cdef Mailbox mailbox = Mailbox.__new__(Mailbox)
    mailbox.roster, mailbox.tag, mailbox.shared = roster, tag, shared
    return mailbox


cdef inline bint pairs(Receive receive, Arrival arrival) noexcept:
    return receive.strand == arrival.strand and (receive.channel is arrival.channel or receive.channel is None)


@cython.final
@cython.freelist(8)
cdef class Mailbox:
    cdef bint match(self, Arrival arrival) except -1:
        cdef Receive receive = self.first_posted
        while receive is not None and not pairs(receive, arrival):
            receive = receive.next_posted
        if receive is None:
            return False
        self.unpost(receive)
        arrival.bind(receive)
        return True

    cdef int hold(self, Arrival arrival) except -1:
        if self.arrived is None:
            self.arrived = []
        cdef Py_ssize_t index = len(self.arrived)
        while index and (<Arrival>self.arrived[index - 1]).serial > arrival.serial:
            index -= 1
        if arrival.stash is None and not arrival.awaits_grant:
            arrival.stash = reserve.allocate(arrival.size)
        self.arrived.insert(index, arrival)
        arrival.mailbox = self
        arrival.channel.unmatched += arrival.awaits_grant
        return 0

    cdef int post(self, Receive receive) except -1:
        cdef Py_ssize_t index
        cdef Arrival arrival
        for index in range(len(self.arrived) if self.arrived else 0):
            arrival = <Arrival>self.arrived[index]
            if pairs(receive, arrival):
                del self.arrived[index]
                arrival.unqueue()
                self.vacate()
                return arrival.bind(receive)
        receive.mailbox, receive.previous_posted = self, self.last_posted
        if self.last_posted is None:
            self.first_posted = receive
        else:
            self.last_posted.next_posted = receive
        self.last_posted = receive
        return 0

    cdef int unpost(self, Receive receive) except -1:
        if receive.previous_posted is None:
            self.first_posted = receive.next_posted
        else:
            receive.previous_posted.next_posted = receive.next_posted
        if receive.next_posted is None:
            self.last_posted = receive.previous_posted
        else:
            receive.next_posted.previous_posted = receive.previous_posted
        receive.mailbox = receive.previous_posted = receive.next_posted = None
        return self.vacate()

    cdef int vacate(self) except -1:
        if self.shared and self.first_posted is None and not self.arrived:
            self.roster.mailboxes.pop(self.tag, None)
        return 0

    cpdef discard_all(self):
        """Drop what is held. Returns the offers among it, as (channel, number), for refusing."""
        cdef Arrival arrival
        held, self.arrived = self.arrived or [], None
        offers = [(arrival.channel, arrival.number) for arrival in held if arrival.awaits_grant]
        for arrival in held:
            arrival.unqueue()
            arrival.discard()
        self.vacate()
        return offers


cdef Call new_call(Roster roster, bytes tag, uint64_t sequence, bint collective):
    cdef Call call = Call.__new__(Call)
    call.roster, call.context, call.tag, call.sequence = roster, roster.context, tag, sequence
    call.pending = call.activities = 1
    if collective:
        call.mailbox = new_mailbox(roster, tag, False)
    return call


@cython.final
cdef class Call(Party):
    """One rank's part in one call. Until it has `started`, it only holds what peers sent early.

    It is done when its activities (coroutines and local work) are over or abandoned, and no
    transfer has a hold on a buffer.
    """

    cdef Send send(self, Channel channel, Span span):
        cdef Send send = Send.__new__(Send)
        send.party, send.channel, send.span, send.strand = self, channel, span, self.strand
        if self.roster.departed and channel in self.roster.departed:
            self.stranded(channel)
            return send
        self.begin(send)
        channel.submit(send)
        if send.pending:
            self.waits_on(channel)
        return send

    cdef Receive receive(self, Channel channel, Span span):
        """A receive for the caller to fill in and `post`. With no channel, any sender will do."""
        cdef Receive receive = Receive.__new__(Receive)
        receive.party, receive.channel, receive.span, receive.strand = self, channel, span, self.strand
        return receive

    cdef int post(self, Receive receive) except -1:
        cdef Channel channel = receive.channel
        self.begin(receive)
        if channel is not None:
            channel.expect()
        if self.mailbox is not None:
            self.mailbox.post(receive)
        else:
            self.receipt, self.receives = receive, True
            self.roster.mailbox(self.tag).post(receive)
        if receive.pending:
            if self.roster.departed and (channel is None or channel in self.roster.departed):
                self.stranded(channel)
            else:
                self.waits_on(channel)
        return 0

    cdef bint accepts(self, Receive receive, Arrival arrival) except -1:
        if receive.signature is not None and receive.signature != arrival.signature:
            self.roster.misfit(self, arrival.channel, arrival.number, receive.signature, arrival.signature)
            return False
        if receive.span is None:
            try:
                may_claim = arrival.awaits_grant and arrival.size > MAX_EAGER
                receive.span = receive.allocate(arrival.signature, arrival.size, may_claim)
            except Exception as error:
                self.roster.cannot_take(self, arrival.channel, arrival.number, error)
                return False
        if receive.span is not None and <size_t>receive.span.nbytes != arrival.size:
            self.roster.misfit(self, arrival.channel, arrival.number, receive.span.nbytes, arrival.size)
            return False
        return True

    cdef int withdrawn(self, Channel channel) except -1:
        """The peer has given up a message that had met its receive."""
        if self.request is not None:  # it no longer fetches, and the offer waits for another receive
            self.abandon(None)
        else:
            self.roster.withdrawn(self.principal or self, channel)
        return 0

    cdef int waits_on(self, Channel channel) except -1:
        if self.probed is not None and channel not in self.probed:
            self.roster.probe(self, channel)
        return 0

    cdef void begin(self, Transfer transfer) noexcept:
        transfer.pending = 1
        self.pending += 1
        if self.last_transfer is not None:
            self.last_transfer.later = transfer
        transfer.earlier, self.last_transfer = self.last_transfer, transfer

    cdef list transfers(self):
        """Those unfinished, oldest first."""
        cdef list transfers = []
        cdef Transfer transfer = self.last_transfer
        while transfer is not None:
            transfers.append(transfer)
            transfer = transfer.earlier
        return transfers[::-1]

    cdef int transferred(self, Transfer transfer, size_t sent, size_t received) except -1:
        if transfer.earlier is not None:
            transfer.earlier.later = transfer.later
        if transfer.later is not None:
            transfer.later.earlier = transfer.earlier
        else:
            self.last_transfer = transfer.earlier
        transfer.earlier = transfer.later = None
        if type(transfer) is Receive and transfer.channel is not None:
            transfer.channel.expected -= 1
        if (sent or received) and self.tag[0] != ord("u"):  # the library's own upkeep is not payload
            self.count(transfer.channel if sent else (<Receive>transfer).arrival.channel, sent, received)
        transfer.settle()
        return self.settle()

    cdef int count(self, Channel channel, size_t sent, size_t received) except -1:
        if self.principal is not None:
            return self.principal.count(channel, sent, received)
        cdef Tally tally = <Tally>self.roster.peer_tallies.get(channel)
        if tally is None:
            tally = self.roster.peer_tallies[channel] = Tally()
        tally.bytes_sent += sent
        tally.bytes_received += received
        self.bytes_sent += sent
        self.bytes_received += received
        return 0

    cdef int stranded(self, Channel channel) except -1:
        self.roster.stranded(self, channel)
        return 0

    cdef int linger(self) except -1:
        if not self.failed:
            self.roster.watch(self)
        return 0

    cdef int leave(self) except -1:
        """One activity is over."""
        self.activities -= 1
        if not self.activities and not self.failed:
            self.settle()
        return 0

    cdef int put_back(self) except -1:
        """Return the message of a `recv` whose caller will never see it."""
        cdef Receive receipt = self.receipt
        if receipt is not None and receipt.before_put_back is not None and receipt.arrival is not None:
            receipt.before_put_back(receipt)
        # Cython does not keep an attribute alive while its C method runs, and this one is cleared there.
        cdef Arrival arrival = None if receipt is None else receipt.arrival
        self.receipt = None
        if arrival is None:
            return 0
        if arrival.awaits_grant and isinstance(self.error, DeviceError):  # its sender must not wait for ever
            arrival.discard()
            self.roster.cannot_take(self, arrival.channel, arrival.number, self.error)
        elif arrival.awaits_grant or not self.roster.closed:  # closing refuses the offers that mailboxes hold
            arrival.put_back(receipt)
        return 0

    cpdef abandon(self, error):
        """Fail with `error`: send and receive no more."""
        cdef Receive receive
        cdef Mailbox mailbox
        self.failed = True
        self.error = error
        if self.principal is not None:
            if self.failure is not None:  # an error that is not this rank's own is worded anew
                self.roster.fail(self.principal, self.failure, error if self.failure.kind == "aborted" else None)
            if self.request is not None:
                self.request.discard()
            self.discard_held()
        self.put_back()
        for transfer in self.transfers():
            if type(transfer) is Send:
                if (<Send>transfer).pending:  # a link may answer one recall by giving back several loans
                    (<Send>transfer).channel.drop(<Send>transfer)
                continue
            receive = <Receive>transfer
            if receive.arrival is not None:
                receive.arrival.discard()
            elif receive.mailbox is not None:
                mailbox = receive.mailbox
                mailbox.unpost(receive)
            if receive.exposed_to is not None:
                receive.exposed_to.link.recall(receive)
            self.transferred(receive, 0, 0)
        for side in self.live_sides():
            side.abandon(None)
        if self.activities:
            self.settle()

    def live_sides(self):
        return [side for side in list(self.sides.values()) if not side.over] if self.sides else []

    @property
    def over(self):
        """Whether the outcome is settled, though a link may yet hold a buffer."""
        return self.failed or not self.pending

    @property
    def kind(self):
        """The name of the method that made the call."""
        if self.tag[0] != ord("m"):
            return self.signature.partition(b"(")[0].decode("ascii", "replace")
        return "recv" if not self.signature else "sendrecv" if self.receives else "send"

    def held_signatures(self):
        """Who sent each message that this collective has yet to receive, and in what call."""
        cdef Arrival arrival
        return [(arrival.channel, arrival.signature) for arrival in self.mailbox.arrived or ()]

    def discard_held(self):
        self.mailbox.discard_all()

    def awaited(self, bint blocked_only=False):
        """The channels of unfinished transfers; None stands for any sender.

        With `blocked_only`, just those that cannot finish unless the peer takes a step in this call.
        """
        channels = {}
        for transfer in self.transfers():
            if type(transfer) is Send:
                needed = (<Send>transfer).state == OFFERED if blocked_only else (<Send>transfer).state < WRITTEN
                channel = (<Send>transfer).channel
            elif (<Receive>transfer).arrival is None:
                needed, channel = True, (<Receive>transfer).channel
            else:
                needed, channel = not blocked_only, (<Receive>transfer).arrival.channel
            if needed:
                channels[channel] = None
        for side in self.live_sides():
            channels.update(dict.fromkeys(side.awaited(blocked_only)))
        return list(channels)
