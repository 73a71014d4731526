"""The right to touch a portal's loop.

`threading.Lock` takes a good part of a small call to parse its arguments.
"""

from collections import deque

cimport cython
from cpython.pythread cimport PyThread_allocate_lock, PyThread_free_lock, PyThread_release_lock


cdef extern from "pythread.h" nogil:
    enum: PY_LOCK_ACQUIRED
    int PyThread_acquire_lock_timed(PyThread_type_lock lock, long long microseconds, int is_interruptible)


@cython.final
cdef class Baton:
    """Whoever takes it must first do what others have `deferred`."""

    def __cinit__(self):
        self.lock, self.deferred = PyThread_allocate_lock(), deque()
        if self.lock == NULL:
            raise MemoryError

    def __dealloc__(self):
        if self.lock != NULL:
            PyThread_free_lock(self.lock)

    cdef bint try_to_take(self) noexcept:
        if PyThread_acquire_lock_timed(self.lock, 0, False) != PY_LOCK_ACQUIRED:
            return False
        self.is_held = True
        return True

    def take(self, double seconds=-1):
        """Returns whether it was had within that time. By default there is no limit."""
        cdef int outcome
        if self.try_to_take():
            return True
        with nogil:
            outcome = PyThread_acquire_lock_timed(
                self.lock, -1 if seconds < 0 else <long long>(seconds * 1e6), False
            )
        if outcome == PY_LOCK_ACQUIRED:
            self.is_held = True
        return outcome == PY_LOCK_ACQUIRED

    cpdef lay_down(self):
        self.is_held = False
        PyThread_release_lock(self.lock)
