from libc.stdint cimport int64_t, uint64_t


cdef enum:
    MOST_AXES = 8


cdef struct Plain:
    char* data
    Py_ssize_t count, nbytes
    int ndim
    int64_t shape[MOST_AXES]
    uint64_t type  # equal only for arrays of one library, type and writability
    bint is_tensor


cdef bint see_plainly(object array, Plain* plain) except -1
