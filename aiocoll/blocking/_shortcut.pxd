from cpython.ref cimport PyObject

from aiocoll._engine.entry cimport Entry
from aiocoll._engine.operation cimport Operation


cdef Operation run_briefly(Entry entry, proxy, PyObject* const* args, Py_ssize_t count, tuple names)
cdef object hand_over(proxy, Operation operation)
