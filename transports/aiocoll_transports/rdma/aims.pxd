cimport cython
from libc.stdint cimport uint32_t

from aiocoll_transports.engine.core cimport transfer_t


@cython.final
cdef class Aim:
    cdef uint32_t place, message
    cdef int rail
    cdef object domain, address, key
    cdef size_t missing
    cdef object source
    cdef bint is_refused

    cdef int find_source(self, const transfer_t* send, size_t nbytes) except -1
    cdef int drop_source(self) except -1


cdef object extent_around(domain, const transfer_t* transfer, size_t address, size_t nbytes)
cdef int register_early(domain, const transfer_t* send) except -1
