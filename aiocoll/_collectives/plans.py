"""A call's body works on contiguous spans. Plain arrays go to it as they are, and others are staged."""

from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from aiocoll._buffers import Unmade, describe
from aiocoll._collectives.arguments import Array
from aiocoll._engine.plans import Invocation, Plan
from aiocoll.algorithms import Group
from aiocoll_transports.devices.span import Reducer

Shape = tuple[int, ...]

# With other lengths in it, a longer description might have to be abridged or refused.
_LONGEST_OPERAND = 200


def are_plain(*arrays: Array, result: object = None) -> bool:
    """Whether the engine can run the call on this very memory, and `result` needs no making afterwards."""
    is_made = type(result) is not Unmade
    return is_made and all(type(array) is np.ndarray and array.flags.c_contiguous for array in arrays)


def plan_for(array: Array, signature: str, body: Callable[..., Any], **options: Any) -> Plan:
    """A plan whose signature describes `array`."""
    operand = describe(array.dtype, array.shape)
    is_reusable = len(operand) <= _LONGEST_OPERAND and array.itemsize
    return Plan(signature, body, operand=operand if is_reusable else "", dtype=array.dtype, **options)


def filling(
    result: object, signature: str, body: Callable[..., Any], *args: object, reducer: Reducer | None = None
) -> Invocation:
    """A call whose `body` fills the memory of `result`, which may be `Unmade`."""
    if type(result) is Unmade:
        return Invocation(signature, _fill_and_make, result, body, args, reducer=reducer)
    return Invocation(signature, body, *args, reducer=reducer, result=result)


async def _fill_and_make(
    group: Group, result: Unmade, body: Callable[..., Awaitable[None]], args: tuple[object, ...]
) -> object:
    await body(group, *args)
    return result.make()
