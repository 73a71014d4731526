cimport cython
from cpython.pythread cimport PyThread_type_lock


@cython.final
cdef class Baton:
    cdef PyThread_type_lock lock
    cdef readonly bint is_held
    cdef readonly object deferred

    cdef bint try_to_take(self) noexcept
    cpdef lay_down(self)
