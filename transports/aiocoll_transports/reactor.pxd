from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cdef inline int64_t now_ns() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * 1_000_000_000 + now.tv_nsec


cdef class Reactor


cdef class Job:
    cdef Reactor reactor
    cdef Job next_job
    cdef bint queued

    cdef int run(self) except -1
    cdef int schedule(self) except -1


cdef class Waitable:
    cdef Py_ssize_t pending
    cdef Job waiter
    cdef Waitable parent

    cdef int adopt(self, Waitable child) except -1
    cdef int settle(self) except -1
    cdef int linger(self) except -1


cdef class Source:
    cdef readonly Reactor reactor
    cdef readonly bint closed
    cdef bint listed
    cdef bint heavy  # its last data was part of a bulk transfer

    cdef int poll(self) except -1
    cdef bint expecting(self) noexcept
    cdef int arm(self) except -1
    cdef void disarm(self) noexcept


cdef class Reactor:
    cdef readonly object loop
    cdef public int64_t slice_ns  # negative: as suits the pace
    cdef public int64_t spin_ns
    cdef readonly bint shares_loop
    cdef readonly bint crowded
    cdef readonly bint rationed
    cdef dict paces
    cdef Job first_job
    cdef Job last_job
    cdef list sources
    cdef list unfinished
    cdef Waitable latest
    cdef int64_t slice_end
    cdef int yields
    cdef int64_t next_yield
    cdef bint slice_is_new
    cdef bint awake
    cdef bint driving
    cdef bint spun_in_vain
    cdef bint woke_task
    cdef unsigned long thread
    cdef object __weakref__

    cdef bint on_own_loop(self) except -1
    cdef int wake(self) except -1
    cdef int attend(self, Source source) except -1
    cdef int signal(self, Source source) except -1
    cdef int track(self, Waitable work) except -1
    cdef int untrack(self, Waitable work) except -1
    cdef bint slice_is_over(self) noexcept
    cdef int drive(self, Waitable goal) except -1
    cdef bint _spin_on(self, int64_t now, int64_t idle_ns) noexcept
    cdef int _begin_slice(self) except -1
    cdef int _round(self) except -1
    cdef bint _expecting(self) noexcept
    cdef int _sleep(self) except -1
    cpdef _turn(self)
