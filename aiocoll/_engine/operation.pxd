from aiocoll._engine.group cimport Group, Strand
from aiocoll_transports.devices.span cimport Reducer, Span
from aiocoll_transports.protocol.matching.ledger cimport Ledger
from aiocoll_transports.protocol.matching.call cimport Call
from aiocoll_transports.reactor cimport Job

cimport cython


@cython.final
cdef class Plan:
    cdef bytes signature
    cdef object body
    cdef tuple args
    cdef Reducer reducer
    cdef object result
    cdef object discard
    cdef Plan routine


@cython.final
cdef class Operation(Job):
    cdef Call call
    cdef Strand main
    cdef Plan routine
    cdef object result
    cdef object error
    cdef object discard
    cdef list waiters
    cdef bint finished
    cdef bint seen_done
    cdef bint heeded
    cdef bint yielded
    cdef object __weakref__

    cdef object advance(self)
    cdef object wait(self)
    cdef int interrupt(self, error) except -1
    cdef int give_up_result(self, error) except -1


@cython.final
cdef class Starter:
    cdef Ledger scope
    cdef Group everyone
    cdef dict precedents
    cdef list owed

    cdef bint is_ready(self) except -1
    cdef Operation launch(self, bytes tag, timeout, Plan plan, Span first, Span second, result)
