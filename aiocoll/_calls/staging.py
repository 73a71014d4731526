"""Algorithms work on contiguous memory. These copies get other arrays there and back, in small steps."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from aiocoll._calls.arguments import Array
from aiocoll.algorithms import Group, Span
from aiocoll_transports.devices import kernels

_STEP_BYTES = 256 * 1024


def workspace(array: Array, dtype: np.dtype[Any] | None = None, *, in_use: bool = False) -> Array:
    """`array` if algorithms can use it as it is, else uninitialised memory of its shape."""
    if array.flags.c_contiguous and (dtype is None or dtype == array.dtype) and not in_use:
        return array
    return np.empty(array.shape, array.dtype if dtype is None else dtype)


async def contiguous(group: Group, array: Array, dtype: np.dtype[Any] | None = None) -> Span:
    """The elements of `array` in index order, copied only if they do not lie so."""
    work = workspace(array, dtype)
    if work is not array:
        await copy(group, work, array)
    return Span.of(work)


async def copy(group: Group, target: Array, source: Array) -> None:
    """Copy between arrays of one shape, whose types are equal or a 16-bit float and float32."""
    if target is source:
        return
    if target.dtype == source.dtype and target.flags.c_contiguous and source.flags.c_contiguous:
        await group.local(Span.of(target), Span.of(source))
        return
    for to, piece in steps(target, source):
        if to.dtype == piece.dtype:
            np.copyto(to, piece)
        else:
            converted = workspace(to)
            kernels.convert(converted.reshape(-1), np.ravel(piece))
            if converted is not to:
                np.copyto(to, converted)
        await group._breathe()


def steps(*arrays: Array, nbytes: int = _STEP_BYTES) -> Iterator[tuple[Array, ...]]:
    """Matching parts of arrays of one shape, each small enough not to hold up the loop."""
    first = arrays[0]
    if first.nbytes <= nbytes or first.ndim == 0:
        yield arrays
    elif (rows := nbytes * len(first) // first.nbytes) > 0:
        for start in range(0, len(first), rows):
            yield tuple(array[start : start + rows] for array in arrays)
    else:
        for row in range(len(first)):
            yield from steps(*(array[row, ...] for array in arrays), nbytes=nbytes)
