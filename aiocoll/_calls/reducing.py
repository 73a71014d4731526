"""Calls that reduce."""

from aiocoll._buffers import describe, view
from aiocoll._calls.arguments import Array, check_same_or_apart, output_view
from aiocoll._calls.planner import Planner
from aiocoll._calls.reduction import Reduction, check_reduction
from aiocoll._calls.staging import copy, workspace
from aiocoll._operation import Plan
from aiocoll.algorithms import Group, Span
from aiocoll.algorithms._selection import Algorithm


def allreduce(
    planner: Planner, buf: object, op: object, out: object, accumulate: object, algorithm: object
) -> Plan:
    source = target = view(buf, "buf", writable=out is None)
    if out is not None:
        target = output_view(out, source.dtype, source.shape)
        check_same_or_apart(source, target)
    reduction = check_reduction(op, source.dtype, accumulate)
    chosen = planner.choose("allreduce", algorithm, source.size * reduction.dtype.itemsize)
    signature = planner.signature(
        "allreduce",
        describe(source.dtype, source.shape),
        op=reduction.name,
        accumulate=reduction.accumulate,
        algorithm=chosen.name,
    )
    if reduction.accumulate is None:
        direct = (_average, chosen, reduction) if reduction.averages else (chosen.run,)
        planner.starter.remember(
            "allreduce", source, op, algorithm, Plan(signature, *direct, reducer=reduction.reducer)
        )
    result = buf if out is None else out
    return Plan(
        signature, _allreduce, chosen, reduction, source, target, reducer=reduction.reducer, result=result
    )


async def _average(group: Group, buf: Span, algorithm: Algorithm, reduction: Reduction) -> None:
    await algorithm.run(group, buf)
    await reduction.finish(group, buf.array, group.size)


async def _allreduce(
    group: Group, algorithm: Algorithm, reduction: Reduction, source: Array, target: Array
) -> None:
    work = workspace(target, reduction.dtype)
    await copy(group, work, source)
    await algorithm.run(group, Span.of(work))
    await reduction.finish(group, work, group.size)
    await copy(group, target, work)
