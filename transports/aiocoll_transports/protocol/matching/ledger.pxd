from libc.stdint cimport uint8_t, uint64_t

from aiocoll_transports.protocol.matching.call cimport Call, Roster, Tally


cdef class Lane:
    cdef readonly bytes tag
    cdef public uint64_t next_sequence
    cdef public dict calls


cdef class Ledger(Roster):
    cdef public uint8_t epoch
    cdef public bint closed
    cdef public object broken
    cdef public object unplaced
    cdef public uint64_t collectives_made
    cdef readonly dict lanes
    cdef readonly dict messages
    cdef list history
    cdef readonly dict tallies
    cdef public bint keeps_history
    cdef public object tracer
    cdef public int trace_number
    cdef public bytearray traced
    cdef bytes traced_tag, traced_signature, line_ending
    cdef bytes tallied_signature
    cdef Tally tally
    cdef Lane default_lane
    cdef Py_ssize_t oldest
    cdef Py_ssize_t tagged_calls

    cdef Lane _lane(self, bytes tag)
    cdef Call _early_call(self, Lane lane, uint64_t sequence)
    cdef Call _open(self, bytes tag, bytes signature)
    cdef int _retire(self, Call call) except -1
    cdef int account(self, Call call) except -1
    cdef int trace(self, Call call, long long end) except -1
    cdef int record(self, Call call) except -1


cpdef bytes encode_tag(bytes space, tag)
