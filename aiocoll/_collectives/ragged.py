"""Calls whose pieces differ in length. The lengths travel first, and are checked before any allocation."""

import math
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from aiocoll._buffers import Kind, describe, kind_of, made, view
from aiocoll._buffers.descriptions import MAX_BYTES
from aiocoll._buffers.libraries import imported
from aiocoll._collectives.arguments import (
    Array,
    check_counts,
    check_rank,
    check_within_or_apart,
    misfit,
    view_of_rows,
)
from aiocoll._collectives.gather import (
    allgather_array,
    allgather_body,
    alltoall_array,
    alltoall_body,
    contribute,
    gather_array,
)
from aiocoll._collectives.heads import HeadRound, check_length
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.plans import Shape
from aiocoll._collectives.staging import on_gpu
from aiocoll._engine.plans import Invocation
from aiocoll.algorithms import Group
from aiocoll.algorithms._selection import Algorithm
from aiocoll_transports.devices.dtypes import same_type
from aiocoll_transports.errors import TransportError

_ANY_ROWS: Any = "*"


class Ragged(NamedTuple):
    """Pieces of different lengths, one from each rank."""

    data: Any
    """The pieces end to end along the first axis."""
    counts: tuple[int, ...]
    """The rows of each piece."""

    def split(self) -> list[Any]:
        """Each rank's piece, as a view of `data`."""
        return [self.data[start:stop] for start, stop in pairwise(accumulate(self.counts, initial=0))]


class Rows:
    """Room for a number of rows that is not known yet: the start of `out`, or new memory."""

    def __init__(self, dtype: np.dtype[Any], row_shape: tuple[int, ...], out: Any, kind: Kind) -> None:
        self.dtype, self.row_shape, self.out, self.kind = dtype, row_shape, out, kind
        self.limit = MAX_BYTES // math.prod(filter(None, (dtype.itemsize, *row_shape)))
        self.room = room = None if out is None else view(out, "out", writable=True)
        if room is None:
            kind.check(dtype)
        elif not same_type(room.dtype, dtype) or not room.ndim or room.shape[1:] != row_shape:
            raise misfit(room, dtype, (_ANY_ROWS, *row_shape))

    def in_elements(self, counts: tuple[int, ...]) -> list[int]:
        width = math.prod(self.row_shape)
        return [count * width for count in counts]

    def take(self, count: int) -> tuple[Array, Any]:
        """`count` rows, as an array and as the caller's kind of array, which may be `Unmade`."""
        if count > self.limit:
            raise TransportError(f"the peers announced {count} rows, which is more than {MAX_BYTES} bytes")
        if self.room is None:
            return self.kind.new((count, *self.row_shape), self.dtype)
        if count > len(self.room):
            raise ValueError(
                f"out has {len(self.room)} rows but the result has {count}; pass a larger out, or none"
            )
        array = self.room[:count]
        if count == len(self.room) and hasattr(self.out, "shape"):
            return array, self.out
        out: Any = self.out
        if on_gpu(array):
            return array, out[:count]
        if isinstance(self.out, imported("torch", "Tensor")):  # a view of `array` would keep it from resizing
            return array, out.detach()[:count]
        return array, kind_of(self.out).wrap(array)


class _Allgatherv:
    """All of the call that stays the same for rows of one type and shape."""

    def __init__(self, planner: Planner, algorithm: object, dtype: np.dtype[Any], row_shape: Shape) -> None:
        name = planner.asked_for("allgather", algorithm)
        self.signature = planner.signature("allgatherv", _operand(dtype, row_shape), algorithm=name)
        self.heads = HeadRound(planner, "allgather", "auto", allgather_body, sent=1)
        self.choose = planner.chooser("allgather", algorithm)

    async def run(self, group: Group, source: Array, rows: Rows) -> Ragged:
        heads = self.heads.new([len(source)])
        await heads.exchange(group)
        counts = heads.lengths(rows.limit, "rows")
        target, data = rows.take(sum(counts))
        await allgather_array(group, self.choose(target.nbytes), source, target, rows.in_elements(counts))
        return Ragged(made(data), counts)


class _Alltoallv:
    def __init__(self, planner: Planner, algorithm: object, dtype: np.dtype[Any], row_shape: Shape) -> None:
        self.algorithm = chosen = planner.choose("alltoall", algorithm, 0)
        self.signature = planner.signature("alltoallv", _operand(dtype, row_shape), algorithm=chosen.name)
        self.heads = HeadRound(planner, "alltoall", algorithm, alltoall_body, sent=planner.size)

    async def run(
        self, group: Group, source: Array, sent: tuple[int, ...], rows: Rows, in_use: bool
    ) -> Ragged:
        heads = self.heads.new(sent)
        await heads.exchange(group)
        counts = heads.lengths(rows.limit, "rows")
        target, data = rows.take(sum(counts))
        outgoing, incoming = rows.in_elements(sent), rows.in_elements(counts)
        await alltoall_array(group, self.algorithm, source, outgoing, target, incoming, in_use)
        return Ragged(made(data), counts)


def allgatherv(planner: Planner, buf: object, out: object, algorithm: object) -> Invocation:
    source = view_of_rows(buf)
    rows, _ = _rows_like(buf, source, out)
    call = planner.cached(_Allgatherv, algorithm, rows.dtype, rows.row_shape)
    return Invocation(call.signature, call.run, source, rows)


def alltoallv(planner: Planner, buf: object, counts: object, out: object, algorithm: object) -> Invocation:
    source = view_of_rows(buf)
    sent = check_counts(counts, planner.size, len(source))
    rows, in_use = _rows_like(buf, source, out)
    call = planner.cached(_Alltoallv, algorithm, rows.dtype, rows.row_shape)
    return Invocation(call.signature, call.run, source, sent, rows, in_use)


def gatherv(planner: Planner, buf: object, root: object, out: object, algorithm: object) -> Invocation:
    root = check_rank(root, "root", planner.size)
    source = view_of_rows(buf)
    chosen = planner.choose("gather", algorithm, 0)
    operand = _operand(source.dtype, source.shape[1:])
    signature = planner.signature("gatherv", operand, root=root, algorithm=chosen.name)
    if planner.rank != root:
        return Invocation(signature, _contribute_rows, chosen, source, root)
    return Invocation(signature, _gatherv, chosen, source, _rows_like(buf, source, out)[0])


def _operand(dtype: np.dtype[Any], row_shape: Shape) -> str:
    return describe(dtype, (_ANY_ROWS, *row_shape))


def _rows_like(buf: object, source: Array, out: object) -> tuple[Rows, bool]:
    """Room for rows like those of `source`, and whether it shares memory with them."""
    rows = Rows(source.dtype, source.shape[1:], out, kind_of(buf))
    return rows, rows.room is not None and check_within_or_apart(source, rows.room)


async def _contribute_rows(group: Group, algorithm: Algorithm, source: Array, root: int) -> None:
    await contribute(group, algorithm, np.array(len(source), np.int64), root)
    await contribute(group, algorithm, source, root)


async def _gatherv(group: Group, algorithm: Algorithm, source: Array, rows: Rows) -> Ragged:
    announced = np.empty(group.size, np.int64)
    await gather_array(group, algorithm, np.array(len(source), np.int64), announced, [1] * group.size)
    counts = tuple([check_length(count, rows.limit, "rows") for count in announced.tolist()])
    target, data = rows.take(sum(counts))
    await gather_array(group, algorithm, source, target, rows.in_elements(counts))
    return Ragged(made(data), counts)
