from aiocoll_transports.devices.span cimport Span
from aiocoll_transports.engine.core cimport instruction_t, routine_t, step_t
from aiocoll_transports.engine.reactor cimport Waitable


cdef class Routine:
    cdef routine_t raw
    cdef bytearray code
    cdef list parts
    cdef list free_latches
    cdef dict free_scratch
    cdef list unawaited

    cdef int emit(self, instruction_t* instruction) except -1
    cdef Waitable promise(self, instruction_t* instruction, object kept)
    cdef int wait_for(self, awaited) except -1
    cdef bint is_flat(self) noexcept


cdef class Recording:
    cdef Routine current

    cdef list begin(self, list spans)
    cdef Routine finish(self, coroutine)
    cdef Waitable post(self, step_t* step, object kept)
    cdef Span scratch(self, Span like, Py_ssize_t count)
    cdef Waitable fork(self, list items, object body, Py_ssize_t depth, size_t chunk_size)
    cdef Routine record_item(self, item, body, list spans)
