cimport cython
cimport numpy as cnp

from aiocoll._engine.recording cimport Routine
from aiocoll_transports.devices.span cimport Reducer
from aiocoll_transports.engine.core cimport envelope_t, step_t
from aiocoll_transports.protocol.matching.call cimport Tally


@cython.final
cdef class Plan:
    cdef bytes signature
    cdef object body
    cdef Reducer reducer
    cdef object fit
    cdef object variant
    cdef object message_type
    cdef bint is_recordable
    cdef Tally tally
    # For other lengths. The signature is `before`, the lengths, and `after`.
    cdef bytes before, after
    cdef Py_ssize_t least, most
    cdef Py_ssize_t scales_to
    cdef Routine model
    cdef cnp.dtype dtype

    cdef inline bint scales(self, size_t nbytes) noexcept:
        return self.model is not None and 0 < nbytes <= <size_t>self.scales_to


@cython.final
cdef class Sized:
    cdef Plan plan
    cdef bytes signature
    cdef envelope_t* envelope
    cdef envelope_t* expected
    cdef tuple args
    cdef object result_shape
    cdef Routine schedule
    cdef size_t scale  # see `operands_t`


@cython.final
cdef class Invocation:
    cdef const step_t* step  # if not null, the whole call, which needs `step_memory` to be kept
    cdef object step_memory
    cdef bytes signature
    cdef bytes expects
    cdef bint receives
    cdef object body
    cdef tuple args
    cdef Reducer reducer
    cdef object result
    cdef object discard
    cdef object survey
    cdef Plan plan
    cdef list arrays
    cdef Sized sized


@cython.final
cdef class Unmade:
    cdef readonly object make


cdef bytes encoded(str text)
