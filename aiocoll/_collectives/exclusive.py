"""An exclusive scan: each buffer moves on by one rank, and any algorithm scans them there."""

from functools import partial
from typing import Any

import numpy as np

from aiocoll._collectives.arguments import Array
from aiocoll._collectives.operators import Reduction
from aiocoll._collectives.staging import copy
from aiocoll.algorithms import Group, Span
from aiocoll.algorithms._registry import Body
from aiocoll.algorithms._selection import Algorithm
from aiocoll_transports.devices.dtypes import type_name

_IDENTITIES = {"sum": 0, "prod": 1, "band": -1, "bor": 0, "bxor": 0, "land": 1, "lor": 0, "lxor": 0}


def exclusive(inclusive: Algorithm, op: object, reduction: Reduction) -> Algorithm:
    return Algorithm(inclusive.name, partial(_scan, inclusive.run, _identity(op, reduction)))


async def _scan(inclusive: Body, identity: Array, group: Group, buf: Span) -> None:
    rank, last = group.rank, group.size - 1

    async def move_on(segment: Span) -> None:
        if 0 < rank < last:
            await group.exchange(rank + 1, segment, rank - 1, segment)
        else:
            await (group.recv(rank - 1, segment) if rank else group.send(1, segment))

    if last:
        await group.pipeline(buf, move_on)
    if rank:  # without rank 0, since adding its zero would turn -0.0 into 0.0
        await inclusive(group.subset(range(1, group.size)), buf)
    else:
        await copy(group, buf._elements, np.broadcast_to(identity, len(buf)))


def _identity(op: object, reduction: Reduction) -> Array:
    name, dtype = reduction.name, reduction.dtype
    if type_name(dtype) == "bfloat16":  # NumPy may not know it, and `copy` converts
        dtype = np.dtype(np.float32)
    value = (
        _bound(dtype, name)
        if name in ("min", "max")
        else _IDENTITIES.get(name, getattr(op, "identity", None))
    )
    if value is None:
        raise ValueError(
            f"exclusive=True gives rank 0 the identity of op={op!r:.80}, which has none; "
            + (
                "scan a sum, and divide it by the rank"
                if name == "avg"
                else "give it an attribute `identity`"
            )
        )
    return np.array(value).astype(dtype)


def _bound(dtype: np.dtype[Any], op: str) -> object:
    """What leaves every other value of the type the winner of `op`."""
    if dtype.kind == "b":
        return op == "min"
    if dtype.kind == "f":
        return np.inf if op == "min" else -np.inf
    is_time = dtype.kind in "Mm"
    limits = np.iinfo(np.int64 if is_time else dtype)
    return limits.max if op == "min" else limits.min + is_time  # the lowest is NaT
