"""Compiled methods that are called without a bound method, a tuple or a dict being made."""

from types import FunctionType, MethodType

from cpython.object cimport PyTypeObject


cdef extern from "Python.h":
    """
    #define set_vectorcall(kind, offset) \\
        ((kind)->tp_vectorcall_offset = (offset), (kind)->tp_call = PyVectorcall_Call, \\
        (kind)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR, PyType_Modified(kind))
    """
    void set_vectorcall(PyTypeObject* kind, Py_ssize_t offset)


cdef class Method:
    """A method that is compiled, and looks like the `function` that it stands before."""

    def __get__(self, instance, owner):
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args, **kwargs):  # reached only by this name: see `enable_vectorcall`
        return self(*args, **kwargs)

    @property
    def __class__(self):  # for `inspect` and `mock.create_autospec`
        return FunctionType

    def __getattr__(self, name):
        return getattr(self.function, name)

    def __reduce__(self):
        return self.__qualname__


cdef int enable_vectorcall(type kind, Method example) except -1:
    """Cython cannot declare this."""
    set_vectorcall(<PyTypeObject*>kind, <char*>&example.vectorcall - <char*><PyObject*>example)
    return 0


cdef list all_objects(PyObject* const* args, Py_ssize_t count, tuple names):
    return [<object>args[index] for index in range(count + (0 if names is None else len(names)))]


cdef tuple unpack(PyObject* const* args, Py_ssize_t count, tuple names):
    """The `args` and `kwargs` of a vectorcall."""
    values = all_objects(args, count, names)
    return tuple(values[:count]), dict(zip(names or (), values[count:]))
