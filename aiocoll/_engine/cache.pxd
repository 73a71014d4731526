cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport uint64_t

from aiocoll._engine.arrays cimport Plain
from aiocoll._engine.executor cimport Executor
from aiocoll._engine.plans cimport Plan, Sized


cdef enum:
    KEY_WORDS = 32

cdef enum Returns:
    NOTHING, LAST_ARRAY, NEW_ARRAY


cdef struct Key:
    uint64_t hash
    size_t length
    uint64_t words[KEY_WORDS]


cdef struct Arguments:
    Key options, shapes
    Plain arrays[2]
    PyObject* objects[2]  # `buf` and `out`; null where there is none
    PyObject* tag


@cython.final
cdef class CachedPlan:
    cdef Key key
    cdef list key_objects  # the key holds their addresses, which must not be reused
    cdef CachedPlan for_other_lengths
    cdef Plan plan
    cdef object timeout
    cdef Py_ssize_t operands
    cdef Returns returns


@cython.final
cdef class CachedSize:
    cdef CachedPlan cached
    cdef Sized sized
    cdef Key key


@cython.final
cdef class Cache:
    cdef dict plans, sizes
    cdef CachedPlan last_plan
    cdef list recent  # sizes, each in the one slot that its hash names

    cdef CachedPlan find_plan(self, const Arguments* given)
    cdef int add_plan(self, CachedPlan cached) except -1
    cdef CachedSize find_size(self, const Arguments* given)
    cdef CachedSize add_size(self, CachedPlan cached, const Arguments* given, Sized sized)
    cdef Sized scale(self, Executor executor, CachedPlan cached, const Arguments* given)
    cdef Sized record(self, Executor executor, CachedPlan cached, const Arguments* given)


cdef tuple shape_of(const Plain* plain)
