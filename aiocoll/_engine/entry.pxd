from cpython.ref cimport PyObject

from aiocoll._engine.executor cimport Executor
from aiocoll._engine.operation cimport Operation


cdef extern from "Python.h":
    ctypedef object (*vectorcallfunc)(object, PyObject* const*, size_t, PyObject*)
    Py_ssize_t PyVectorcall_NARGS(size_t count)
    object PyObject_Vectorcall(object function, PyObject* const* args, size_t count, PyObject* names)


cdef class Method:
    cdef vectorcallfunc vectorcall
    cdef dict __dict__
    cdef object __weakref__
    cdef object function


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


cdef int enable_vectorcall(type kind, Method example) except -1
cdef int take_custody(Operation operation) except -1
cdef tuple unpack(PyObject* const* args, Py_ssize_t count, tuple names)
