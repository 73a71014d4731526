"""The lower half of the link: signals in order over one or more rails, against credit.

A signal is a SEND from a slot, which always takes the first rail, or a WRITE on any. Each uses up a
receive at the peer, so each costs a credit, and the adapter never has to wait for a receive. Its
immediate value says what it is, returns credit, and has a serial number by which the peer puts the
signals of several rails back in order.

An adapter that only receives never notices that its peer has died. The socket over which the rails
were set up stays open to tell of that.
"""

import os

from cpython.ref cimport Py_INCREF
from libc.errno cimport EAGAIN, ECONNRESET, EINTR, errno
from libc.stdint cimport uintptr_t

from aiocoll_transports.engine.core cimport EXPECTS_NETWORK

from aiocoll_transports.errors import TransportError
from aiocoll_transports.rdma import rail as layout


cdef extern from "<sys/socket.h>" nogil:
    enum: MSG_DONTWAIT
    ssize_t recv(int fd, void* data, size_t length, int flags)


cdef enum:
    # The fields of an immediate value, from the lowest byte up: serial, credit, index, signal.
    BYTE = 0xFF
    SIGNALS_PER_POLL = 8

cdef Py_ssize_t RECEIVE_SLOTS = layout.RECEIVE_SLOTS, SEND_SLOTS = layout.SEND_SLOTS
cdef Py_ssize_t SLOT_SIZE = layout.SLOT_SIZE, SENT = layout.SENT, FIRST_WINDOW = layout.FIRST_WINDOW


