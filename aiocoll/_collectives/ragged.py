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
    in_elements,
    misfit,
    view_of_rows,
)
from aiocoll._collectives.gather import allgather_array, alltoall_array, contribute, gather_array
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.staging import on_gpu
from aiocoll._engine.plans import Invocation
from aiocoll.algorithms import Group, Span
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


def check_claims(claims: Array, limit: int, unit: str) -> tuple[int, ...]:
    """Lengths that peers sent, as ints."""
    lengths = tuple(claims.tolist())
    if min(lengths) < 0 or max(lengths) > limit:
        absurd = next(length for length in lengths if not 0 <= length <= limit)
        raise TransportError(f"a peer announced {absurd} {unit}, but there can be from 0 to {limit}")
    return lengths


async def allgather_numbers(group: Group, planner: Planner, *numbers: int) -> Array:
    """Every rank's 64-bit `numbers`, a row each."""
    table = np.empty((group.size, len(numbers)), np.int64)
    table[group.rank] = numbers
    algorithm = planner.choose("allgather", "auto", table.nbytes)
    await algorithm.run(group, Span.of(table[group.rank]), [len(numbers)] * group.size, Span.of(table))
    return table


def allgatherv(planner: Planner, buf: object, out: object, algorithm: object) -> Invocation:
    source = view_of_rows(buf)
    rows, _ = _rows_like(buf, source, out)
    name = planner.asked_for("allgather", algorithm)
    return Invocation(
        planner.signature("allgatherv", _operand(source), algorithm=name),
        _allgatherv,
        planner,
        algorithm,
        source,
        rows,
    )


def gatherv(planner: Planner, buf: object, root: object, out: object, algorithm: object) -> Invocation:
    root = check_rank(root, "root", planner.size)
    source = view_of_rows(buf)
    chosen = planner.choose("gather", algorithm, 0)
    signature = planner.signature("gatherv", _operand(source), root=root, algorithm=chosen.name)
    if planner.rank != root:
        return Invocation(signature, _contribute_rows, chosen, source, root)
    return Invocation(signature, _gatherv, chosen, source, _rows_like(buf, source, out)[0])


def alltoallv(planner: Planner, buf: object, counts: object, out: object, algorithm: object) -> Invocation:
    source = view_of_rows(buf)
    sent = check_counts(counts, planner.size, len(source))
    chosen = planner.choose("alltoall", algorithm, 0)
    signature = planner.signature("alltoallv", _operand(source), algorithm=chosen.name)
    return Invocation(signature, _alltoallv, chosen, source, sent, *_rows_like(buf, source, out))


def _operand(source: Array) -> str:
    return describe(source.dtype, (_ANY_ROWS, *source.shape[1:]))


def _rows_like(buf: object, source: Array, out: object) -> tuple[Rows, bool]:
    """Room for rows like those of `source`, and whether it shares memory with them."""
    rows = Rows(source.dtype, source.shape[1:], out, kind_of(buf))
    return rows, rows.room is not None and check_within_or_apart(source, rows.room)


def _land(rows: Rows, claims: Array) -> tuple[Array, list[int], Ragged]:
    counts = check_claims(claims, rows.limit, "rows")
    target, data = rows.take(sum(counts))
    return target, in_elements(counts, target), Ragged(data, counts)


def _made(result: Ragged) -> Ragged:
    return Ragged(made(result.data), result.counts)


async def _allgatherv(group: Group, planner: Planner, algorithm: object, source: Array, rows: Rows) -> Ragged:
    target, counts, result = _land(rows, (await allgather_numbers(group, planner, len(source)))[:, 0])
    await allgather_array(
        group, planner.choose("allgather", algorithm, target.nbytes), source, target, counts
    )
    return _made(result)


async def _contribute_rows(group: Group, algorithm: Algorithm, source: Array, root: int) -> None:
    await contribute(group, algorithm, np.array(len(source), np.int64), root)
    await contribute(group, algorithm, source, root)


async def _gatherv(group: Group, algorithm: Algorithm, source: Array, rows: Rows) -> Ragged:
    claims = np.empty(group.size, np.int64)
    await gather_array(group, algorithm, np.array(len(source), np.int64), claims, [1] * group.size)
    target, counts, result = _land(rows, claims)
    await gather_array(group, algorithm, source, target, counts)
    return _made(result)


async def _alltoallv(
    group: Group, algorithm: Algorithm, source: Array, sent: tuple[int, ...], rows: Rows, in_use: bool
) -> Ragged:
    claims = np.empty(group.size, np.int64)
    await algorithm.run(
        group, Span.of(np.array(sent, np.int64)).split(group.size), Span.of(claims).split(group.size)
    )
    target, received, result = _land(rows, claims)
    await alltoall_array(group, algorithm, source, in_elements(sent, source), target, received, in_use)
    return _made(result)
