cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from aiocoll_transports.devices.span cimport Pool
from aiocoll_transports.engine.core cimport envelope_t, lane_t
from aiocoll_transports.protocol.matching.call cimport Call, CallOwner, Tally
from aiocoll_transports.protocol.wire.channel cimport Channel, ChannelOwner


cdef struct Record:
    PyObject* tag
    PyObject* signature
    PyObject* failure
    uint64_t sequence
    bint receives


@cython.final
cdef class History:
    cdef Record* records
    cdef size_t count  # of all that have been added

    cdef int add(self, Call call) except -1
    cdef Call find(self, bytes tag, uint64_t sequence)
    cdef list last(self, size_t most)
    cdef Call call(self, size_t index)


cdef class Ledger(CallOwner):
    cdef ChannelOwner router
    cdef public Pool pool
    cdef public list channels
    cdef dict rank_by_channel
    cdef public object broken
    cdef public object unplaced
    cdef public dict early_notes
    cdef public uint64_t collectives_made
    cdef History history
    cdef readonly dict tallies
    cdef Tally last_tally
    cdef bytes last_tallied  # the signature that led to it
    cdef public bint keeps_history
    cdef public object tracer
    cdef public int trace_number
    cdef public bytearray traced
    cdef bytes traced_tag, traced_signature, line_ending
    cdef Py_ssize_t calls_to_next_sweep

    cpdef greet(self, Call call)
    cpdef sweep_due(self)
    cpdef renumber(self, bytes tag, epoch, sequence)
    cpdef late_offer(self, Channel channel, number, bytes tag, sequence)
    cpdef bint has_lost(self, Channel channel) except -1

    cdef Call new_call(self, bytes tag, bytes signature)
    cdef bint enter_call(self, Call call, envelope_t* envelope) noexcept
    cdef bint must_greet(self, Call call) noexcept
    cdef int count_call(self, Call call) except -1
    cdef Tally tally_for(self, str kind)
    cdef lane_t* locked_lane(self, bytes tag, bint makes) except? NULL
    cdef int account(self, Call call) except -1
    cdef int trace(self, Call call, long long end) except -1


cpdef decode_tag(bytes tag)
cpdef bytes encode_tag(bytes space, tag)
