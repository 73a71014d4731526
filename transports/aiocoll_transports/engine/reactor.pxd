cimport cython
from libc.stdint cimport int64_t, uint64_t

from aiocoll_transports.engine.core cimport engine_t, event_t, expectation, spinner_t


cdef class Reactor


cdef class EventOwner:
    cdef int on_event(self, event_t* event) except -1


cdef class Job:
    cdef Reactor reactor
    cdef Job next_job
    cdef bint queued

    cdef int run(self) except -1
    cdef int schedule(self) except -1
    cdef bint unschedule(self) noexcept


cdef class Waitable(EventOwner):
    cdef Py_ssize_t pending
    cdef Job waiter
    cdef Waitable parent

    cdef int adopt(self, Waitable child) except -1
    cdef int settle(self) except -1
    cdef int linger(self) except -1


cdef class Source:
    cdef readonly Reactor reactor
    cdef bint listed

    cdef int poll(self) except -1
    cdef bint expecting(self) noexcept
    cdef int arm(self) except -1


@cython.final
cdef class Reactor:
    cdef engine_t engine
    cdef readonly object loop
    cdef readonly bint forked
    cdef public int64_t slice_ns
    cdef dict paces
    cdef set residents
    cdef set wishes_for_thread
    cdef Py_ssize_t descriptor_users
    cdef Py_ssize_t gil_links
    cdef Py_ssize_t coroutines
    cdef bint is_lendable
    cdef bint is_lent
    cdef bint watches_links
    cdef Job first_job
    cdef Job last_job
    cdef list sources
    cdef spinner_t spinner
    cdef expectation expected
    cdef int64_t slice_end, overtime_end, next_timers
    cdef bint slice_is_new
    cdef bint awake
    cdef bint turn_is_queued
    cdef readonly bint driving
    cdef bint spun_in_vain
    cdef bint woke_task
    cdef bint task_stands_by  # it has only let the loop turn, and will drive again at once
    cdef unsigned long thread
    cdef object __weakref__

    cdef int lock(self) except -1
    cdef void release(self) noexcept
    cdef int unlock(self) except -1
    cdef int use_descriptors(self) except -1
    cdef int drop_descriptors(self) except -1
    cdef int dispatch(self) except -1
    cpdef catch_up(self)
    cdef bint on_own_loop(self) except -1
    cdef int wake(self) except -1
    cdef int attend(self, Source source) except -1
    cdef int signal(self) except -1
    cdef bint slice_is_over(self) noexcept
    cdef inline bint has_time(self, int64_t now, bint for_task) noexcept
    cdef int drive(self, Waitable goal) except -1
    cdef bint spin_until_event(self, int64_t duration_ns) except -1
    cpdef begin_loan(self)
    cdef bint needs_turn(self) noexcept
    cpdef end_loan(self)
    cdef int end_loan_quietly(self) except -1
    cdef void suspend_loan(self) noexcept
    cdef int drive_as_borrower(self, Waitable goal) except -1
    cpdef bint wait(self, uint64_t calls_retired, double seconds) except -1
    cdef bint needs_python(self) noexcept
    cdef int _suit_thread(self) except -1
    cdef int _begin_slice(self) except -1
    cdef int _queue_turn(self) except -1
    cdef int _round(self) except -1
    cdef bint _timers_are_due(self) noexcept
    cdef int _give_timers(self) except -1
    cdef int _sleep(self) except -1
    cpdef _turn(self)
