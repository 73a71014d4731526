"""Calls in which a rank gets a piece of the same shape from every rank."""

import math
from functools import partial

import numpy as np

from aiocoll._buffers import check_lasting, kind_of, view
from aiocoll._collectives.arguments import (
    Array,
    check_apart,
    check_rank,
    check_within_or_apart,
    misfit,
    output_view,
    overlap,
    same_elements,
    view_by_rank,
)
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.plans import Shape, are_plain
from aiocoll._collectives.staging import contiguous, copy, spare, workspace
from aiocoll._engine.plans import Invocation
from aiocoll.algorithms import Group, Span
from aiocoll.algorithms._selection import Algorithm


def allgather(planner: Planner, buf: object, out: object, algorithm: object) -> Invocation:
    source = view(buf, "buf", writable=False)
    target, result = _stack(planner.size, buf, source, out)
    choice = planner.prepare("allgather", algorithm, source, source.itemsize * planner.size)
    chosen, counts = choice.algorithm, [source.size] * planner.size
    if isinstance(target, list):
        invocation = Invocation(choice.signature, _allgather_apart, chosen, source, target, result=result)
        return planner.gpu_chunks.offer(invocation, source, *target)
    if are_plain(source, target):
        if not overlap(source, target):
            plan = choice.plan(partial(allgather_body, chosen), fit=partial(_fit_stack, planner.size))
            return plan.on(source, target, result=result)
        if same_elements(source, target[planner.rank, ...]):
            return choice.plan(partial(_from_own_piece, chosen)).on(target, result=result)
    invocation = Invocation(choice.signature, allgather_array, chosen, source, target, counts, result=result)
    return planner.gpu_chunks.offer(invocation, source, target)


def gather(planner: Planner, buf: object, root: object, out: object, algorithm: object) -> Invocation:
    root = check_rank(root, "root", planner.size)
    source = view(buf, "buf", writable=False)
    choice = planner.prepare("gather", algorithm, source, source.itemsize * planner.size, root=root)
    chosen, signature = choice.algorithm, choice.signature
    body = partial(_gather_body, chosen, root)
    if planner.rank != root:
        if are_plain(source):
            return choice.plan(body).on(source)
        return Invocation(signature, contribute, chosen, source, root)
    target, result = _stack(planner.size, buf, source, out)
    if isinstance(target, list):
        return Invocation(signature, _gather_apart, chosen, source, target, result=result)
    if are_plain(source, target) and not overlap(source, target):
        return choice.plan(body, fit=partial(_fit_stack, planner.size)).on(source, target, result=result)
    return Invocation(
        signature, gather_array, chosen, source, target, [source.size] * planner.size, result=result
    )


