"""Shared mappings. Unlike those of `mmap`, they take no descriptor."""

import os

cimport cython
from libc.errno cimport errno
from posix.mman cimport MAP_FAILED, MAP_SHARED, mmap, munmap


@cython.final
cdef class Mapping:
    """The first `size` bytes of a file. A link may extend it, up to the whole file."""

    def __init__(self, int fd, size_t size, int protection):
        cdef void* address = mmap(NULL, size, protection, MAP_SHARED, fd, 0)
        cdef int error = errno
        if address == MAP_FAILED:
            raise OSError(error, os.strerror(error))
        self.raw.address, self.raw.size = <char*>address, size
        self.raw.limit = os.fstat(fd).st_size

    def __dealloc__(self):
        if self.raw.address != NULL:
            munmap(self.raw.address, self.raw.size)

    cpdef close(self):
        if self.raw.address != NULL:
            munmap(self.raw.address, self.raw.size)
            self.raw.address = NULL
