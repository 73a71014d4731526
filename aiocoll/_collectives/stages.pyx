"""The first round of a call whose pieces differ in length.

A head is a length, and perhaps room for a payload that is short enough to need no second round. All heads of
a call are equally long, so their round is recorded once.
"""

from functools import partial

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from aiocoll._engine.plans cimport Sized
from aiocoll_transports.devices.span cimport Span, span_of

from aiocoll._engine.plans import Plan
from aiocoll_transports.errors import InternalError, TransportError

cnp.import_array()


@cython.final
cdef class HeadRound:
    """Each rank sends `sent` heads and gets one from each rank, by `body(algorithm, group, src, dst)`."""

    cdef Sized stage
    cdef Py_ssize_t sent, received, words
    cdef readonly Py_ssize_t room

    def __init__(self, planner, str collective, algorithm, body, Py_ssize_t sent, Py_ssize_t room=0):
        self.sent, self.received, self.words = sent, planner.size, 1 + room // sizeof(int64_t)
        self.room = (self.words - 1) * sizeof(int64_t)
        cdef Heads example = self.new([0] * sent)
        chosen = planner.choose(collective, algorithm, example.incoming.nbytes)
        plan = Plan(collective, partial(body, chosen), is_recordable=chosen.is_recordable)
        self.stage = planner.executor.prepare_stage(plan, example.outgoing, example.incoming)

    cpdef Heads new(self, lengths, bytes payload=b""):
        """The heads of one call. A `payload` goes in the first."""
        cdef Heads heads = Heads.__new__(Heads)
        cdef cnp.npy_intp words = (self.sent + self.received) * self.words
        cdef Span memory = span_of(cnp.PyArray_ZEROS(1, &words, cnp.NPY_INT64, False))
        cdef Py_ssize_t index
        if len(lengths) != self.sent or len(payload) > self.room:
            raise InternalError("the lengths or the payload do not fit the heads")
        for index in range(self.sent):
            (<int64_t*>memory.data)[index * self.words] = lengths[index]
        memcpy(memory.data + sizeof(int64_t), <char*>payload, len(payload))
        heads.round = self
        heads.outgoing, heads.incoming = memory.part(0, self.sent * self.words), memory.part(self.sent * self.words, words)
        return heads


@cython.final
cdef class Heads:
    cdef HeadRound round
    cdef Span outgoing, incoming

    def exchange(self, group):
        return group._run_stage(self.round.stage, self.outgoing, self.incoming)

    def lengths(self, int64_t limit, str unit):
        """What each rank has announced, checked."""
        cdef Py_ssize_t rank
        return tuple([check_length(self.head(rank)[0], limit, unit) for rank in range(self.round.received)])

    def payloads(self):
        """Each rank's, or None unless all were short enough to come with their heads."""
        cdef Py_ssize_t rank
        cdef list payloads = []
        for rank in range(self.round.received):
            if not 0 <= self.head(rank)[0] <= self.round.room:
                return None
            payloads.append((<char*>(self.head(rank) + 1))[: self.head(rank)[0]])
        return payloads

    cdef inline int64_t* head(self, Py_ssize_t rank) noexcept:
        return <int64_t*>self.incoming.data + rank * self.round.words


cpdef int64_t check_length(int64_t length, int64_t limit, str unit) except -1:
    """A length that a peer sent."""
    if not 0 <= length <= limit:
        raise TransportError(f"a peer announced {length} {unit}, but there can be from 0 to {limit}")
    return length
