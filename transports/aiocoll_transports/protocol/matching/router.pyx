"""One endpoint's contexts, and what becomes of the messages that the engine could not route: its strays."""

from libc.stdint cimport int64_t

from aiocoll_transports.engine.core cimport *
from aiocoll_transports.engine.reactor cimport Reactor
from aiocoll_transports.protocol.matching.call cimport Call, tag_of
from aiocoll_transports.protocol.matching.ledger cimport Ledger
from aiocoll_transports.protocol.wire.channel cimport Channel, ChannelOwner


cdef class Router(ChannelOwner):
    cdef readonly dict comms
    cdef public object on_allowance_spent

    def __init__(self, Reactor reactor not None, member, max_unmatched):
        self.reactor, self.member, self.comms, self.channels_in_use = reactor, member, {}, []
        self.raw.engine, self.raw.owner, self.raw.allowance = &reactor.engine, <void*>self, -1
        self.raw.max_unmatched = max_unmatched
        reactor.residents.add(self)

    @property
    def max_unmatched(self):
        return self.raw.max_unmatched

    @property
    def in_flight(self):
        return self.raw.in_flight

    @in_flight.setter
    def in_flight(self, size_t nbytes):
        self.reactor.lock()
        self.raw.in_flight = nbytes
        self.reactor.release()

    cpdef comm_for(self, context):
        """Where frames for `context` go; None if it has been closed."""
        raise NotImplementedError

    cpdef refuse_offer(self, Channel channel, number, bint is_excess):
        """For a closed context, or past `max_unmatched`."""
        raise NotImplementedError

    cpdef count_question(self, Channel channel):
        raise NotImplementedError

    def add_comm(self, Ledger ledger not None):
        self.comms[ledger.context] = ledger
        self.reactor.lock()
        table_add(&self.raw.ledgers, &ledger.raw.in_router, ledger.context)
        self.reactor.release()

    def remove_comm(self, Ledger ledger not None):
        if self.comms.pop(ledger.context, None) is not None:
            ledger.close()
            self.reactor.lock()
            table_remove(&self.raw.ledgers, &ledger.raw.in_router)
            self.reactor.release()

    def leave_engine(self):
        """Close every channel and context.

        The engine then knows nothing of this endpoint but its failing calls.
        """
        self.is_cut = True
        for channel in self.channels_in_use:
            channel.close()
        for ledger in list(self.comms.values()):
            self.remove_comm(ledger)
        self.reactor.lock()
        engine_withdraw(self.raw.engine, &self.raw.spent)
        self.reactor.release()
        self.reactor.residents.discard(self)

    def sender_of(self, Channel channel not None, uint32_t number):
        """The call whose message `number` is under way, or None."""
        cdef channel_t* raw = channel.raw()
        self.reactor.lock()
        cdef transfer_t* send = channel_find_send(raw, number)
        cdef void* owner = NULL if send == NULL else send.call.owner
        self.reactor.release()
        return None if owner == NULL else <Call>owner

    def offer_of(self, Channel channel not None, uint32_t number):
        """The address and length of an offer that has not been granted, or None.

        An indirect one has address 0.
        """
        cdef channel_t* raw = channel.raw()
        cdef size_t address = 0, size = 0
        self.reactor.lock()
        cdef transfer_t* send = channel_find_send(raw, number)
        cdef bint is_offered = send != NULL and send.state == SEND_OFFERED
        if is_offered:
            address, size = <size_t>channel_expose_offer(send), send.size
        self.reactor.release()
        return (address, size) if is_offered else None

    def settle_offer(self, Channel channel not None, uint32_t number):
        """The peer has fetched its bytes."""
        cdef channel_t* raw = channel.raw()
        self.reactor.lock()
        cdef transfer_t* send = channel_find_send(raw, number)
        if send != NULL and send.state == SEND_OFFERED:
            channel_settle_offer(send)
        self.reactor.unlock()

    # Injected faults

    def gate(self, bint is_shut, int64_t allowance):
        """Hold back all frames to others, or after `allowance` more bytes of payload, unless it is -1.

        Returns what was left of the last allowance. When one is spent, `on_allowance_spent()` is called.
        """
        self.reactor.lock()
        cdef int64_t left = self.raw.allowance
        self.raw.is_shut, self.raw.allowance = is_shut, allowance
        engine_withdraw(self.raw.engine, &self.raw.spent)
        self.reactor.release()
        return left

    cdef int on_event(self, event_t* event) except -1:
        self.on_allowance_spent()
        return 0

    cdef int on_stray(self, Channel channel, arrival_t* stray) except -1:
        cdef Ledger ledger
        cdef admission verdict = TOO_LATE
        cdef uint64_t place
        self.reactor.lock()
        cdef arrival_t seen = stray[0]
        self.reactor.release()
        cdef bint must_answer = seen.awaits_grant and not seen.is_withdrawn
        try:
            tag, ledger = tag_of(seen.envelope), self.comm_for(seen.envelope.context)
            if ledger is None or ledger.closed or ledger.has_lost(channel):
                ledger = sequence = None
            else:
                sequence = 0 if tag[0] == TAG_OF_MESSAGE else ledger.renumber(tag, seen.epoch, seen.sequence)
            if sequence is not None:
                place = sequence
                self.reactor.lock()
                verdict = stray_admit(stray, &ledger.raw, place)
                self.reactor.unlock()
        finally:
            if verdict != ADMITTED:
                self.reactor.lock()
                stray_discard(stray)
                self.reactor.unlock()
        if verdict == ADMITTED or not must_answer or verdict == NO_MEMORY:
            return 0
        self.count_question(channel)
        if ledger is None or verdict == TOO_MANY:
            self.refuse_offer(channel, seen.number, verdict == TOO_MANY)
        elif sequence is not None:
            ledger.late_offer(channel, seen.number, tag, sequence)
        return 0
