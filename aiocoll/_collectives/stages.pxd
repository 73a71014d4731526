from libc.stdint cimport int64_t

from aiocoll._engine.plans cimport Sized
from aiocoll_transports.devices.span cimport Span

cimport cython


cdef class Heads


@cython.final
cdef class HeadStage:
    cdef Sized stage
    cdef Py_ssize_t sent, received, words, room

    cdef Heads new(self, tuple lengths, bytes payload=*)


@cython.final
@cython.no_gc
cdef class Heads:
    cdef HeadStage owner
    cdef Span outgoing, incoming

    cdef object exchange(self, group)
    cdef tuple lengths(self, int64_t limit, str unit)
    cdef list payloads(self)
    cdef int64_t* head(self, Py_ssize_t rank) noexcept


@cython.final
cdef class PieceStages:
    cdef object executor, choose, body
    cdef dict plans, by_counts

    cdef object run(self, group, Span src, Span dst, tuple counts)


cpdef int64_t check_length(int64_t length, int64_t limit, str unit) except -1
