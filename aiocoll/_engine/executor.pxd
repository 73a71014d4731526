from aiocoll._engine.group cimport Group
from aiocoll._engine.operation cimport Operation
from aiocoll._engine.plans cimport Invocation, Plan, Sized
from aiocoll_transports.engine.core cimport envelope_t, step_t
from aiocoll_transports.protocol.matching.ledger cimport Ledger

cimport cython


@cython.final
cdef class Executor:
    cdef Ledger comm
    cdef Group everyone
    cdef dict schedules
    cdef object cache  # a `Cache`, whose module needs this one
    cdef list owed

    cdef bint is_ready(self) noexcept
    cpdef check_usable(self)
    cpdef start(self, bytes tag, timeout, Invocation invocation)
    cdef Sized size(self, Plan plan, bytes signature, list spans, tuple args)
    cdef Sized size_quickly(self, Plan plan, bytes signature, size_t nbytes)
    cdef Operation new_operation(self, bytes tag, timeout, bytes signature)
    cdef int open(
        self, Operation operation, envelope_t* envelope, envelope_t* expected, Sized sized, char** operands,
        const step_t* step,
    ) except -1
    cdef Operation run_schedule(self, bytes tag, timeout, Sized sized, char** operands, first, second, result)
    cdef Operation run_coroutine(self, bytes tag, timeout, Invocation invocation)
    cdef Operation run_plan(self, bytes tag, timeout, Sized sized, list spans, result)
    cdef Operation run_step(self, bytes tag, timeout, Invocation invocation)
    cdef Operation launch(self, Operation operation, Sized sized, char** operands, const step_t* step)
    cdef int keep(self, key, Sized sized) except -1
