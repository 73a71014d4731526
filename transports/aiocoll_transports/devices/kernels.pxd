ctypedef void (*kernel_t)(void* out, const void* a, const void* b, size_t count) noexcept nogil


cdef class Kernel:
    cdef kernel_t function  # out[i] = op(a[i], b[i]); out may be exactly a or b; any alignment
    cdef readonly Py_ssize_t itemsize
    cdef object dtype


cdef Kernel kernel_at(kernel_t function)
