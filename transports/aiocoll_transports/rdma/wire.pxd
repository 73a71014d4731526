from libc.stdint cimport uint32_t, uint64_t

from aiocoll_transports.protocol.wire.link cimport HostedLink


cdef enum Signal:
    FRAME       # a slot with a frame's head and as much of its payload as fits
    MORE        # a slot with more of that payload
    PLACED      # a DATA frame's payload, written to the target with the signal's index
    PUT         # bytes written to a window
    RELEASED    # a slot with the number of a place to which the sender will write no more
    CREDIT_ONLY


cdef class Wire(HostedLink):
    cdef readonly list rails
    cdef object side
    cdef object pool
    cdef char* slots
    cdef list unfinished
    cdef Py_ssize_t busy
    cdef Py_ssize_t credit
    cdef Py_ssize_t owed
    cdef uint64_t signals_sent
    cdef uint64_t signals_heard
    cdef uint64_t signals_used
    cdef uint64_t slots_sent
    cdef dict early
    cdef str farewell
    cdef bytearray side_bytes

    cdef bint can_signal(self, Py_ssize_t reserve) noexcept
    cdef char* next_slot(self) noexcept
    cdef int send_slot(self, Signal signal, size_t nbytes) except -1
    cdef int send_write(self, Signal signal, int index, int rail, tuple request, object work) except -1
    cdef uint32_t stamp(self, Signal signal, int index, int rail, object work) except? 0
    cdef int read_side(self) except -1
    cdef int harvest(self) except -1
    cdef int deliver_next(self) except -1

    cdef int on_signal(self, int signal, int index, const char* slot, size_t nbytes) except -1
    cdef int on_side_word(self, uint32_t word) except -1
    cdef int on_finished(self, object work, bint sent) except -1
    cdef int on_window(self, int index) except -1
    cdef int on_room(self, bint news) except -1
