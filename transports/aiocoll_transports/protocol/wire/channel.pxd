from libc.stdint cimport uint8_t, uint32_t, uint64_t

from aiocoll_transports.devices.span cimport Span
from aiocoll_transports.protocol.wire.frames cimport Header
from aiocoll_transports.protocol.wire.link cimport Link, Sink
from aiocoll_transports.reactor cimport Reactor, Waitable


cdef class Channel
cdef class Transfer
cdef class Receiver


cdef class Party(Waitable):
    cdef readonly uint64_t context
    cdef readonly bytes tag
    cdef public uint64_t sequence
    cdef public uint8_t epoch
    cdef readonly bytes signature

    cdef int transferred(self, Transfer transfer, size_t sent, size_t received) except -1
    cdef int stranded(self, Channel channel) except -1


cdef class Transfer(Waitable):
    cdef Party party
    cdef Channel channel
    cdef Transfer earlier, later
    cdef Span span
    cdef uint32_t strand


cdef enum SendState:
    QUEUED
    OFFERED
    STREAMING
    WRITTEN
    DROPPED


cdef class Send(Transfer):
    cdef SendState state
    cdef uint32_t number
    cdef size_t written
    cdef int loans
    cdef list stretches
    cdef size_t granted


cdef class Receiver:
    cdef Channel channel
    cdef uint32_t number
    cdef size_t size
    cdef size_t received
    cdef size_t cost
    cdef bint awaits_grant
    cdef bint grant_queued
    cdef size_t granted

    cdef char* landing(self) noexcept
    cdef uint32_t expose(self, size_t nbytes) except? 0
    cdef int absorb(self, const char* payload, size_t nbytes) except -1
    cdef int progressed(self) except -1
    cdef int withdrawn(self) except -1


cdef class Router:
    cdef readonly Reactor reactor
    cdef public object gate

    cdef Receiver new_receiver(self)
    cdef int route(self, Receiver receiver, const Header* header, const char* envelope) except -1


cdef class Channel(Sink):
    cdef readonly object member
    cdef readonly Link link
    cdef readonly bint wanted
    cdef readonly bint closed
    cdef public Py_ssize_t unmatched
    cdef readonly size_t credit
    cdef readonly size_t owed
    cdef size_t charged
    cdef Router router
    cdef object urgent
    cdef object fresh
    cdef object streaming
    cdef readonly Py_ssize_t backlog
    cdef bint stream_next
    cdef dict sending
    cdef dict receiving
    cdef uint32_t last_number
    cdef uint8_t frame_kind
    cdef Receiver frame_receiver
    cdef bytes frame_note

    cpdef want(self)
    cdef int expect(self) except -1
    cdef int submit(self, Send send) except -1
    cdef int drop(self, Send send) except -1
    cdef int grant(self, Receiver receiver) except -1
    cdef int forget(self, Receiver receiver) except -1
    cdef int refund(self, Receiver receiver) except -1
    cdef int _queue_urgent(self, uint8_t kind, uint32_t number, bytes payload) except -1
    cdef int _write_urgent(self) except -1
    cdef Py_ssize_t _write_next(self, object queue) except -2
    cdef Py_ssize_t _write_part(self, Send send) except -2
    cdef int _write(self, Header* header, const char* payload, Send loan) except -1
    cdef int _conclude(self, Send send) except -1
    cdef int _grant_ahead(self, Receiver receiver) except -1
    cdef int _grant_stretch(self, Header* header) except -1
    cdef int _take_grant(self, Send send, const Header* header) except -1
    cdef int _begin_message(self, const Header* header, const char* envelope) except -1