cdef class Wire(HostedLink):
    def __init__(self, list rails not None, side):
        self.rails, self.side, self.raw.spin_awaits = rails, side, EXPECTS_NETWORK
        self.pool = rails[0].pool  # a frame may close the link, and is still read from its slot
        self.slots = <char*><uintptr_t>rails[0].slots.address
        self.unfinished = [[] for _ in rails]
        self.credit = RECEIVE_SLOTS
        self.early = {}
        self.side_bytes = bytearray()

    def start(self):
        self.reactor.loop.add_reader(self.side.fileno(), self._on_side_event)
        for rail in self.rails:
            rail.domain.loop = self.reactor.loop
            self.reactor.loop.add_reader(rail.fd, self._on_completion, rail)

    def close(self):
        if self.closed:
            return
        HostedLink.close(self)
        if self.reactor is not None:
            for fd in [self.side.fileno(), *[rail.fd for rail in self.rails]]:
                self.reactor.loop.remove_reader(fd)
        for rail in self.rails:
            rail.close()
        self.side.close()
        # The peer's farewell can overtake the completion of what it has used.
        for queue in self.unfinished:
            while queue:
                serial, work = queue.pop(0)
                self.on_finished(work, serial < self.signals_used)

    def disown(self):
        Py_INCREF(self)  # collecting the rails would destroy the parent's queues
        self.closed = True

    def _on_completion(self, rail):
        try:
            rail.take_event()
        except OSError as error:
            self.farewell = self.farewell or error.strerror
        self.signal()

    def _on_side_event(self):
        self.read_side()
        self.signal()

    # What the upper half provides

    cdef int on_signal(self, int signal, int index, const char* slot, size_t nbytes) except -1:
        raise NotImplementedError

    cdef int on_side_word(self, uint32_t word) except -1:
        raise NotImplementedError

    cdef int on_finished(self, object work, bint sent) except -1:
        """The adapter has let go of what `send_write` was given, or of a slot, whose `work` is None."""
        raise NotImplementedError

    cdef int on_window(self, int index) except -1:
        """The adapter has bound or invalidated a memory window."""
        raise NotImplementedError

    cdef int on_room(self, bint news) except -1:
        """Send what waits. Only with `news` from the adapter can there be more room than before."""
        raise NotImplementedError

    # Sending

    cdef bint can_signal(self, Py_ssize_t reserve) noexcept:
        """The last credit is kept for returning credit, so that two sides never wait for each other."""
        return self.credit > 1 + reserve and self.busy + reserve < SEND_SLOTS and not self.closed

    cdef char* next_slot(self) noexcept:
        return self.slots + (RECEIVE_SLOTS + self.slots_sent % SEND_SLOTS) * SLOT_SIZE

    cdef int send_slot(self, Signal signal, size_t nbytes) except -1:
        self.rails[0].send(<uintptr_t>self.next_slot(), nbytes, self.stamp(signal, 0, 0, None))
        self.slots_sent += 1
        return 0

    cdef int send_write(self, Signal signal, int index, int rail, tuple request, object work) except -1:
        """`request` has the arguments of `Rail.write`. If this raises, `work` is not taken."""
        try:
            self.rails[rail].write(*request, self.stamp(signal, index, rail, work))
        except BaseException:
            self.unfinished[rail].pop()
            raise
        return 0

    cdef uint32_t stamp(self, Signal signal, int index, int rail, object work) except? 0:
        """Book a signal, and give its immediate value."""
        cdef uint32_t immediate = self.signals_sent & BYTE | self.owed << 8 | index << 16 | <int>signal << 24
        (<list>self.unfinished[rail]).append((self.signals_sent, work))
        self.signals_sent += 1
        self.busy += 1
        self.credit -= 1
        self.owed = 0
        return immediate

    # Receiving

    cdef int read_side(self) except -1:
        cdef char data[256]
        cdef ssize_t count
        cdef int code
        if self.farewell is not None:
            return 0
        count = recv(self.side.fileno(), data, sizeof(data), MSG_DONTWAIT)
        code = errno if count < 0 else 0
        if count > 0:
            self.side_bytes += data[:count]
            while len(self.side_bytes) >= 4:
                self.on_side_word(int.from_bytes(self.side_bytes[:4], "little"))
                del self.side_bytes[:4]
        elif code == 0 or code == ECONNRESET:
            self.farewell = "its connection closed"
        elif code != EAGAIN and code != EINTR:
            self.farewell = f"its host stopped answering ({os.strerror(code)})"
        return self.attend()

    cdef int harvest(self) except -1:
        """Empty the completion queues. Returns whether they held anything."""
        cdef bint any_there = False
        cdef Py_ssize_t number, slot
        cdef uint32_t immediate
        for number, rail in enumerate(self.rails):
            for completion in rail.poll():
                any_there = True
                slot = completion.wr_id
                if completion.status:
                    self.farewell = self.farewell or layout.explain(completion.status)
                elif slot >= FIRST_WINDOW:
                    self.on_window(slot - FIRST_WINDOW)
                elif slot == SENT:
                    self.busy -= 1
                    self.on_finished((<list>self.unfinished[number]).pop(0)[1], True)
                else:
                    immediate = completion.imm_data & 0xFFFFFFFF
                    self.early[immediate & BYTE] = rail, slot, immediate, completion.byte_len
                    self.credit += immediate >> 8 & BYTE
                    self.signals_used += immediate >> 8 & BYTE
        if self.credit > RECEIVE_SLOTS:
            raise TransportError("more credit than it was given")
        return any_there

    cdef int deliver_next(self) except -1:
        """Returns whether the next signal was there."""
        cdef Py_ssize_t slot
        cdef uint32_t immediate
        cdef size_t nbytes
        arrival = self.early.pop(self.signals_heard & BYTE, None) if self.early else None
        if arrival is None:
            return False
        rail, slot, immediate, nbytes = arrival
        if immediate >> 24 != PLACED and immediate >> 24 != PUT and nbytes > <size_t>SLOT_SIZE:
            raise TransportError("more than a slot holds")
        self.signals_heard += 1
        self.on_signal(immediate >> 24, immediate >> 16 & BYTE, self.slots + slot * SLOT_SIZE, nbytes)
        if not self.closed:
            rail.receive(slot)
            self.owed += 1
        return True

    cdef int pump(self) except -1:
        cdef bint parting = self.farewell is not None  # then all that will ever come is in the queues now
        cdef bint progressed = self.harvest()
        cdef int delivered = 0
        while delivered < SIGNALS_PER_POLL and not self.closed and self.deliver_next():
            delivered += 1
            if self.has_work_due():
                break  # whoever is due may post the receive for the next frame, which saves a copy
        if parting and not delivered:
            self.stop_for(self.farewell)
        if self.closed:
            return True
        self.on_room(progressed)
        if 2 * self.owed >= RECEIVE_SLOTS and self.credit and self.busy < SEND_SLOTS:
            self.send_slot(CREDIT_ONLY, 1)
        return progressed or delivered > 0

    cdef int arm(self) except -1:
        if self.closed:
            return True
        for rail in self.rails:
            rail.arm()
        return not self.pump()
