cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from aiocoll_transports.devices.span cimport Span
from aiocoll_transports.engine.core cimport (
    call_t, envelope_t, event_t, latch_t, ledger_t, operands_t, receipt_t, routine_t, step_t, transfer_t,
    trouble_t,
)
from aiocoll_transports.engine.reactor cimport Reactor, Waitable
from aiocoll_transports.protocol.wire.channel cimport Channel


cdef class Call
cdef class Claim


@cython.final
cdef class Tally:
    cdef readonly uint64_t calls
    cdef readonly uint64_t failures
    cdef readonly uint64_t bytes_sent
    cdef readonly uint64_t bytes_received


cdef class CallOwner:
    cdef ledger_t raw
    cdef readonly Reactor reactor
    cdef readonly uint64_t context
    cdef readonly bint closed

    cpdef failed_here(self, Call call, error)
    cpdef mismatched(self, Call call, Channel channel, bytes theirs)
    cpdef misfit(self, Call call, Channel channel, uint32_t number, ours, theirs)
    cpdef withdrawn(self, Call call, Channel channel)
    cpdef data_lost(self, Call call, Channel channel)
    cpdef abandoned(self, Call call, Channel channel)
    cpdef stranded(self, Call call, Channel channel)
    cpdef waits_on(self, Call call, Channel channel)
    cpdef fetch(self, Claim claim)
    cpdef watch(self, Call call)
    cpdef cannot_put_back(self)
    cdef dict rank_table(self)
    cdef int retired(self, Call call) except -1


cdef class Step(Waitable):
    cdef latch_t latch
    cdef event_t event
    cdef Call call
    cdef Step earlier, later
    cdef object first, second, third

    cdef int end(self) except -1


@cython.final
cdef class Claim(Step):
    cdef transfer_t* receive
    cdef readonly Channel channel
    cdef readonly bytes signature
    cdef readonly size_t nbytes
    cdef readonly uint32_t number
    cdef readonly bint is_offer
    cdef readonly bint is_indirect
    cdef readonly bytes descriptor

    cdef int learn(self, transfer_t* receive) except -1


@cython.final
cdef class Call(Waitable):
    cdef call_t* raw
    cdef CallOwner owner
    cdef Reactor reactor
    cdef readonly bytes tag
    cdef readonly bytes signature
    cdef uint64_t last_sequence
    cdef readonly bint failed
    cdef readonly bint receives
    cdef public object failure
    cdef public object timeout
    cdef public object watch
    cdef dict probed_channels
    cdef readonly int64_t started_ns
    cdef Tally tally
    cdef uint64_t bytes_sent, bytes_received
    cdef readonly object error
    cdef Py_ssize_t activities
    cdef uint64_t strand
    cdef Step last_step
    cdef list on_failure
    cdef public object survey
    cdef receipt_t receipt
    cdef object receipt_memory
    cdef object read_back
    cdef list extents

    cdef Step post(self, Step work, const step_t* step)
    cdef Step post_schedule(self, Step work, const routine_t* routine, const operands_t* operands)
    cdef void track(self, Step work) noexcept
    cdef object extent_around(self, size_t address, size_t nbytes, bint of_steps)
    cdef int enter(self) except -1
    cdef int leave(self) except -1
    cdef int hold(self) except -1
    cdef int let_go(self) except -1
    cdef int retire(self) except -1
    cdef void strike_off(self) noexcept
    cdef int conclude(self) except -1
    cdef Channel source(self)
    cdef bytes received_tag(self)
    cdef int keep_message(self) except -1
    cdef int put_back(self) except -1
    cdef void forget_receipt(self) noexcept
    cpdef abandon(self, error)
    cdef int on_trouble(self, trouble_t* trouble) except -1
    cdef int on_data_lost(self, Channel channel) except -1
    cdef int on_claim(self, transfer_t* receive) except -1


cdef envelope_t* make_envelope(uint64_t context, bytes tag, bytes signature) except NULL
cdef bytes tag_of(const envelope_t* envelope)
cdef bytes signature_of(const envelope_t* envelope)
cdef list copy_pointers(Reactor reactor, size_t (*gather)(void* subject, void** into) noexcept, void* subject)
