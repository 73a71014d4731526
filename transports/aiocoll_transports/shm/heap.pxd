from aiocoll_transports.shm.mapping cimport Mapping, heap_t


cdef struct extent_t:
    extent_t* previous
    extent_t* next
    size_t start, end


cdef class Heap:
    cdef heap_t raw
    cdef int fd, process
    cdef size_t size, accessible
    cdef readonly Mapping mapping
    cdef extent_t extents  # the head of a circle of those in use, in order
    cdef object __weakref__

    cdef int map(self) except -1
