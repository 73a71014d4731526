"""Calls whose pieces differ in length. The lengths travel first, and are checked before any allocation.

No plan can spare these calls their checks and their coroutine, so those are compiled.
"""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from aiocoll._collectives.stages cimport Heads, HeadStage, PieceStages, StagedCall, check_length, staged_call
from aiocoll._engine.group cimport Group
from aiocoll._engine.operation cimport new_named
from aiocoll._engine.plans cimport Invocation, encoded
from aiocoll_transports.devices.span cimport span_of

from aiocoll._buffers import Unmade, describe, kind_of, view
from aiocoll._buffers.descriptions import MAX_BYTES
from aiocoll._buffers.libraries import imported
from aiocoll._collectives import arguments, gather
from aiocoll._collectives.joined import Joined
from aiocoll._collectives.ragged import Ragged
from aiocoll._collectives.staging import on_gpu
from aiocoll_transports.devices.dtypes import same_type
from aiocoll_transports.errors import TransportError


cdef extern from "numpy/arrayobject.h":
    bint PyDataType_REFCHK(cnp.dtype dtype)


cnp.import_array()

cdef object ANY_ROWS = "*"


@cython.final
cdef class Rows:
    """Room for a number of rows that is not known yet: the start of `out`, or new memory."""

    cdef object dtype, out, kind
    cdef tuple row_shape
    cdef cnp.ndarray room
    cdef int64_t limit, width

    def __init__(self, cnp.dtype dtype not None, tuple row_shape not None, out, kind):
        cdef int64_t length
        self.dtype, self.row_shape, self.out, self.kind = dtype, row_shape, out, kind
        self.limit, self.width = <int64_t>MAX_BYTES // max(1, dtype.itemsize), 1
        for length in row_shape:
            self.limit, self.width = self.limit // max(1, length), self.width * length
        if out is None:
            kind.check(dtype)
            return
        self.room = room = (
            out if is_plain(out) and cnp.PyArray_ISWRITEABLE(out) else view(out, "out", writable=True)
        )
        is_same_type = self.room.descr is dtype or same_type(room.dtype, dtype)
        if not is_same_type or not self.room.ndim or row_shape_of(room) != row_shape:
            raise arguments.misfit(room, dtype, (ANY_ROWS, *row_shape))

    cpdef tuple take(self, count):
        """`count` rows, as an array and as the caller's kind of array, which may be `Unmade`."""
        if count > self.limit:
            raise TransportError(f"the peers announced {count} rows, which is more than {MAX_BYTES} bytes")
        if self.room is None:
            return self.kind.new((count, *self.row_shape), self.dtype)
        if count > len(self.room):
            raise ValueError(
                f"out has {len(self.room)} rows but the result has {count}; pass a larger out, or none"
            )
        if count == len(self.room) and (self.out is self.room or hasattr(self.out, "shape")):
            return self.room, self.out
        array = self.room[:count]
        if on_gpu(array):
            return array, self.out[:count]
        if isinstance(self.out, imported("torch", "Tensor")):  # a view of `array` would keep it from resizing
            return array, self.out.detach()[:count]
        return array, kind_of(self.out).wrap(array)

    cdef tuple in_elements(self, tuple counts):
        return counts if self.width == 1 else tuple([count * self.width for count in counts])

    cdef bint share_memory_with(self, cnp.ndarray source) except -1:
        if (
            self.room is None
            or (is_plain(source) and is_plain(self.room) and not span_of(source).overlaps(span_of(self.room)))
        ):
            return False
        return arguments.check_within_or_apart(source, self.room)


@cython.final
cdef class Allgatherv(StagedCall):
    """For rows of one type and shape."""

    cdef HeadStage heads
    cdef PieceStages pieces

    def __init__(self, planner, algorithm, dtype, row_shape):
        name = planner.asked_for("allgather", algorithm)
        self.signature = encoded(planner.signature("allgatherv", operand(dtype, row_shape), algorithm=name))
        self.heads = HeadStage(planner, planner.chooser("allgather", "auto"), gather.allgather_body, sent=1)
        self.pieces = PieceStages(planner, planner.chooser("allgather", algorithm), allgather_pieces)

    async def run(self, Group group, source, Rows rows, bint in_use):
        cdef Heads heads = self.heads.new((len(source),))
        await heads.exchange(group)
        counts = heads.lengths(rows.limit, "rows")
        heads.recycle()
        target, data = rows.take(sum(counts))
        received = rows.in_elements(counts)
        if is_plain(source) and is_plain(target) and not in_use:
            await self.pieces.run(group, span_of(source), span_of(target), (received,))
        else:
            await gather.allgather_array(
                group, self.pieces.choose(target.nbytes), source, target, list(received)
            )
        return ragged(data, counts)


