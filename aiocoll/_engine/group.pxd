from libc.stdint cimport uint32_t

from aiocoll_transports.devices.span cimport Pool, Reducer, Span
from aiocoll_transports.protocol.wire.channel cimport Channel
from aiocoll_transports.protocol.matching.call cimport Call
from aiocoll_transports.reactor cimport Job, Waitable


cdef class Devices:
    cdef public Py_ssize_t deferred


cdef class Group:
    cdef readonly Py_ssize_t rank
    cdef readonly Py_ssize_t size
    cdef readonly Py_ssize_t chunk_size
    cdef readonly tuple hosts
    cdef Call call
    cdef list channels
    cdef Reducer reducer
    cdef Pool pool
    cdef Devices devices
    # By strand, the end of the strands that it last started. All groups of a call share it.
    cdef dict forks

    cdef Group copy(self)
    cdef Group derive(self)
    cdef Channel channel(self, Py_ssize_t peer)
    cdef Waitable checked(self, Waitable work)
    cdef Waitable post_send(self, Py_ssize_t peer, Span src)
    cdef Waitable post_receive(self, Py_ssize_t peer, Span dst, Span combine, Waitable after)
    cdef Waitable start_strands(self, list coroutines, object body, list items, Py_ssize_t depth)


cdef class Strand(Job):
    cdef Call call
    cdef uint32_t number
    cdef object coroutine
    cdef object result
    cdef object body
    cdef object items
    cdef Waitable joined

    cdef int step(self) except -1


cdef int unwind(Call call) except -1
