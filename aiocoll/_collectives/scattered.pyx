"""Messages from and into scattered memory: `send_many`, `recv_many`, and `rows=`.

Rows of one array travel as the array that they would make together, so either end may use a plain buffer.
No plan can spare these calls their table of places, so they are compiled.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

import numpy as np

cimport cython
cimport numpy as cnp

from aiocoll._collectives.pieces cimport Pieces, first_repeated
from aiocoll._engine.executor cimport Executor
from aiocoll._engine.plans cimport Invocation, Plan, Sized
from aiocoll_transports.devices.span cimport Span, span_of
from aiocoll_transports.engine.core cimport STEP_RECEIVE, STEP_SEND
from aiocoll_transports.protocol.wire.channel cimport Channel

from aiocoll._buffers import check_container, check_lasting, describe, view
from aiocoll._collectives import messages
from aiocoll._collectives.arguments import check_apart
from aiocoll._collectives.packing import views
from aiocoll._collectives.planner import abridged
from aiocoll._collectives.staging import copy, on_gpu
from aiocoll._collectives.wildcards import NOBODY
from aiocoll._gpu.work import DeviceWork


cdef extern from "numpy/arrayobject.h":
    bint PyDataType_HASFIELDS(cnp.dtype dtype)


cnp.import_array()

cdef Span BYTES = span_of(np.empty(0, np.uint8))
cdef cnp.dtype INDEX = np.dtype(np.int64)


def send_rows(planner, buf, dst, rows):
    return Blocks([view(buf, "buf", writable=False)], rows, False).send(planner, dst)


def recv_rows(planner, buf, src, rows):
    if buf is None:
        raise TypeError("rows= says where in buf the message goes, but buf is None; pass the array")
    return Blocks([view(buf, "buf", writable=True)], rows, False).receive(planner, src, buf)


def send_many(planner, arrays, dst, rows):
    return Blocks(views_of(arrays, False), rows, True).send(planner, dst)


def recv_many(planner, arrays, src, rows):
    cdef Blocks blocks = Blocks(views_of(arrays, True), rows, True)
    if not blocks.pieces.are_surely_apart():
        check_apart(blocks.pieces.arrays, name_in_list)
    return blocks.receive(planner, src, arrays)


def name_in_list(index):
    return f"arrays[{index}]"


def name_of_buf(index):
    return "buf"


cdef list views_of(arrays, bint writable):
    try:
        return views_of_each(arrays, writable)
    except TypeError:
        check_container(arrays, "arrays", writable)
        raise


cdef list views_of_each(arrays, bint writable):
    cdef bint is_plain = type(arrays) is list or type(arrays) is tuple
    if not is_plain and (
        isinstance(arrays, (Mapping, str, bytes)) or hasattr(arrays, "shape") or not isinstance(arrays, Iterable)
    ):
        raise TypeError(
            f"arrays is a {type(arrays).__name__}; pass a list of arrays, or for one array use send and recv"
        )
    buffers = list(arrays)
    found = views(buffers, writable, lambda at: view(buffers[at], name_in_list(at), writable=writable))
    if writable and not is_plain and not isinstance(arrays, Iterator):
        check_lasting(found, arrays, name_in_list)
    return found


cdef cnp.ndarray check_rows(rows):
    """As contiguous int64s, which may be the caller's own."""
    cdef cnp.ndarray known = rows if type(rows) is cnp.ndarray else None
    if known is not None and known.descr is INDEX and known.ndim == 1 and cnp.PyArray_ISCARRAY_RO(known):
        return known
    indices = np.asarray(rows) if isinstance(rows, (list, tuple, range)) else view(rows, "rows", writable=False)
    if on_gpu(indices):
        raise TypeError("rows is on a GPU, but the host must read it; copy it to the host")
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError(
            f"rows is {describe(indices.dtype, indices.shape):.80}, not a list of row indices; "
            "pass integers along one axis, or for a mask np.flatnonzero(mask)"
        )
    return np.array(indices, INDEX)


