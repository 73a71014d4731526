from libc.stdint cimport uint64_t

from aiocoll._engine.plans cimport Sized
from aiocoll._engine.recording cimport Recording
from aiocoll_transports.devices.span cimport Pool, Reducer, Span
from aiocoll_transports.engine.core cimport step_t
from aiocoll_transports.engine.reactor cimport Job, Waitable
from aiocoll_transports.protocol.matching.call cimport Call
from aiocoll_transports.protocol.wire.channel cimport Channel


cdef class Devices:
    cdef public Py_ssize_t deferred


cdef class Group:
    cdef readonly Py_ssize_t rank
    cdef readonly Py_ssize_t size
    cdef readonly Py_ssize_t chunk_size
    cdef readonly tuple hosts
    # One of these two is None.
    cdef Call call
    cdef Recording recording
    cdef bint is_collective
    cdef list channels
    cdef Reducer reducer
    cdef Pool pool
    cdef Devices devices
    # By strand, the end of the strands that it last started. All groups of a call share it.
    cdef dict forks

    cpdef _breathe(self)
    cdef Group copy(self)
    cdef Group derive(self)
    cdef int check_live(self) except -1
    cdef Channel channel(self, Py_ssize_t peer)
    cdef Waitable checked(self, Waitable work)
    cdef Waitable post(self, step_t* step, Span first, Span second, Span third)
    cdef object run_stage(self, Sized stage, Span src, Span dst)
    cdef Waitable post_send(self, Py_ssize_t peer, Span src)
    cdef Waitable post_receive(self, step_t* step, Span src, Py_ssize_t peer, Span dst, Span combine)
    cdef Waitable fork(self, list items, object body, Py_ssize_t depth, size_t chunk_size)


cdef class Strand(Job):
    cdef Call call
    cdef uint64_t number
    cdef object coroutine
    cdef object result
    cdef Waitable joined
    # Of a pipeline
    cdef object body
    cdef list items
    cdef uint64_t parent
    cdef Py_ssize_t next_item, stride

    cdef int step(self) except -1


cdef Waitable spawn(Call call, coroutine, uint64_t number)
cdef int unwind(Call call) except -1
