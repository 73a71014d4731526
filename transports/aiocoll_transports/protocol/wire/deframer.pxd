from posix.uio cimport iovec

from aiocoll_transports.protocol.wire.link cimport Link, Sink


cdef class Deframer:
    cdef bytearray storage
    cdef size_t start
    cdef size_t end
    cdef size_t remaining
    cdef bint in_frame
    cdef size_t direct

    cdef int parse(self, Link link) except -1
    cdef int spaces(self, Sink sink, iovec* spaces) except -1
    cdef int filled(self, Sink sink, size_t nbytes) except -1
