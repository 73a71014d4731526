"""A call's body works on contiguous spans. Plain arrays go to it as they are, and others are staged."""

from collections.abc import Callable
from typing import Any

import numpy as np

from aiocoll._buffers import describe
from aiocoll._collectives.arguments import Array
from aiocoll._engine.plans import Plan

Shape = tuple[int, ...]

# With other lengths in it, a longer description might have to be abridged or refused.
_LONGEST_OPERAND = 200


def are_plain(*arrays: Array) -> bool:
    """Whether the engine can run the call on this very memory."""
    return all(type(array) is np.ndarray and array.flags.c_contiguous for array in arrays)


def plan_for(array: Array, signature: str, body: Callable[..., Any], **options: Any) -> Plan:
    """A plan whose signature describes `array`."""
    operand = describe(array.dtype, array.shape)
    is_reusable = len(operand) <= _LONGEST_OPERAND and array.itemsize
    return Plan(signature, body, operand=operand if is_reusable else "", dtype=array.dtype, **options)
