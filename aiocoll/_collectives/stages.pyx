"""The two stages of a call whose pieces differ in length. Each is recorded, if its algorithm can be.

First the ranks exchange heads. A head is a length, and perhaps room for a payload that is short enough to
need no second stage. Then they exchange the pieces. The body of either is
`body(algorithm, group, src, dst, ...)`.
"""

from functools import partial

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from aiocoll._engine.plans cimport Plan
from aiocoll_transports.devices.span cimport span_of

from aiocoll_transports.errors import InternalError, TransportError

cnp.import_array()

cdef enum:
    SCHEDULES_KEPT = 16
    CALLS_KEPT = 1024


cdef class StagedCall:
    """All of a call that stays the same whatever its lengths. A subclass has the coroutine `run`."""

    cdef Invocation invoke(self, tuple args):
        cdef Invocation invocation = Invocation.__new__(Invocation)
        invocation.signature, invocation.body, invocation.args = self.signature, self.run, args
        return invocation


cdef StagedCall staged_call(planner, tuple key):
    """`kind(planner, algorithm, *rest)` for a `key` of `(kind, algorithm, *rest)`, made once."""
    if type(key[1]) is not str:  # it may not even be hashable
        return key[0](planner, *key[1:])
    cdef dict calls = planner.staged_calls
    call = calls.get(key)
    if call is None:
        if len(calls) >= CALLS_KEPT:
            calls.clear()
        call = calls[key] = key[0](planner, *key[1:])
    return <StagedCall>call


cdef object plan_stage(body, algorithm):
    return Plan(algorithm.name, partial(body, algorithm), is_recordable=algorithm.is_recordable)


@cython.final
cdef class HeadStage:
    """Each rank sends `sent` heads, with `room` bytes for a payload, and gets one from each rank."""

    def __init__(self, planner, choose, body, Py_ssize_t sent, Py_ssize_t room=0):
        self.sent, self.received, self.words = sent, planner.size, 1 + room // sizeof(int64_t)
        self.room = (self.words - 1) * sizeof(int64_t)
        cdef Heads example = self.new((0,) * sent)
        plan = plan_stage(body, choose(example.incoming.nbytes))
        self.stage = planner.executor.prepare_stage(plan, example.outgoing, example.incoming, ())

    cdef Heads new(self, tuple lengths, bytes payload=b""):
        """The heads of one call. A `payload` goes in the first."""
        cdef Heads heads = self.spare
        cdef cnp.npy_intp middle = self.sent * self.words, end = middle + self.received * self.words
        cdef Span memory
        cdef Py_ssize_t index
        if len(payload) > self.room:
            raise InternalError("a payload does not fit its head")
        self.spare = None
        if heads is None:
            heads, memory = Heads.__new__(Heads), span_of(cnp.PyArray_ZEROS(1, &end, cnp.NPY_INT64, False))
            heads.outgoing, heads.incoming = memory.part(0, middle), memory.part(middle, end)
        for index in range(self.sent):
            (<int64_t*>heads.outgoing.data)[index * self.words] = lengths[index]
        memcpy(heads.outgoing.data + sizeof(int64_t), <char*>payload, len(payload))
        heads.owner = self
        return heads


@cython.final
@cython.no_gc
cdef class Heads:
    cdef object exchange(self, Group group):
        return group.run_stage(self.owner.stage, self.outgoing, self.incoming)

    cdef void recycle(self) noexcept:
        """Once the exchange has succeeded and the heads have been read."""
        if self.owner.stage.schedule is not None:  # a user's algorithm may have left a send under way
            self.owner.spare = self
        self.owner = None

    cdef tuple lengths(self, int64_t limit, str unit):
        """What each rank has announced, checked."""
        cdef Py_ssize_t rank
        return tuple([check_length(self.head(rank)[0], limit, unit) for rank in range(self.owner.received)])

    cdef list payloads(self):
        """Each rank's, or None unless all were short enough to come in their heads."""
        cdef Py_ssize_t rank
        cdef int64_t* head
        cdef list payloads = []
        for rank in range(self.owner.received):
            head = self.head(rank)
            if not 0 <= head[0] <= self.owner.room:
                return None
            payloads.append((<char*>(head + 1))[: head[0]])
        return payloads

    cdef int64_t* head(self, Py_ssize_t rank) noexcept:
        return <int64_t*>self.incoming.data + rank * self.owner.words


@cython.final
cdef class PieceStages:
    """The second stage for one type of element, and the schedules for the last few lists of counts."""

    def __init__(self, planner, choose, body):
        self.executor, self.choose, self.body = planner.executor, choose, body
        self.plans, self.by_counts = {}, {}

    cdef object run(self, Group group, Span src, Span dst, tuple counts):
        """The spans lie apart in host memory.

        `counts` are the body's last arguments, and settle all lengths.
        """
        stage = self.by_counts.get(counts)
        if stage is None:
            algorithm = self.choose(dst.nbytes)
            plan = (
                self.plans.get(algorithm.name)
                or self.plans.setdefault(algorithm.name, plan_stage(self.body, algorithm))
            )
            if len(self.by_counts) == SCHEDULES_KEPT:
                self.by_counts.clear()
            stage = self.by_counts[counts] = self.executor.prepare_stage(plan, src, dst, counts)
        return group.run_stage(stage, src, dst)


cpdef int64_t check_length(int64_t length, int64_t limit, str unit) except -1:
    """A length that a peer sent."""
    if not 0 <= length <= limit:
        raise TransportError(f"a peer announced {length} {unit}, but there can be from 0 to {limit}")
    return length