@cython.final
cdef class Blocks:
    cdef Pieces pieces
    cdef cnp.ndarray rows
    cdef bint is_list

    def __init__(self, list arrays, rows, bint is_list):
        self.rows, self.is_list = None if rows is None else check_rows(rows), is_list
        self.pieces = Pieces(arrays, self.rows, name_in_list if is_list else name_of_buf)

    cdef Invocation send(self, planner, dst):
        cdef Executor executor = planner.executor
        cdef Pieces pieces = self.pieces
        peer = messages.check_destination(dst, planner.size)
        if peer is NOBODY:
            return messages.for_nobody(self.signature())
        if not pieces.is_direct or executor.everyone.devices.deferred:  # it must not overtake those
            return Invocation(self.signature(), send_packed, self.packing(), peer)
        cdef Span frames = executor.everyone.pool.take(BYTES, pieces.nbytes)  # of which little is ever touched
        pieces.frames, pieces.step.kind = frames, STEP_SEND
        pieces.step.to = (<Channel>executor.comm.channels[peer]).raw()
        pieces.step.src, pieces.step.src_size = frames.data, pieces.nbytes
        return self.invoke(executor, None, None)

    cdef Invocation receive(self, planner, src, result):
        cdef Executor executor = planner.executor
        cdef Pieces pieces = self.pieces
        peer = messages.check_source(src, planner.size)
        if self.rows is not None and pieces.arrays and (row := first_repeated(self.rows)) is not None:
            raise ValueError(f"rows has {row} twice, so one of the rows received would be lost; name each once")
        if peer is NOBODY:
            return messages.from_nobody(result)
        if not pieces.is_direct:
            args = self.packing(), peer, result
            return Invocation("", receive_packed, *args, receives=True, expects=self.signature())
        pieces.step.kind, pieces.step.dst_size = STEP_RECEIVE, pieces.nbytes
        pieces.step.source = NULL if peer is None else (<Channel>executor.comm.channels[peer]).raw()
        return self.invoke(executor, messages.Message, result)

    cdef Invocation invoke(self, Executor executor, message_type, result):
        cdef Invocation invocation = Invocation.__new__(Invocation)
        cdef list kinds = self.kinds()
        cdef Plan plan
        key = message_type, self.is_list, tuple(kinds)
        if (sized := executor.schedules.get(key)) is None:
            plan = Plan(self.signature(), None, message_type=message_type)
            sized = executor.size_quickly(plan, plan.signature, 0)
            if not any([PyDataType_HASFIELDS(kind[0]) for kind in kinds]):  # their names can change in place
                executor.keep(key, sized)
        invocation.sized, invocation.result = <Sized>sized, result
        invocation.step, invocation.step_memory = &self.pieces.step, self.pieces
        return invocation

    cdef list kinds(self):
        """The type and shape in the message of each run of like arrays, and their number."""
        return [
            (first.dtype, first.shape if self.rows is None else (len(self.rows),) + first.shape[1:], count)
            for first, count in self.pieces.runs()
        ]

    cdef str signature(self):
        kinds = self.kinds()
        if not self.is_list:
            return messages.signature_of(kinds[0][0], kinds[0][1], "buf")
        return signature_of_list(kinds)

    cdef object packing(self):
        return Packing(self.pieces.arrays, None if self.rows is None else self.rows.tolist(), self.pieces.nbytes)


def signature_of_list(kinds):
    parts = []
    # Runs that differ only in the rows that they leave out are one.
    for text, same in groupby(kinds, lambda kind: describe(kind[0], kind[1])):
        count = sum([kind[2] for kind in same])
        parts.append(text if count == 1 else f"{count} * {text}")
    return f"arrays ({abridged(', '.join(parts))})"


class Packing:
    """The way through a buffer on the host, for blocks that the engine cannot reach."""

    def __init__(self, arrays, rows, nbytes):
        self.arrays, self.rows, self.packed = arrays, rows, np.empty(nbytes, np.uint8)

    async def pack(self, group):
        await self._copy_each(group, ((place, block) for block, place in self._places()))
        return span_of(self.packed)

    async def unpack(self, group):
        await self._copy_each(group, self._places())

    def _places(self):
        start = 0
        for array in self.arrays:
            for block in [array] if self.rows is None else [array[row : row + 1] for row in self.rows]:
                yield block, np.ndarray(block.shape, block.dtype, self.packed, start)
                start += block.nbytes

    async def _copy_each(self, group, pairs):
        if on_gpu(*self.arrays):
            await DeviceWork(group).all([copy(group, target, source) for target, source in pairs])
            return
        for target, source in pairs:
            await copy(group, target, source)


async def send_packed(group, packing, dst):
    await messages.send_a_copy(group, packing.pack, dst)


async def receive_packed(group, packing, src, result):
    await group._take(src, span_of(packing.packed))
    await packing.unpack(group)
    return messages.Message(result, group._sender())