def alltoall(planner: Planner, buf: object, out: object, algorithm: object) -> Invocation:
    source = view_by_rank(buf, planner.size, "alltoallv")
    if out is None:
        (target, out), in_use = kind_of(buf).new(source.shape, source.dtype), False
    else:
        target = _as_stack(out, source[0, ...], planner.size)
        in_use = check_within_or_apart(source, target)
    choice = planner.prepare("alltoall", algorithm, source, source.itemsize)
    chosen, counts = choice.algorithm, [source.size // planner.size] * planner.size
    if are_plain(source, target) and not in_use:
        plan = choice.plan(partial(alltoall_body, chosen), fit=partial(_fit_rows, planner.size))
        return plan.on(source, target, result=out)
    return Invocation(
        choice.signature, alltoall_array, chosen, source, counts, target, counts, in_use, result=out
    )


def _stack_shapes(size: int, piece: Shape) -> list[Shape]:
    """With a row for each rank, flat, or the pieces joined along their first axis."""
    joined = [(size * piece[0], *piece[1:])] if piece else []
    return [(size, *piece), (size * math.prod(piece),), *joined]


def _fit_stack(size: int, piece: Shape, out: Shape | None) -> tuple[Shape, tuple[()]] | None:
    return ((size, *piece), ()) if out is None or out in _stack_shapes(size, piece) else None


def _fit_rows(size: int, shape: Shape, out: Shape | None) -> tuple[Shape, tuple[()]] | None:
    return _fit_stack(size, shape[1:], out) if shape[:1] == (size,) else None


def _stack(size: int, buf: object, source: Array, out: object) -> tuple[Array | list[Array], object]:
    """Where `size` pieces like `source` go, and what the call returns."""
    if out is None:
        return kind_of(buf).new((size, *source.shape), source.dtype)
    if not isinstance(out, list | tuple):
        target = _as_stack(out, source, size)
        check_within_or_apart(source, target)
        return target, out
    if len(out) != size:
        raise ValueError(f"out is a list of {len(out)} but there are {size} ranks; pass one array for each")
    targets = [
        output_view(piece, source.dtype, source.shape, f"out[{rank}]") for rank, piece in enumerate(out)
    ]
    if type(out) not in (list, tuple):
        check_lasting(targets, out, "out[{}]".format)
    check_apart(targets, "out[{}]".format)
    for rank, target in enumerate(targets):
        check_within_or_apart(source, target, f"out[{rank}]")
    return targets, out


def _as_stack(out: object, piece: Array, size: int) -> Array:
    """`out` with a row for each rank."""
    target, shape = view(out, "out", writable=True), (size, *piece.shape)
    if target.dtype != piece.dtype or target.shape not in _stack_shapes(size, piece.shape):
        raise misfit(target, piece.dtype, shape)
    return target.reshape(shape)  # at most splits an axis, so it is a view whatever the strides


# Bodies


async def allgather_body(algorithm: Algorithm, group: Group, src: Span, dst: Span) -> None:
    await algorithm.run(group, src, [len(src)] * group.size, dst)


async def _from_own_piece(algorithm: Algorithm, group: Group, whole: Span) -> None:
    await allgather_body(algorithm, group, whole.split(group.size)[group.rank], whole)


async def _gather_body(
    algorithm: Algorithm, root: int, group: Group, src: Span, dst: Span | None = None
) -> None:
    await algorithm.run(group, src, None if dst is None else dst.split(group.size), root)


async def alltoall_body(algorithm: Algorithm, group: Group, src: Span, dst: Span) -> None:
    await algorithm.run(group, src.split(group.size), dst.split(group.size))


async def allgather_numbers(group: Group, planner: Planner, *numbers: int) -> Array:
    """Every rank's 64-bit `numbers`, a row each."""
    table = np.empty((group.size, len(numbers)), np.int64)
    table[group.rank] = numbers
    algorithm = planner.choose("allgather", "auto", table.nbytes)
    await algorithm.run(group, Span.of(table[group.rank]), [len(numbers)] * group.size, Span.of(table))
    return table


# Staging, and pieces of different lengths


async def allgather_array(
    group: Group, algorithm: Algorithm, source: Array, target: Array, counts: list[int]
) -> None:
    work = workspace(group, target)
    whole, start = Span.of(work), sum(counts[: group.rank])
    src = await contiguous(group, source)
    if src._overlaps(whole):  # it may lie where another piece goes
        await group.local(own := whole[start : start + source.size], src)
        src = own
    await algorithm.run(group, src, counts, whole)
    if work is not target:
        await copy(group, target, work)


async def _allgather_apart(group: Group, algorithm: Algorithm, source: Array, targets: list[Array]) -> None:
    work = spare(group, targets[0], (group.size, *source.shape), source.dtype)
    await allgather_array(group, algorithm, source, work, [source.size] * group.size)
    for rank, target in enumerate(targets):
        await copy(group, target, work[rank, ...])


async def contribute(group: Group, algorithm: Algorithm, source: Array, root: int) -> None:
    await algorithm.run(group, await contiguous(group, source), None, root)


async def gather_array(
    group: Group, algorithm: Algorithm, source: Array, target: Array, counts: list[int]
) -> None:
    work = workspace(group, target)
    await _collect(group, algorithm, source, Span.of(work).cut(counts))
    await copy(group, target, work)


async def _gather_apart(group: Group, algorithm: Algorithm, source: Array, targets: list[Array]) -> None:
    works = [workspace(group, target) for target in targets]
    await _collect(group, algorithm, source, [Span.of(work) for work in works])
    for target, work in zip(targets, works, strict=True):
        await copy(group, target, work)


async def _collect(group: Group, algorithm: Algorithm, source: Array, pieces: list[Span]) -> None:
    own = pieces[group.rank]
    await group.local(own, await contiguous(group, source))  # first, for it may lie where another piece goes
    await algorithm.run(group, own, pieces, group.rank)


async def alltoall_array(
    group: Group,
    algorithm: Algorithm,
    source: Array,
    sent: list[int],
    target: Array,
    received: list[int],
    in_use: bool,
) -> None:
    work = workspace(group, target, in_use=in_use)
    outgoing = await contiguous(group, source)
    await algorithm.run(group, outgoing.cut(sent), Span.of(work).cut(received))
    if work is not target:
        await copy(group, target, work)
