from cpython.ref cimport PyObject

from aiocoll._engine.executor cimport Executor
from aiocoll._engine.method cimport Method
from aiocoll._engine.operation cimport Operation


cdef class Entry(Method):
    cdef bytes space, default_tag
    cdef bint sees_flat

    cdef Entry flattening(self)
    cdef Operation start_cached(
        self, Executor executor, PyObject* const* args, Py_ssize_t count, tuple names, bint is_blocking
    )
    cdef int remember(
        self, Executor executor, PyObject* const* args, Py_ssize_t count, tuple names, Operation operation
    ) except -1


cdef int take_custody(Operation operation) except -1
