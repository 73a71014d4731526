"""Calls in which a rank gets a piece of the same shape from every rank."""

from collections.abc import Coroutine
from typing import Any

from aiocoll._buffers import check_lasting, kind_of, view
from aiocoll._collectives.arguments import (
    Array,
    check_apart,
    check_rank,
    check_within_or_apart,
    misfit,
    output_view,
    view_by_rank,
)
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.plans import plan_filling
from aiocoll._collectives.staging import contiguous, copy, spare, workspace
from aiocoll._engine.operation import Plan
from aiocoll.algorithms import Group, Span
from aiocoll.algorithms._selection import Algorithm


def allgather(planner: Planner, buf: object, out: object, algorithm: object) -> Plan:
    source = view(buf, "buf", writable=False)
    target, result = _stack(planner.size, buf, source, out)
    chosen, signature = planner.prepare("allgather", algorithm, source.nbytes * planner.size, source)
    if isinstance(target, list):
        return Plan(signature, _allgather_apart, chosen, source, target, result=result)
    run, counts = chosen.run, [source.size] * planner.size
    return plan_filling(
        result,
        signature,
        allgather_array,
        *(chosen, source, target, counts),
        routine=lambda group, src, dst: run(group, src, counts, dst),
    )


def gather(planner: Planner, buf: object, root: object, out: object, algorithm: object) -> Plan:
    root = check_rank(root, "root", planner.size)
    source = view(buf, "buf", writable=False)
    chosen, signature = planner.prepare("gather", algorithm, source.nbytes * planner.size, source, root=root)
    run = chosen.run

    def routine(group: Group, src: Span, dst: Span | None = None) -> Coroutine[Any, Any, None]:
        return run(
            group, src, dst.split(group.size) if dst is not None and group.rank == root else None, root
        )

    if planner.rank != root:
        return Plan(signature, contribute, chosen, source, root, routine=routine)
    target, result = _stack(planner.size, buf, source, out)
    if isinstance(target, list):
        return Plan(signature, _gather_apart, chosen, source, target, result=result)
    args = chosen, source, target, [source.size] * planner.size
    return plan_filling(result, signature, gather_array, *args, routine=routine)


def alltoall(planner: Planner, buf: object, out: object, algorithm: object) -> Plan:
    source = view_by_rank(buf, planner.size, "alltoallv")
    if out is None:
        (target, out), in_use = kind_of(buf).new(source.shape, source.dtype), False
    else:
        target = _as_stack(out, source[0, ...], planner.size)
        in_use = check_within_or_apart(source, target)
    chosen, signature = planner.prepare("alltoall", algorithm, source.nbytes, source)
    run, counts = chosen.run, [source.size // planner.size] * planner.size
    return plan_filling(
        out,
        signature,
        alltoall_array,
        *(chosen, source, counts, target, counts, in_use),
        routine=lambda group, src, dst: run(group, src.cut(counts), dst.cut(counts)),
    )


def _stack(size: int, buf: object, source: Array, out: object) -> tuple[Array | list[Array], object]:
    """Where `size` pieces like `source` go, and what the call gives."""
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
    """`out` with a row for each rank. It may be flat, or the pieces joined along their first axis."""
    target, shape = view(out, "out", writable=True), (size, *piece.shape)
    if target.dtype == piece.dtype:
        if target.shape == shape:
            return target
        joined = (size * len(piece), *piece.shape[1:]) if piece.ndim else None
        if target.shape in ((size * piece.size,), joined):
            return target.reshape(shape)  # only splits an axis, so it is a view whatever the strides
    raise misfit(target, piece.dtype, shape)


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
