from aiocoll._engine.group cimport Strand
from aiocoll_transports.engine.reactor cimport Job
from aiocoll_transports.protocol.matching.call cimport Call

cimport cython


@cython.final
cdef class Operation(Job):
    cdef Call call
    cdef Strand main
    # What the engine uses while the call runs
    cdef object schedule_kept, first, second, custody
    cdef bint has_tensors  # that nothing keeps from being resized yet
    cdef object invocation  # until its plan has been cached
    cdef object result
    cdef object error
    cdef object discard
    cdef object message_type
    cdef object on_done
    cdef list waiters
    cdef bint finished
    cdef bint seen_done
    cdef bint heeded
    cdef bint yielded
    cdef object __weakref__

    cdef object advance(self)
    cdef object take_result(self)
    cdef object wait(self)
    cdef int interrupt(self, error) except -1
    cdef int give_up_result(self, error) except -1
    cdef bint finish_quietly(self) except -1


cdef object new_named(kind, tuple fields)
