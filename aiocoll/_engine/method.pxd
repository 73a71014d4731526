from cpython.ref cimport PyObject


cdef extern from "Python.h":
    ctypedef object (*vectorcallfunc)(object, PyObject* const*, size_t, PyObject*)
    Py_ssize_t PyVectorcall_NARGS(size_t count)
    object PyObject_Vectorcall(object function, PyObject* const* args, size_t count, PyObject* names)


cdef class Method:
    cdef vectorcallfunc vectorcall
    cdef dict __dict__
    cdef object __weakref__
    cdef object function


cdef int enable_vectorcall(type kind, Method example) except -1
cdef list all_objects(PyObject* const* args, Py_ssize_t count, tuple names)
cdef tuple unpack(PyObject* const* args, Py_ssize_t count, tuple names)
