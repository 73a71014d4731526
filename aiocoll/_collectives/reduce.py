"""Calls that reduce. `sources` and `targets` are lists for the sake of `Replicas`."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from aiocoll._buffers import Unmade, describe, kind_of, made, view
from aiocoll._buffers.values import is_immutable, renew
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
from aiocoll._collectives.compression import Compression, check_compression
from aiocoll._collectives.exclusive import exclusive
from aiocoll._collectives.operators import Reduction, check_reduction, name_of, without_wrapping
from aiocoll._collectives.planner import Choice, Planner
from aiocoll._collectives.plans import Shape, are_plain
from aiocoll._collectives.replicas import Replicas, replica_views
from aiocoll._collectives.residual import Feedback
from aiocoll._collectives.staging import contiguous, copy, copy_to_all, on_gpu, steps, workspace
from aiocoll._engine.plans import Invocation
from aiocoll._gpu import nccl, single_kernel
from aiocoll._gpu.work import DeviceWork
from aiocoll.algorithms import Group, Span
from aiocoll.algorithms._blocks import block_size
from aiocoll.algorithms._presets import PRESETS
from aiocoll.algorithms._registry import Body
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
    compress: object,
    residual: object,
) -> Invocation:
    sources, targets, result = _operands(planner, buf, op, out, replica_views)
    reduction = check_reduction(op, sources[0].dtype, accumulate)
    if compress is not None or residual is not None:
        compression = check_compression(planner, compress, reduction.name, algorithm, base)
        return _compressed(planner, compression, residual, reduction, sources, targets, result)
    choice = _prepare(planner, "allreduce", algorithm, reduction, sources, base)
    return _in_place(planner, choice, reduction, sources, targets, planner.size, result)


def _compressed(
    planner: Planner,
    compression: Compression,
    residual: object,
    reduction: Reduction,
    sources: list[Array],
    targets: list[Array],
    result: object,
) -> Invocation:
    compression.check_arrays(sources, lambda _: "buf")
    compression.check_arrays(targets, lambda _: "out")
    first, operand = sources[0], describe(sources[0].dtype, sources[0].shape)
    feedback = None if residual is None else Feedback(residual, operand, compression.name, first.size)
    if compression.crosses_hosts:
        replicas = _replicas(reduction, sources)
        signature = planner.signature(
            "allreduce", operand, op=reduction.name, replicas=replicas, compress=compression.name
        )
        chosen, reduction = compression.prepare(first.dtype, len(sources), feedback)
        choice = Choice(chosen, signature, "allreduce", first, first.itemsize, planner.chunk_size)
    else:
        choice = _prepare(planner, "allreduce", "auto", reduction, sources, compress=compression.name)
    if feedback is None:
        return _in_place(planner, choice, reduction, sources, targets, planner.size, result)
    args = choice.algorithm, reduction, sources, targets, planner.size
    return feedback.invoke(choice.signature, reduce_in_place, *args, reducer=reduction.reducer, result=result)


def scan(
    planner: Planner,
    buf: object,
    op: object,
    out: object,
    accumulate: object,
    algorithm: object,
    is_exclusive: object,
) -> Invocation:
    if not isinstance(is_exclusive, int | np.bool_):
        raise TypeError(f"exclusive={is_exclusive!r:.80} is neither True nor False; give one of those")
    sources, targets, result = _operands(planner, buf, op, out, _one_view)
    reduction = check_reduction(op, sources[0].dtype, accumulate)
    if not is_exclusive:
        choice = _prepare(planner, "scan", algorithm, reduction, sources)
        return _in_place(planner, choice, reduction, sources, targets, planner.rank + 1, result)
    choice = _prepare(planner, "scan", algorithm, reduction, sources, exclusive="True")
    args = exclusive(choice.algorithm, op, reduction), reduction, sources, targets, planner.rank
    return Invocation(choice.signature, reduce_in_place, *args, reducer=reduction.reducer, result=result)


def _operands(
    planner: Planner, buf: object, op: object, out: object, views: Callable[..., list[Array]]
) -> tuple[list[Array], list[Array], object]:
    """The sources, targets and result of a call that works in place where it can."""
    if out is None and is_immutable(buf):
        source, target, result = renew(buf, "buf", name_of(op), planner.size)
        return [source], [target], result
    sources = views(buf, "buf", writable=out is None)
    return sources, _targets(sources, out), buf if out is None else out


def _one_view(buf: object, argument: str, *, writable: bool) -> list[Array]:
    return [view(buf, argument, writable=writable)]


def _in_place(
    planner: Planner,
    choice: Choice,
    reduction: Reduction,
    sources: list[Array],
    targets: list[Array],
    ranks: int,
    result: object,
) -> Invocation:
    chosen, reducer = choice.algorithm, reduction.reducer
    if _need_no_staging(reduction, sources, targets) and chosen.name not in PRESETS:
        plan = choice.plan(partial(_in_place_body, chosen, reduction, ranks), reducer=reducer)
        return plan.on(*_distinct(sources, targets), result=result)
    args = chosen, reduction, sources, targets, ranks
    invocation = Invocation(choice.signature, reduce_in_place, *args, reducer=reducer, result=result)
    return invocation if _is_single_kernel(chosen) else planner.gpu_chunks.offer(invocation, sources[0])


def reduce(
    planner: Planner,
    buf: object,
    root: object,
    op: object,
    out: object,
    accumulate: object,
    algorithm: object,
) -> Invocation:
    root = check_rank(root, "root", planner.size)
    # Only the root knows whether it has an `out`, so a number's type must not depend on that.
    if isinstance(buf, int) and name_of(op) == "avg":
        buf = float(buf)
    if planner.rank != root:
        sources, targets, result = [view(buf, "buf", writable=False)], list[Array](), None
    elif out is None and isinstance(buf, bool) and name_of(op) in ("sum", "prod"):
        raise TypeError(f"buf={buf} is a bool; to count, pass int(buf) on every rank, or else use op='lor'")
    else:
        sources, targets, result = _operands(planner, buf, op, out, _one_view)
    reduction = check_reduction(op, sources[0].dtype, accumulate)
    if is_exact := type(buf) is int and reduction.name in ("sum", "prod"):
        reduction = without_wrapping(reduction)
    choice = _prepare(planner, "reduce", algorithm, reduction, sources, root=root)
    body = partial(_reduce_body, choice.algorithm, reduction, root)
    reducer = reduction.reducer
    if _need_no_staging(reduction, sources, targets) and not is_exact:  # a plan may be that of an array
        return choice.plan(body, reducer=reducer).on(*_distinct(sources, targets), result=result)
    args = body, reduction, sources[0], targets
    invocation = Invocation(choice.signature, _staged_reduce, *args, reducer=reducer, result=result)
    return planner.gpu_chunks.offer(invocation, sources[0])


def reduce_scatter(
    planner: Planner,
    buf: object,
    op: object,
    counts: object,
    out: object,
    accumulate: object,
    algorithm: object,
) -> Invocation:
    sources = replica_views(buf, "buf", writable=False)
    first = view_of_rows(sources[0])
    even = _even_rows(len(first), planner.size)
    rows = even if counts is None else check_counts(counts, planner.size, len(first))
    shape = (rows[planner.rank], *first.shape[1:])
    is_aliased = in_use = False
    if out is not None:
        targets = _outputs(out, first, shape)
        aliased = [check_within_or_apart(source, target) for target in targets for source in sources]
        if is_aliased := aliased[0]:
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
    choice = _prepare(
        planner, "reduce_scatter", algorithm, reduction, sources, counts=None if rows == even else rows
    )
    elements, reducer = in_elements(rows, first), reduction.reducer
    body = partial(_reduce_scatter_body, choice.algorithm, reduction, planner.size * len(sources))
    if in_use or not _need_no_staging(reduction, sources, targets):
        args = body, reduction, sources, elements, targets, in_use
        invocation = Invocation(choice.signature, _staged_reduce_scatter, *args, reducer=reducer, result=out)
        return planner.gpu_chunks.offer(invocation, first)
    if is_aliased:
        plan = choice.plan(partial(_into_own_piece, body), reducer=reducer)
        return plan.on(first, result=out, args=[elements])
    plan = choice.plan(body, reducer=reducer, fit=partial(_fit_even_piece, planner.rank, planner.size))
    return plan.on(first, targets[0], result=out, args=[elements])


def _even_rows(rows: int, size: int) -> tuple[int, ...]:
    each, longer = divmod(rows, size)
    return (each + 1,) * longer + (each,) * (size - longer)


def _fit_even_piece(
    rank: int, size: int, shape: Shape, out: Shape | None
) -> tuple[Shape, tuple[list[int]]] | None:
    if not shape:
        return None
    rows = _even_rows(shape[0], size)
    piece, row = (rows[rank], *shape[1:]), math.prod(shape[1:])
    return (piece, ([count * row for count in rows],)) if out in (None, piece) else None


def _is_single_kernel(algorithm: Algorithm) -> bool:
    return algorithm.name in PRESETS and PRESETS[algorithm.name].single_kernel is not None


def _need_no_staging(reduction: Reduction, sources: list[Array], targets: list[Array]) -> bool:
    is_single = len(sources) == 1 and len(targets) <= 1
    return is_single and not reduction.accumulate and are_plain(*sources, *targets)


def _distinct(sources: list[Array], targets: list[Array]) -> list[Array]:
    if targets and (targets is sources or overlap(sources[0], targets[0])):
        return targets
    return sources + targets


def _prepare(
    planner: Planner,
    collective: str,
    algorithm: object,
    reduction: Reduction,
    sources: list[Array],
    base: object = None,
    root: int | None = None,
    counts: tuple[int, ...] | None = None,
    **settings: str,
) -> Choice:
    return planner.prepare(
        collective,
        algorithm,
        sources[0],
        reduction.dtype.itemsize,
        base,
        root=root,
        op=reduction.name,
        accumulate=reduction.accumulate,
        counts=counts,
        replicas=_replicas(reduction, sources),
        **settings,
    )


def _replicas(reduction: Reduction, sources: list[Array]) -> int | None:
    """For the signature. Only a mean depends on how many replicas the other ranks have."""
    return len(sources) if reduction.averages and len(sources) > 1 else None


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


# Bodies


async def _in_place_body(
    algorithm: Algorithm,
    reduction: Reduction,
    contributions: int,
    group: Group,
    buf: Span,
    out: Span | None = None,
) -> None:
    if out is not None:
        await group.local(out, buf)
        buf = out
    await algorithm.run(group, buf)
    if reduction.averages:
        await reduction.finish(group, buf, contributions)


async def _reduce_body(
    algorithm: Algorithm, reduction: Reduction, root: int, group: Group, src: Span, dst: Span | None = None
) -> None:
    total = None if group.rank != root else src if dst is None else dst
    await algorithm.run(group, src, total, root)
    if total is not None:
        await reduction.finish(group, total, group.size)


async def _reduce_scatter_body(
    algorithm: Algorithm,
    reduction: Reduction,
    contributions: int,
    group: Group,
    src: Span,
    dst: Span,
    counts: list[int],
) -> None:
    await algorithm.run(group, src, counts, dst)
    await reduction.finish(group, dst, contributions)


async def _into_own_piece(body: Body, group: Group, src: Span, counts: list[int]) -> None:
    await body(group, src, src.cut(counts)[group.rank], counts)


# Staging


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
    contributions = ranks * len(sources)
    if preset and preset.single_kernel:
        source, target = sources[0], targets[0]
        is_plain = source.flags.c_contiguous and target.flags.c_contiguous and reduction.accumulate != "bool"
        if len(sources) > 1 or not is_plain:
            await DeviceWork(group).prepare(target)  # until then its GPU has no room for a working copy
            await _combine(group, target := workspace(group, target, reduction.dtype), sources)
            sources = [source := target]
        form = single_kernel.Form(reduction.dtype, reduction.averages, contributions, preset.single_kernel)
        if await single_kernel.allreduce(DeviceWork(group), source, target, form):
            await copy_to_all(group, targets, target)
            return

    async def reduce_block(arrays: Sequence[Array]) -> None:
        inputs, outputs = arrays[: len(sources)], arrays[len(sources) :]
        if preset and preset.on_host and on_gpu(*arrays):
            work = await _combine_on_host(DeviceWork(group), reduction, inputs)
        else:
            work = workspace(group, outputs[0], reduction.dtype)
            await _combine(group, work, inputs)
        await _in_place_body(algorithm, reduction, contributions, group, Span.of(work))
        await copy_to_all(group, outputs, work)

    if preset and preset.pipelined:
        # A block for each of the three stages keeps the GPUs and the network busy at once.
        await group.pipeline(steps(*sources, *targets, nbytes=block_size(group)), reduce_block, depth=3)
    else:
        await reduce_block([*sources, *targets])


async def _staged_reduce(
    group: Group, body: Body, reduction: Reduction, source: Array, targets: list[Array]
) -> None:
    src = await contiguous(group, source, reduction.dtype)
    if not targets:
        await body(group, src)
        return
    work = workspace(group, targets[0], reduction.dtype)
    dst = Span.of(work)
    await body(group, dst if dst._overlaps(src) else src, dst)
    await copy_to_all(group, targets, work)


async def _staged_reduce_scatter(
    group: Group,
    body: Body,
    reduction: Reduction,
    sources: list[Array],
    counts: list[int],
    targets: list[Array],
    in_use: bool,
) -> None:
    total = workspace(group, sources[0], reduction.dtype, in_use=len(sources) > 1)
    await _combine(group, total, sources)
    work = workspace(group, targets[0], reduction.dtype, in_use=in_use)
    await body(group, Span.of(total), Span.of(work), counts)
    await copy_to_all(group, targets, work)


async def _combine(group: Group, total: Array, sources: Sequence[Array]) -> None:
    step = STEP_BYTES
    if on_gpu(total, *sources):
        work = DeviceWork(group)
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


async def _combine_on_host(work: DeviceWork, reduction: Reduction, sources: Sequence[Array]) -> Array:
    await work.prepare(*sources)
    total = work.host_room(sources[0], reduction.dtype)
    for part, *pieces in steps(total, *sources, nbytes=work.part_size):
        copies = [part, *(work.host_room(piece, total.dtype) for piece in pieces[1:])]
        await work.all(copy(work.group, *pair) for pair in zip(copies, pieces, strict=True))
        await _combine(work.group, part, copies)
    return total
