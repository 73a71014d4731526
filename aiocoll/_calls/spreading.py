"""Calls that spread one rank's word to all."""

from aiocoll._buffers import describe, view
from aiocoll._calls.arguments import Array, check_rank
from aiocoll._calls.planner import Planner
from aiocoll._calls.staging import contiguous, copy, workspace
from aiocoll._operation import Plan
from aiocoll.algorithms import Group, Span
from aiocoll.algorithms._selection import Algorithm


def barrier(planner: Planner, algorithm: object) -> Plan:
    chosen = planner.choose("barrier", algorithm, 0)
    return Plan(planner.signature("barrier", algorithm=chosen.name), chosen.run)


def broadcast(planner: Planner, buf: object, root: object, algorithm: object) -> Plan:
    root = check_rank(root, "root", planner.size)
    array = view(buf, "buf", writable=planner.rank != root)
    chosen = planner.choose("broadcast", algorithm, array.nbytes)
    signature = planner.signature(
        "broadcast", describe(array.dtype, array.shape), root=root, algorithm=chosen.name
    )
    planner.starter.remember("broadcast", array, root, algorithm, Plan(signature, chosen.run, root))
    return Plan(signature, _broadcast, chosen, array, root, result=buf)


async def _broadcast(group: Group, algorithm: Algorithm, array: Array, root: int) -> None:
    if group.rank == root:
        await algorithm.run(group, await contiguous(group, array), root)
    else:
        work = workspace(array)
        await algorithm.run(group, Span.of(work), root)
        await copy(group, array, work)
