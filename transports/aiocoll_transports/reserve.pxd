cdef bytearray allocate(size_t nbytes)
cdef int resize(bytearray memory, size_t nbytes) except -1
