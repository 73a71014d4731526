"""Calls that reduce. `sources` and `targets` are lists for the sake of `Replicas`."""

from collections.abc import Sequence

from aiocoll._buffers import Unmade, kind_of, made, view
from aiocoll._collectives.arguments import (
    Array,
    check_counts,
    check_rank,
    check_same_or_apart,
    check_within_or_apart,
    in_elements,
    misfit,
    overlap,
    same_elements,
    view_of_rows,
)
from aiocoll._collectives.operators import Reduction, check_reduction
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.plans import plan_filling
from aiocoll._collectives.replicas import Replicas, replica_views
from aiocoll._collectives.staging import contiguous, copy, copy_to_all, on_gpu, steps, workspace
from aiocoll._engine.operation import Plan
from aiocoll._gpu import nccl
from aiocoll._gpu.work import Work
from aiocoll.algorithms import Group, Span
from aiocoll.algorithms._blocks import block_size
from aiocoll.algorithms._presets import PRESETS
from aiocoll.algorithms._selection import Algorithm
from aiocoll_transports.devices.memory import STEP_BYTES


def allreduce(
    planner: Planner,
    buf: object,
    op: object,
    out: object,
    accumulate: object,
    algorithm: object,
    base: object,
) -> Plan:
    sources = replica_views(buf, "buf", writable=out is None)
    targets = _targets(sources, out)
    reduction = check_reduction(op, sources[0].dtype, accumulate)
    chosen, signature = _prepare(planner, "allreduce", algorithm, reduction, sources, base)
    return _plan_in_place(
        signature, chosen, reduction, sources, targets, planner.size, buf if out is None else out
    )


def scan(
    planner: Planner, buf: object, op: object, out: object, accumulate: object, algorithm: object
) -> Plan:
    sources = [view(buf, "buf", writable=out is None)]
    targets = _targets(sources, out)
    reduction = check_reduction(op, sources[0].dtype, accumulate)
    chosen, signature = _prepare(planner, "scan", algorithm, reduction, sources)
    return _plan_in_place(
        signature, chosen, reduction, sources, targets, planner.rank + 1, buf if out is None else out
    )


def _plan_in_place(
    signature: str,
    algorithm: Algorithm,
    reduction: Reduction,
    sources: list[Array],
    targets: list[Array],
    ranks: int,
    result: object,
) -> Plan:
    async def routine(group: Group, buf: Span, out: Span | None = None) -> None:
        if out is not None:
            await group.local(out, buf)
            buf = out
        await algorithm.run(group, buf)
        if reduction.averages:
            await reduction.finish(group, buf._elements, ranks)

    is_bare = targets is sources and not reduction.averages
    repeated = algorithm.run if is_bare else routine
    return Plan(
        signature,
        reduce_in_place,
        *(algorithm, reduction, sources, targets, ranks),
        reducer=reduction.reducer,
        result=result,
        routine=None if reduction.accumulate or algorithm.name in PRESETS else repeated,
    )


def reduce(
    planner: Planner,
    buf: object,
    root: object,
    op: object,
    out: object,
    accumulate: object,
    algorithm: object,
) -> Plan:
    root = check_rank(root, "root", planner.size)
    is_root = planner.rank == root
    sources = [view(buf, "buf", writable=is_root and out is None)]
    targets = _targets(sources, out) if is_root else []
    reduction = check_reduction(op, sources[0].dtype, accumulate)
    chosen, signature = _prepare(planner, "reduce", algorithm, reduction, sources, root=root)

    async def routine(group: Group, src: Span, dst: Span | None = None) -> None:
        total = src if dst is None else dst
        await chosen.run(group, src, total if is_root else None, root)
        if is_root and reduction.averages:
            await reduction.finish(group, total._elements, group.size)

    return Plan(
        signature,
        _reduce,
        *(chosen, reduction, sources[0], targets, root),
        reducer=reduction.reducer,
        result=None if not is_root else buf if out is None else out,
        routine=None if reduction.accumulate else routine,
    )


def reduce_scatter(
    planner: Planner,
    buf: object,
    op: object,
    counts: object,
    out: object,
    accumulate: object,
    algorithm: object,
) -> Plan:
    sources = replica_views(buf, "buf", writable=False)
    first = view_of_rows(sources[0])
    each, longer = divmod(len(first), planner.size)
    even = (each + 1,) * longer + (each,) * (planner.size - longer)
    rows = even if counts is None else check_counts(counts, planner.size, len(first))
    shape = (rows[planner.rank], *first.shape[1:])
    in_use = False
    if out is not None:
        targets = _outputs(out, first, shape)
        aliased = [check_within_or_apart(source, target) for target in targets for source in sources]
        if aliased[0]:
            start = sum(rows[: planner.rank])
            in_use = not same_elements(first[start : start + shape[0]], targets[0])
    elif isinstance(buf, Replicas):
        pieces = [kind_of(replica).new(shape, first.dtype) for replica in buf]
        targets, out = (
            [target for target, _ in pieces],
            Unmade(lambda: Replicas(made(each) for _, each in pieces)),
        )
    else:
        target, out = kind_of(buf).new(shape, first.dtype)
        targets = [target]
    reduction = check_reduction(op, first.dtype, accumulate)
    chosen, signature = _prepare(
        planner, "reduce_scatter", algorithm, reduction, sources, counts=None if rows == even else rows
    )
    elements = in_elements(rows, first)

    async def routine(group: Group, src: Span, dst: Span) -> None:
        await chosen.run(group, src, elements, dst)
        if reduction.averages:
            await reduction.finish(group, dst._elements, group.size)

    return plan_filling(
        out,
        signature,
        _reduce_scatter,
        *(chosen, reduction, sources, elements, targets, in_use),
        reducer=reduction.reducer,
        routine=None if reduction.accumulate else routine,
    )


