"""The two stages of a call whose pieces differ in length. Each is recorded, if its algorithm can be.

First the ranks exchange heads. A head is a length, and perhaps room for a payload that is short enough to
need no second stage. Then they exchange the pieces. The body of either is
`body(algorithm, group, src, dst, ...)`.
"""

from functools import partial

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from aiocoll_transports.devices.span cimport span_of

from aiocoll._engine.plans import Plan
from aiocoll_transports.errors import InternalError, TransportError

cnp.import_array()

cdef enum:
    SCHEDULES_KEPT = 16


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
        cdef Heads heads = Heads.__new__(Heads)
        cdef cnp.npy_intp middle = self.sent * self.words, end = middle + self.received * self.words
        cdef Span memory = span_of(cnp.PyArray_ZEROS(1, &end, cnp.NPY_INT64, False))
        cdef Py_ssize_t index
        if len(payload) > self.room:
            raise InternalError("a payload does not fit its head")
        for index in range(self.sent):
            (<int64_t*>memory.data)[index * self.words] = lengths[index]
        memcpy(memory.data + sizeof(int64_t), <char*>payload, len(payload))
        heads.owner, heads.outgoing, heads.incoming = self, memory.part(0, middle), memory.part(middle, end)
        return heads


@cython.final
@cython.no_gc
cdef class Heads:
    cdef object exchange(self, group):
        return group._run_stage(self.owner.stage, self.outgoing, self.incoming)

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

    cdef object run(self, group, Span src, Span dst, tuple counts):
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
        return group._run_stage(stage, src, dst)


cpdef int64_t check_length(int64_t length, int64_t limit, str unit) except -1:
    """A length that a peer sent."""
    if not 0 <= length <= limit:
        raise TransportError(f"a peer announced {length} {unit}, but there can be from 0 to {limit}")
    return length
