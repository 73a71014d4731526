cimport numpy as cnp

from aiocoll._engine.recording cimport Routine
from aiocoll_transports.devices.span cimport Reducer
from aiocoll_transports.engine.core cimport envelope_t
from aiocoll_transports.protocol.matching.call cimport Tally


cdef class Plan:
    cdef bytes signature
    cdef object body
    cdef Reducer reducer
    cdef object fit
    cdef object variant
    cdef object message_type
    cdef bint is_recordable
    # For other lengths. The signature is `before`, the lengths, and `after`.
    cdef bytes before, after
    cdef Py_ssize_t least, most
    cdef Py_ssize_t scales_to
    cdef Routine model
    cdef cnp.dtype dtype


cdef class Sized:
    cdef Plan plan
    cdef bytes signature
    cdef envelope_t* envelope
    cdef envelope_t* expected
    cdef tuple args
    cdef object result_shape
    cdef Routine schedule
    cdef Tally tally


cdef class Invocation:
    cdef bytes signature
    cdef bytes expects
    cdef bint receives
    cdef object body
    cdef tuple args
    cdef Reducer reducer
    cdef object result
    cdef object discard
    cdef Plan plan
    cdef list arrays
    cdef Sized sized
