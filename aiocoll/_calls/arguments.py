"""Checks that several calls share."""

import operator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from aiocoll._buffers import describe, view
from aiocoll._units import parse_duration

Array: TypeAlias = NDArray[Any]

# Deciding exactly whether strided arrays share memory can take exponential time.
_OVERLAP_EFFORT = 10_000


def check_rank(value: Any, argument: str, size: int) -> int:
    try:
        rank = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument}={value!r:.80} is not a rank; give an int from 0 to {size - 1}") from None
    if not 0 <= rank < size:
        raise ValueError(
            f"{argument}={rank} is out of range; the ranks of this context go from 0 to {size - 1}"
        )
    return rank


def check_timeout(timeout: object) -> float | None:
    return None if timeout is None else parse_duration(timeout, "timeout")


def output_view(out: object, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    array = view(out, "out", writable=True)
    if array.dtype != dtype or array.shape != shape:
        kind = TypeError if array.dtype != dtype else ValueError
        raise kind(
            f"out is {describe(array.dtype, array.shape):.200} but the result is "
            f"{describe(dtype, shape):.200}; pass an out of that type and shape, or none"
        )
    return array


def overlap(a: Array, b: Array) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def same_elements(a: Array, b: Array) -> bool:
    """Whether two arrays of one shape have each element at the same address."""
    return a is b or (
        a.__array_interface__["data"][0] == b.__array_interface__["data"][0]
        and all(length < 2 or x == y for length, x, y in zip(a.shape, a.strides, b.strides, strict=True))
    )


def check_same_or_apart(source: Array, target: Array) -> None:
    if overlap(source, target) and not same_elements(source, target):
        raise ValueError("out partly overlaps buf; pass buf itself, or memory apart from it")
