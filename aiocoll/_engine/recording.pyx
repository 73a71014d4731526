"""Records an algorithm's coroutine as a schedule, which the engine runs without Python. See `schedule.h`.

The coroutine runs once against a group that only takes notes. Its spans are imaginary: an address is a
buffer's number and an offset. Whatever it posts is pending until it is awaited, and done at once then.

That is sound for a coroutine that depends on nothing but the lengths of its spans. The built-in ones do.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from cpython.ref cimport Py_DECREF, PyObject
from libc.string cimport memcpy, memset

from aiocoll_transports.engine.core cimport *

from aiocoll_transports.errors import InternalError


cdef extern from "Python.h":
    enum: PYGEN_RETURN
    int PyIter_Send(object iterator, object value, PyObject** result) except -1


cdef enum:
    OFFSET_BITS = 48
    MOST_BUFFERS = 1 << 15
    SCRATCH_ALIGNMENT = 64


@cython.no_gc
cdef class Imaginary:
    """The owner of an imaginary span."""


cdef Imaginary IMAGINARY = Imaginary()


@cython.final
@cython.no_gc
cdef class Scratch(Imaginary):
    """A piece of a routine's scratch, which is free for other uses once the coroutine has dropped it."""

    cdef list home
    cdef size_t offset

    def __dealloc__(self):
        self.home.append(self.offset)


@cython.final
@cython.no_gc
cdef class Promise(Waitable):
    cdef size_t latch
    cdef object kept  # scratch stays taken until the work on it has been awaited


cdef Span imagine(Span like, owner, size_t buffer, size_t offset, Py_ssize_t count):
    return like.over(owner, <char*>(buffer << OFFSET_BITS | offset), count)


cdef place_t place_of(const char* address, size_t nbytes) noexcept:
    cdef place_t place
    place.buffer = <size_t>address >> OFFSET_BITS if nbytes else 0
    place.offset = <size_t>address - (place.buffer << OFFSET_BITS) if place.buffer else 0
    return place


@cython.final
@cython.no_gc
cdef class Routine:
    """Owns the memory of a `routine_t`, and of all that it forks."""

    cdef int emit(self, instruction_t* instruction) except -1:
        cdef size_t end = self.raw.length * sizeof(instruction_t)
        if end == <size_t>len(self.code):
            PyByteArray_Resize(self.code, 2 * end + 2 * sizeof(instruction_t))
        self.raw.code = <instruction_t*>PyByteArray_AS_STRING(self.code)
        memcpy(<char*>self.raw.code + end, instruction, sizeof(instruction_t))
        self.raw.length += 1
        return 0

    cdef Waitable promise(self, instruction_t* instruction, object kept):
        cdef Promise promise = Promise.__new__(Promise)
        if self.free_latches:
            promise.latch = self.free_latches.pop()
        else:
            promise.latch = self.raw.latches
            self.raw.latches += 1
        promise.pending, promise.kept, instruction.latch = 1, kept, promise.latch
        self.emit(instruction)
        self.unawaited.append(promise)
        return promise

    cdef int wait_for(self, awaited) except -1:
        cdef instruction_t instruction
        cdef Promise promise = <Promise?>awaited
        self.unawaited.remove(promise)
        memset(&instruction, 0, sizeof(instruction))
        instruction.op, instruction.latch = AWAIT, promise.latch
        promise.pending, promise.kept = 0, None
        self.free_latches.append(promise.latch)
        return self.emit(&instruction)

    cdef bint is_flat(self) noexcept:
        cdef size_t index = 0
        while index < self.raw.length and self.raw.code[index].op == POST:
            index += 1
        while index < self.raw.length and self.raw.code[index].op == AWAIT:
            index += 1
        return index == self.raw.length and not self.raw.scratch_size


cdef inline size_t buffers_of(Routine routine) noexcept:
    """Buffer 0 stands for no memory, so the outermost routine inherits one."""
    return 1 if routine is None else routine.raw.inherited + routine.raw.parameters + 1


