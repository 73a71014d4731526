"""Calls that spread what one rank has: to all alike, or a piece to each."""

from typing import Any

import numpy as np

from aiocoll._buffers import Kind, check_like, describe, made, parse, view
from aiocoll._buffers.descriptions import MAX_TEXT
from aiocoll._buffers.values import is_immutable, renew
from aiocoll._collectives.arguments import (
    Array,
    check_counts,
    check_rank,
    check_within_or_apart,
    in_elements,
    misfit,
    output_view,
    view_by_rank,
    view_of_rows,
)
from aiocoll._collectives.joined import Joined
from aiocoll._collectives.objects import share_bytes
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.plans import are_plain
from aiocoll._collectives.replicas import Replicas, replica_views
from aiocoll._collectives.stages import check_length
from aiocoll._collectives.staging import contiguous, copy, copy_to_all, workspace
from aiocoll._collectives.uneven import Rows
from aiocoll._engine.plans import Invocation, Plan
from aiocoll.algorithms import Group, Span
from aiocoll.algorithms._selection import Algorithm
from aiocoll_transports.devices.dtypes import same_type
from aiocoll_transports.errors import TransportError


def barrier(planner: Planner, algorithm: object) -> Invocation:
    chosen = planner.choose("barrier", algorithm, 0)
    signature = planner.signature("barrier", algorithm=chosen.name)
    return Plan(signature, chosen.run, is_recordable=chosen.is_recordable).on()


def broadcast(planner: Planner, buf: object, root: object, algorithm: object) -> Invocation:
    root = check_rank(root, "root", planner.size)
    written = planner.rank != root or (isinstance(buf, Replicas) and len(buf) > 1)
    if not is_immutable(buf):
        first, *others = replica_views(buf, "buf", writable=written)
    elif written:
        (_, first, buf), others = renew(buf, "buf"), []
    else:
        first, others = view(buf, "buf", writable=False), []
    choice = planner.prepare("broadcast", algorithm, first, first.itemsize, root=root)
    run = choice.algorithm.run
    if not others and are_plain(first):
        return choice.plan(lambda group, span: run(group, span, root)).on(first, result=buf)
    args = choice.algorithm, first, root, *others
    return planner.gpu_chunks.offer(Invocation(choice.signature, broadcast_array, *args, result=buf), first)


async def broadcast_array(
    group: Group, algorithm: Algorithm, array: Array, root: int, *replicas: Array
) -> None:
    if group.rank == root:
        await algorithm.run(group, await contiguous(group, array), root)
    else:
        work = workspace(group, array)
        await algorithm.run(group, Span.of(work), root)
        await copy(group, array, work)
    if replicas:
        await copy_to_all(group, [array, *replicas], array)


def scatter(
    planner: Planner, buf: object, root: object, out: object, like: object, algorithm: object
) -> Invocation:
    call = _Scatter(planner, root, out, check_like(like, buf), algorithm)
    signature = planner.signature("scatter", root=call.root, algorithm=call.algorithm.name)
    if planner.rank != call.root:
        _check_absent("buf", buf, planner.rank, call.root)
        return Invocation(signature, call.receive_row)
    source = view_by_rank(buf, planner.size, "scatterv")
    if out is None:
        target, result = call.kind.new(source.shape[1:], source.dtype)
    else:
        target, result = output_view(out, source.dtype, source.shape[1:]), out
    return Invocation(
        signature, call.send, source, None, target, check_within_or_apart(source, target), result=result
    )


def scatterv(
    planner: Planner, buf: object, counts: object, root: object, out: object, like: object, algorithm: object
) -> Invocation:
    if isinstance(buf, list | tuple) and planner.rank == check_rank(root, "root", planner.size):
        joined = Joined(buf, counts, planner.size)
        like = joined.kind if like is None else like
        return joined.before(scatterv(planner, joined.array, joined.counts, root, out, like, algorithm))
    call = _Scatter(planner, root, out, check_like(like, buf), algorithm)
    signature = planner.signature("scatterv", root=call.root, algorithm=call.algorithm.name)
    if planner.rank != call.root:
        _check_absent("buf", buf, planner.rank, call.root)
        _check_absent("counts", counts, planner.rank, call.root)
        return Invocation(signature, call.receive_rows)
    source = view_of_rows(buf)
    rows = check_counts(counts, planner.size, len(source))
    target, result = Rows(source.dtype, source.shape[1:], out, call.kind).take(rows[call.root])
    return Invocation(
        signature, call.send, source, rows, target, check_within_or_apart(source, target), result=result
    )


def _check_absent(argument: str, value: object, rank: int, root: int) -> None:
    if value is not None:
        raise TypeError(
            f"{argument} is for the root, rank {root}, but rank {rank} gave a {type(value).__name__}; "
            "pass None here, and any buffer for the result as out="
        )


class _Scatter:
    """The root first tells its buffer's type and shape, and for `scatterv` each rank its rows."""

    def __init__(self, planner: Planner, root: object, out: object, kind: Kind, algorithm: object) -> None:
        self.planner, self.out, self.kind = planner, out, kind
        self.root = check_rank(root, "root", planner.size)
        self.algorithm = planner.choose("scatter", algorithm, 0)
        self.target = None if out is None else view(out, "out", writable=True)

    async def send(
        self, group: Group, source: Array, rows: tuple[int, ...] | None, target: Array, in_use: bool
    ) -> None:
        description = describe(source.dtype, source.shape).encode()
        await share_bytes(group, self.planner, description, self.root, MAX_TEXT)
        data = await contiguous(group, source)
        if rows is None:
            pieces = data.split(group.size)
        else:
            counts = Span.of(np.array(rows, np.int64)).split(group.size)
            await self.algorithm.run(group, counts, group.scratch(counts[0]), self.root)
            pieces = data.cut(in_elements(rows, source))
        await self._fill(group, target, pieces, in_use)

    async def receive_row(self, group: Group) -> object:
        dtype, shape = await self._hear_description(group)
        target, result = self.kind.new(shape[1:], dtype) if self.target is None else (self.target, self.out)
        if not same_type(target.dtype, dtype) or target.shape != shape[1:]:
            raise misfit(target, dtype, shape[1:])
        await self._fill(group, target)
        return made(result)

    async def receive_rows(self, group: Group) -> object:
        dtype, shape = await self._hear_description(group)
        rows = Rows(dtype, shape[1:], self.out, self.kind)
        count = np.empty(1, np.int64)
        await self.algorithm.run(group, None, Span.of(count), self.root)
        target, result = rows.take(check_length(count.item(), shape[0], "rows"))
        await self._fill(group, target)
        return made(result)

    async def _hear_description(self, group: Group) -> tuple[np.dtype[Any], tuple[int, ...]]:
        text = await share_bytes(group, self.planner, b"", self.root, MAX_TEXT)
        try:
            return parse(text.decode())
        except ValueError as error:
            raise TransportError(f"the root sent a type and shape that make no sense: {error}") from None

    async def _fill(
        self, group: Group, target: Array, pieces: list[Span] | None = None, in_use: bool = False
    ) -> None:
        work = workspace(group, target, in_use=in_use)
        await self.algorithm.run(group, pieces, Span.of(work), self.root)
        await copy(group, target, work)