def _prepare(
    planner: Planner,
    collective: str,
    algorithm: object,
    reduction: Reduction,
    sources: list[Array],
    base: object = None,
    root: int | None = None,
    counts: tuple[int, ...] | None = None,
) -> tuple[Algorithm, str]:
    return planner.prepare(
        collective,
        algorithm,
        sources[0].size * reduction.dtype.itemsize,
        sources[0],
        base,
        root=root,
        op=reduction.name,
        accumulate=reduction.accumulate,
        counts=counts,
        # Only a mean depends on how many replicas the other ranks have.
        replicas=len(sources) if reduction.averages and len(sources) > 1 else None,
    )


def _outputs(out: object, source: Array, shape: tuple[int, ...]) -> list[Array]:
    targets = replica_views(out, "out", writable=True)
    if targets[0].dtype != source.dtype or targets[0].shape != shape:
        raise misfit(targets[0], source.dtype, shape)
    return targets


def _targets(sources: list[Array], out: object) -> list[Array]:
    if out is None:
        return sources
    targets = _outputs(out, sources[0], sources[0].shape)
    for place, target in enumerate(targets):
        for index, source in enumerate(sources):
            if index == place:
                check_same_or_apart(source, target)
            elif overlap(source, target):
                raise ValueError(f"out overlaps buf[{index}]; pass buf itself, or memory apart from it")
    return targets


async def reduce_in_place(
    group: Group,
    algorithm: Algorithm,
    reduction: Reduction,
    sources: list[Array],
    targets: list[Array],
    ranks: int,
) -> None:
    """Run an algorithm that replaces its buffer with the reduction over so many `ranks`."""
    preset = PRESETS.get(algorithm.name)
    count = len(sources)

    async def reduce_block(arrays: Sequence[Array]) -> None:
        inputs, outputs = arrays[:count], arrays[count:]
        if preset and preset.on_host and on_gpu(*arrays):
            work = await _combine_on_host(Work(group), reduction, inputs)
        else:
            work = workspace(group, outputs[0], reduction.dtype)
            await _combine(group, work, inputs)
        await algorithm.run(group, Span.of(work))
        await _deliver(group, reduction, work, ranks * count, outputs)

    if preset and preset.pipelined:
        # A block for each of the three stages keeps the GPUs and the network busy at once.
        await group.pipeline(steps(*sources, *targets, nbytes=block_size(group)), reduce_block, depth=3)
    else:
        await reduce_block([*sources, *targets])


async def _reduce(
    group: Group, algorithm: Algorithm, reduction: Reduction, source: Array, targets: list[Array], root: int
) -> None:
    src = await contiguous(group, source, reduction.dtype)
    if not targets:
        await algorithm.run(group, src, None, root)
        return
    work = workspace(group, targets[0], reduction.dtype)
    dst = Span.of(work)
    await algorithm.run(group, dst if dst._overlaps(src) else src, dst, root)
    await _deliver(group, reduction, work, group.size, targets)


async def _reduce_scatter(
    group: Group,
    algorithm: Algorithm,
    reduction: Reduction,
    sources: list[Array],
    counts: list[int],
    targets: list[Array],
    in_use: bool,
) -> None:
    total = workspace(group, sources[0], reduction.dtype, in_use=len(sources) > 1)
    await _combine(group, total, sources)
    work = workspace(group, targets[0], reduction.dtype, in_use=in_use)
    await algorithm.run(group, Span.of(total), counts, Span.of(work))
    await _deliver(group, reduction, work, group.size * len(sources), targets)


async def _combine(group: Group, total: Array, sources: Sequence[Array]) -> None:
    step = STEP_BYTES
    if on_gpu(total, *sources):
        work = Work(group)
        await work.prepare(total, *sources)
        if await nccl.reduce(work, total, sources):
            return
        step = work.part_size
    if total is not sources[0]:
        await copy(group, total, sources[0])
    for source in sources[1:]:
        for part, addend in steps(total, source, nbytes=step):
            span = Span.of(part)
            await group.local(span, span, await contiguous(group, addend, total.dtype))


async def _combine_on_host(work: Work, reduction: Reduction, sources: Sequence[Array]) -> Array:
    await work.prepare(*sources)
    total = work.host_room(sources[0], reduction.dtype)
    for part, *pieces in steps(total, *sources, nbytes=work.part_size):
        copies = [part, *(work.host_room(piece, total.dtype) for piece in pieces[1:])]
        await work.all(copy(work.group, *pair) for pair in zip(copies, pieces, strict=True))
        await _combine(work.group, part, copies)
    return total


async def _deliver(
    group: Group, reduction: Reduction, total: Array, contributions: int, targets: Sequence[Array]
) -> None:
    if reduction.averages:
        await reduction.finish(group, total, contributions)
    await copy_to_all(group, targets, total)
