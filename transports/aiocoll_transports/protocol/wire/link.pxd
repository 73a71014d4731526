from libc.stdint cimport uint32_t

from aiocoll_transports.protocol.wire.frames cimport Header
from aiocoll_transports.reactor cimport Job, Source


cdef class Sink(Job):
    cdef readonly Py_ssize_t expected

    cdef int begin(self, const Header* header, const char* envelope) except -1
    cdef char* landing(self) noexcept
    cdef int landed(self, size_t nbytes) except -1
    cdef int absorb(self, const char* payload, size_t nbytes) except -1
    cdef int finish(self) except -1
    cdef int returned(self, object loan, bint sent) except -1
    cdef int ended(self, str reason) except -1
    cdef int failed(self, object error) except -1


cdef class Link(Source):
    cdef Sink sink
    cdef public str transport
    cdef public size_t frame_size
    cdef public size_t window
    cdef size_t stretch
    cdef size_t placed_frame_size
    cdef object __weakref__

    cdef int open(self, Sink sink) except -1
    cdef int check_started(self) except -1
    cdef int has_room(self, size_t nbytes, bint urgent) except -1
    cdef int write(self, const Header* head, const char* payload, object loan) except -1
    cdef uint32_t expose(self, uint32_t message, char* memory, size_t nbytes, object loan) except? 0
    cdef int pump(self) except -1
    cdef int hand_over(self, const Header* header, const char* envelope, const char* payload) except -1
    cdef int broke(self, object error) except -1
    cdef int fail(self, object error) except -1
    cpdef recall(self, object loan)
    cpdef end(self, str reason)


cdef int check_header(const Header* header) except -1
