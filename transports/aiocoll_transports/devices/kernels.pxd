ctypedef void (*kernel_t)(void* out, const void* a, const void* b, size_t count) noexcept nogil


cdef class Kernel:
    cdef kernel_t function  # out[i] = op(a[i], b[i]); out may be exactly a or b; any alignment
    cdef readonly Py_ssize_t itemsize
    cdef object dtype


cdef class Quantiser:
    cdef readonly str name
    cdef Py_ssize_t block_bytes
    cdef kernel_t encode, decode, add, error  # as in kernels.h

    cpdef Py_ssize_t encoded_bytes(self, Py_ssize_t count)


cdef Kernel kernel_at(kernel_t function)
