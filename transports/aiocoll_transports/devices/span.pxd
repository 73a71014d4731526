cimport numpy as cnp

from aiocoll_transports.devices.kernels cimport Kernel
from aiocoll_transports.engine.core cimport pool_t


cdef class Span:
    cdef char* data
    cdef Py_ssize_t count
    cdef readonly Py_ssize_t itemsize
    cdef readonly Py_ssize_t nbytes
    cdef readonly cnp.dtype dtype
    cdef readonly bint writable
    cdef object owner

    cdef Span part(self, Py_ssize_t start, Py_ssize_t stop)
    cdef Span over(self, object owner, char* data, Py_ssize_t count)
    cdef bint overlaps(self, Span other) noexcept
    cpdef list segments(self, Py_ssize_t max_bytes)


cdef Span span_of(cnp.ndarray array)


cdef class Reducer:
    cdef Kernel kernel
    cdef object function

    cdef int apply(self, Span out, Span a, Span b) except -1


cdef class Pool:
    cdef pool_t raw
    cdef cnp.ndarray arena

    cpdef Span take(self, Span like, Py_ssize_t count)
