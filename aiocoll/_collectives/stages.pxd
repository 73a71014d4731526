from libc.stdint cimport int64_t

from aiocoll._engine.group cimport Group
from aiocoll._engine.plans cimport Invocation, Sized
from aiocoll_transports.devices.span cimport Span

cimport cython


cdef class Heads


cdef class StagedCall:
    cdef bytes signature

    cdef Invocation invoke(self, tuple args)


@cython.final
cdef class HeadStage:
    cdef Heads spare
    cdef Sized stage
    cdef Py_ssize_t sent, received, words, room

    cdef Heads new(self, tuple lengths, bytes payload=*)


@cython.final
@cython.no_gc
cdef class Heads:
    cdef HeadStage owner
    cdef Span outgoing, incoming

    cdef object exchange(self, Group group)
    cdef void recycle(self) noexcept
    cdef tuple lengths(self, int64_t limit, str unit)
    cdef list payloads(self)
    cdef int64_t* head(self, Py_ssize_t rank) noexcept


@cython.final
cdef class PieceStages:
    cdef object executor, choose, body
    cdef dict plans, by_counts

    cdef object run(self, Group group, Span src, Span dst, tuple counts)


cpdef int64_t check_length(int64_t length, int64_t limit, str unit) except -1
cdef StagedCall staged_call(planner, tuple key)