@cython.final
cdef class Alltoallv(StagedCall):
    """As `Allgatherv`. No rank knows how much the others move, so the algorithm cannot depend on that."""

    cdef object algorithm
    cdef HeadStage heads
    cdef PieceStages pieces

    def __init__(self, planner, algorithm, dtype, row_shape):
        self.algorithm = chosen = planner.choose("alltoall", algorithm, 0)
        signature = planner.signature("alltoallv", operand(dtype, row_shape), algorithm=chosen.name)
        self.signature = encoded(signature)
        self.heads = HeadStage(planner, lambda nbytes: chosen, gather.alltoall_body, sent=planner.size)
        self.pieces = PieceStages(planner, lambda nbytes: chosen, alltoall_pieces)

    async def run(self, Group group, source, tuple outgoing, Rows rows, bint in_use):
        cdef Heads heads = self.heads.new(outgoing)
        await heads.exchange(group)
        counts = heads.lengths(rows.limit, "rows")
        heads.recycle()
        target, data = rows.take(sum(counts))
        sent, received = rows.in_elements(outgoing), rows.in_elements(counts)
        if is_plain(source) and is_plain(target) and not in_use:
            await self.pieces.run(group, span_of(source), span_of(target), (sent, received))
        else:
            await gather.alltoall_array(group, self.algorithm, source, sent, target, received, in_use)
        return ragged(data, counts)


def allgather_pieces(algorithm, group, src, dst, counts):
    return algorithm.run(group, src, list(counts), dst)


def alltoall_pieces(algorithm, group, src, dst, sent, received):
    return algorithm.run(group, src.cut(sent), dst.cut(received))


def allgatherv(planner, buf, out, algorithm):
    source = view_of_rows(buf)
    cdef Rows rows = rows_like(buf, source, out)
    in_use = rows.share_memory_with(source)
    call = staged_call(planner, (Allgatherv, algorithm, rows.dtype, rows.row_shape))
    return call.invoke((source, rows, in_use))


def alltoallv(planner, buf, counts, out, algorithm):
    if isinstance(buf, (list, tuple)):
        joined = Joined(buf, counts, planner.size)
        return joined.before(trade_rows(planner, joined.array, joined.counts, out, joined.kind, algorithm))
    return trade_rows(planner, view_of_rows(buf), counts, out, kind_of(buf) if out is None else None, algorithm)


cdef Invocation trade_rows(planner, cnp.ndarray source, counts, out, kind, algorithm):
    sent = check_counts(counts, planner.size, len(source))
    cdef Rows rows = Rows(source.descr, row_shape_of(source), out, kind)
    in_use = rows.share_memory_with(source)
    call = staged_call(planner, (Alltoallv, algorithm, rows.dtype, rows.row_shape))
    return call.invoke((source, sent, rows, in_use))


def gatherv(planner, buf, root, out, algorithm):
    root = arguments.check_rank(root, "root", planner.size)
    source = view_of_rows(buf)
    chosen = planner.choose("gather", algorithm, 0)
    signature = planner.signature(
        "gatherv", operand(source.dtype, row_shape_of(source)), root=root, algorithm=chosen.name
    )
    if planner.rank != root:
        return Invocation(signature, contribute_rows, chosen, source, root)
    cdef Rows rows = rows_like(buf, source, out)
    rows.share_memory_with(source)  # which refuses a partial overlap
    return Invocation(signature, gather_rows, chosen, source, rows)


async def contribute_rows(group, algorithm, source, root):
    await gather.contribute(group, algorithm, np.array(len(source), np.int64), root)
    await gather.contribute(group, algorithm, source, root)


async def gather_rows(group, algorithm, source, Rows rows):
    announced = np.empty(group.size, np.int64)
    await gather.gather_array(group, algorithm, np.array(len(source), np.int64), announced, [1] * group.size)
    counts = tuple([check_length(count, rows.limit, "rows") for count in announced.tolist()])
    target, data = rows.take(sum(counts))
    await gather.gather_array(group, algorithm, source, target, rows.in_elements(counts))
    return ragged(data, counts)


cdef str operand(dtype, tuple row_shape):
    return describe(dtype, (ANY_ROWS, *row_shape))


cdef Rows rows_like(buf, cnp.ndarray source, out):
    return Rows(source.descr, row_shape_of(source), out, kind_of(buf) if out is None else None)


cdef tuple row_shape_of(cnp.ndarray array):
    return tuple([array.shape[axis] for axis in range(1, array.ndim)])


cdef object ragged(data, tuple counts):
    return new_named(Ragged, (data.make() if type(data) is Unmade else data, counts))


# Quick ways to accept the usual arguments. `arguments` takes all others, or says what is wrong with them.


cdef bint is_plain(array) noexcept:
    """Whether it is a C-contiguous NumPy array of rows, in host memory, that holds no Python objects."""
    if type(array) is not cnp.ndarray:
        return False
    cdef cnp.ndarray known = <cnp.ndarray>array
    return known.ndim > 0 and cnp.PyArray_IS_C_CONTIGUOUS(known) and not PyDataType_REFCHK(known.descr)


cdef object view_of_rows(buf):
    return buf if is_plain(buf) else arguments.view_of_rows(buf)


cdef tuple check_counts(counts, Py_ssize_t size, Py_ssize_t rows):
    cdef Py_ssize_t left = rows
    if (type(counts) is list or type(counts) is tuple) and len(counts) == size:
        for count in counts:
            if type(count) is not int or not 0 <= count <= left:
                break
            left -= <Py_ssize_t>count
        else:
            if not left:
                return tuple(counts)
    return arguments.check_counts(counts, size, rows)
