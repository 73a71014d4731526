cimport cython
cimport numpy as cnp

from aiocoll_transports.engine.core cimport pieces_t, step_t


@cython.final
cdef class Pieces:
    cdef pieces_t raw
    cdef step_t step
    cdef list arrays
    cdef object frames
    cdef Py_ssize_t nbytes
    cdef bint is_direct  # whether the engine can reach the bytes where they lie

    cdef list runs(self)
    cdef bint are_surely_apart(self) except -1


cdef object first_repeated(cnp.ndarray rows)