@cython.final
cdef class Recording:
    cdef list begin(self, list spans):
        """Begin a routine, and return imaginary twins of `spans` as its parameters."""
        cdef Routine routine = Routine.__new__(Routine)
        cdef Span span, twin
        cdef list twins = []
        routine.raw.inherited, routine.raw.parameters = buffers_of(self.current), len(spans)
        if buffers_of(routine) > MOST_BUFFERS:
            raise OverflowError("a schedule has too many buffers")
        routine.code, routine.free_latches, routine.unawaited = bytearray(), [], []
        for span in spans:
            twin = imagine(span, IMAGINARY, routine.raw.inherited + len(twins), 0, span.count)
            twin.writable = span.writable
            twins.append(twin)
        self.current = routine
        return twins

    cdef Routine finish(self, coroutine):
        """Run the current routine's coroutine to its end."""
        cdef Routine routine = self.current
        cdef PyObject* raw
        while True:
            status = PyIter_Send(coroutine, None, &raw)
            awaited = <object>raw
            Py_DECREF(awaited)
            if status == PYGEN_RETURN:
                break
            routine.wait_for(awaited)
        while routine.unawaited:
            routine.wait_for(routine.unawaited[0])
        routine.raw.is_flat = routine.is_flat()
        routine.free_latches = routine.free_scratch = routine.unawaited = None
        return routine

    cdef Waitable post(self, step_t* step, object kept):
        cdef instruction_t instruction
        memset(&instruction, 0, sizeof(instruction))
        instruction.op, instruction.step = POST, step[0]
        instruction.src = place_of(step.src, step.src_size)
        instruction.dst = place_of(step.dst, step.dst_size)
        instruction.operand = place_of(step.operand, step.dst_size)
        if (step.src_size and not instruction.src.buffer) or (step.dst_size and not instruction.dst.buffer):
            raise InternalError("an algorithm that is being recorded uses memory of its own")
        return self.current.promise(&instruction, kept)

    cdef Span scratch(self, Span like, Py_ssize_t count):
        cdef Routine routine = self.current
        cdef size_t nbytes = (
            (count * like.itemsize + SCRATCH_ALIGNMENT - 1) // SCRATCH_ALIGNMENT * SCRATCH_ALIGNMENT
        )
        if routine.free_scratch is None:
            routine.free_scratch = {}
        cdef list home = routine.free_scratch.setdefault(nbytes, [])
        if not home:
            home.append(routine.raw.scratch_size)
            routine.raw.scratch_size += nbytes
        cdef Scratch scratch = Scratch.__new__(Scratch)
        scratch.home, scratch.offset = home, home.pop()
        return imagine(like, scratch, buffers_of(routine) - 1, scratch.offset, count)

    cdef Waitable fork(self, list items, object body, Py_ssize_t depth, size_t chunk_size):
        """Each item is an argument for `body`, or with no `body` a coroutine.

        Items that are spans, or lists of spans, are recorded once for each combination of lengths.
        """
        cdef Routine parent = self.current, routine
        cdef Span span
        cdef instruction_t instruction
        cdef list spans_by_item = [spans_in(item) for item in items], spans
        cdef dict by_lengths = {}
        cdef size_t places = sum([len(spans) for spans in spans_by_item])
        cdef bytearray table = bytearray(len(items) * sizeof(item_t) + places * sizeof(place_t))
        cdef item_t* entry = <item_t*>PyByteArray_AS_STRING(table)
        cdef place_t* place = <place_t*>(entry + len(items))
        memset(&instruction, 0, sizeof(instruction))
        instruction.op, instruction.items = FORK, entry
        instruction.item_count, instruction.depth, instruction.chunk_size = len(items), depth, chunk_size
        parent.parts = [*(parent.parts or ()), table]
        for item, spans in zip(items, spans_by_item):
            lengths = tuple([span.nbytes for span in spans])
            routine = by_lengths.get(lengths) if spans else None
            if routine is None:
                routine = by_lengths[lengths] = self.record_item(item, body, spans)
                parent.parts.append(routine)
            entry.routine, entry.arguments = &routine.raw, place
            entry += 1
            for span in spans:
                place[0] = place_of(span.data, span.nbytes)
                place += 1
        return parent.promise(&instruction, (items, body))

    cdef Routine record_item(self, item, body, list spans):
        cdef Routine parent = self.current
        cdef list twins = self.begin(spans)
        try:
            if spans:
                item = twins[0] if type(item) is Span else twins
            return self.finish(item if body is None else body(item))
        finally:
            self.current = parent


cdef list spans_in(item):
    if type(item) is Span:
        return [item]
    return item if type(item) is list and all([type(each) is Span for each in <list>item]) else []
