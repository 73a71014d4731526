cimport cython
from libc.stdint cimport uint32_t

from aiocoll_transports.engine.core cimport ending_t, header_t, link_t, transfer_t
from aiocoll_transports.engine.reactor cimport Reactor


cdef class Link:
    cdef link_t* raw
    cdef readonly Reactor reactor
    cdef readonly bint closed
    cdef public str transport
    cdef object channel
    cdef object reason
    cdef bint has_descriptors
    cdef object __weakref__

    cdef int prepare(self, Reactor reactor, object channel) except -1
    cdef int check_started(self) except -1
    cdef int stop_for(self, object reason) except -1
    cpdef end(self, object reason)


cdef object explain(ending_t ending)


@cython.final
cdef class Loan:
    cdef transfer_t* transfer
    cdef Py_ssize_t count


cdef class HostedLink(Link):
    cdef link_t storage
    cdef dict loans

    cdef int has_room(self, size_t nbytes, bint urgent) except -1
    cdef int can_send(self, const header_t* head, const transfer_t* send) except -1
    cdef int write(self, const header_t* head, const char* payload, object loan) except -1
    cdef uint32_t expose(self, uint32_t message, char* memory, size_t nbytes, object loan) except? 0
    cdef int pump(self) except -1
    cdef int arm(self) except -1

    cdef int attend(self) except -1
    cdef int signal(self) except -1
    cdef int begin(self, const header_t* header, const char* envelope) except -1
    cdef int absorb(self, const char* payload, size_t nbytes) except -1
    cdef int finish(self) except -1
    cdef int hand_over(self, const header_t* header, const char* envelope, const char* payload) except -1
    cdef bint has_work_due(self) noexcept
    cpdef resume(self)
    cpdef give_back(self, object loan, bint sent=*)
    cdef object lend(self, transfer_t* transfer)
    cdef transfer_t* take_back(self, object loan) except NULL


cdef int check_header(const header_t* header) except -1
