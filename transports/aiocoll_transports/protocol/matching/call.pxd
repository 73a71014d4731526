from libc.stdint cimport int64_t, uint32_t, uint64_t

from aiocoll_transports.devices.kernels cimport Kernel
from aiocoll_transports.devices.span cimport Span
from aiocoll_transports.protocol.wire.channel cimport Channel, Party, Receiver, Send, Transfer
from aiocoll_transports.reactor cimport Reactor


cdef class Arrival
cdef class Call
cdef class Mailbox
cdef class Receive


cdef enum:
    # In a `send`'s offer, in place of a strand: the bytes are on a GPU, so a grant cannot have them.
    FETCH_ONLY = 1
    # The second byte of a side call's tag, by where its messages go.
    TO_SERVER = 60   # "<"
    TO_FETCHER = 62  # ">"


cdef class Tally:
    cdef readonly uint64_t calls
    cdef readonly uint64_t failures
    cdef readonly uint64_t bytes_sent
    cdef readonly uint64_t bytes_received


cdef class Roster:
    cdef readonly Reactor reactor
    cdef readonly uint64_t context
    cdef public list channels
    cdef readonly dict departed
    cdef readonly dict mailboxes
    cdef readonly dict peer_tallies

    cdef Mailbox mailbox(self, bytes tag)


cdef class Receive(Transfer):
    cdef Mailbox mailbox
    cdef Receive previous_posted, next_posted
    cdef Arrival arrival
    cdef Kernel kernel
    cdef Span operand
    cdef bint incoming_first
    cdef bytes signature
    cdef object allocate
    cdef Channel exposed_to
    cdef readonly bint claimed
    cdef object before_put_back

    cdef int store(self, size_t offset, const char* payload, size_t nbytes) except -1


cdef class Arrival(Receiver):
    cdef uint32_t strand
    cdef uint64_t serial
    cdef bytes signature
    cdef bytearray stash
    cdef Mailbox mailbox
    cdef Receive receive
    cdef bint complete
    cdef bint fetch_only

    cdef int bind(self, Receive receive) except -1
    cdef int discard(self) except -1
    cdef int unqueue(self) except -1
    cdef int put_back(self, Receive receive) except -1


cdef class Mailbox:
    cdef Roster roster
    cdef bytes tag
    cdef bint shared
    cdef Receive first_posted, last_posted
    cdef list arrived

    cdef bint match(self, Arrival arrival) except -1
    cdef int hold(self, Arrival arrival) except -1
    cdef int post(self, Receive receive) except -1
    cdef int unpost(self, Receive receive) except -1
    cdef int vacate(self) except -1
    cpdef discard_all(self)


cdef class Call(Party):
    cdef Roster roster
    cdef Mailbox mailbox
    cdef readonly bint started
    cdef readonly bint failed
    cdef public object failure
    cdef public object timeout
    cdef public object watch
    cdef public dict probed
    cdef public list early_notes
    cdef readonly bint receives
    cdef readonly int64_t started_ns
    cdef uint64_t bytes_sent, bytes_received
    cdef object error
    cdef Transfer last_transfer
    cdef Receive receipt
    cdef Py_ssize_t activities
    cdef uint32_t strand
    # Answers a request for one of this call's offers: `serve(offer, request)`.
    cdef object serve
    # The side calls, by the offer or receive that each stands in for; and of a side call, the one that owns it.
    cdef dict sides
    cdef Call principal
    # Of a side call that serves, the peer's request.
    cdef Arrival request

    cdef Send send(self, Channel channel, Span span)
    cdef Receive receive(self, Channel channel, Span span)
    cdef int post(self, Receive receive) except -1
    cdef bint accepts(self, Receive receive, Arrival arrival) except -1
    cdef int withdrawn(self, Channel channel) except -1
    cdef int waits_on(self, Channel channel) except -1
    cdef void begin(self, Transfer transfer) noexcept
    cdef list transfers(self)
    cdef int count(self, Channel channel, size_t sent, size_t received) except -1
    cdef int leave(self) except -1
    cdef int put_back(self) except -1
    cpdef abandon(self, error)


cdef Call new_call(Roster roster, bytes tag, uint64_t sequence, bint collective)
