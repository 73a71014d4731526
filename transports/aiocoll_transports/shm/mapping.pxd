from libc.stdint cimport uint64_t


cdef extern from "links/shm/memory.h" nogil:
    ctypedef struct heap_t:
        char* base
        size_t size
    ctypedef struct mapping_t:
        char* address
        size_t size, limit
    ctypedef struct process_t:
        int pid
        uint64_t member
    void discard_pages(char* bytes, size_t length)


cdef class Mapping:
    cdef mapping_t raw

    cpdef close(self)
