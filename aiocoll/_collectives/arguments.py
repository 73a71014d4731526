"""Checks that several calls share."""

import math
import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping, Set
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from aiocoll._buffers import describe, view
from aiocoll._collectives.overlaps import suspects
from aiocoll._collectives.packing import bounds
from aiocoll._settings.units import parse_duration
from aiocoll_transports.devices.dtypes import same_type

Array: TypeAlias = NDArray[Any]

# Deciding exactly whether strided arrays share memory can take exponential time.
_OVERLAP_EFFORT = 10_000


def check_rank(value: Any, argument: str, size: int) -> int:
    try:
        rank = operator.index(value)
    except TypeError:
        hint = ", and any reduction as op=" if argument == "root" and isinstance(value, str) else ""
        raise TypeError(
            f"{argument}={value!r:.80} is not a rank; give an int from 0 to {size - 1}{hint}"
        ) from None
    if not 0 <= rank < size:
        raise ValueError(
            f"{argument}={rank} is out of range; the ranks of this context go from 0 to {size - 1}"
        )
    return rank


def check_timeout(timeout: object) -> float | None:
    return None if timeout is None else parse_duration(timeout, "timeout")


def output_view(out: object, dtype: np.dtype[Any], shape: tuple[int, ...], argument: str = "out") -> Array:
    array = view(out, argument, writable=True)
    if not same_type(array.dtype, dtype) or array.shape != shape:
        raise misfit(array, dtype, shape, argument)
    return array


def misfit(array: Array, dtype: np.dtype[Any], shape: tuple[Any, ...], argument: str = "out") -> Exception:
    return (ValueError if same_type(array.dtype, dtype) else TypeError)(
        f"{argument} is {describe(array.dtype, array.shape):.200} but the result is "
        f"{describe(dtype, shape):.200}; pass an out of that type and shape, or none"
    )


def overlap(a: Array, b: Array) -> bool:
    (low, high), (other_low, other_high) = bounds(a), bounds(b)
    if high <= other_low or other_high <= low:
        return False
    try:
        return bool(np.shares_memory(a, b, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def same_elements(a: Array, b: Array) -> bool:
    """Whether two arrays of one shape have each element at the same address."""
    return a is b or (
        bounds(a) == bounds(b)
        and all(length < 2 or x == y for length, x, y in zip(a.shape, a.strides, b.strides, strict=True))
    )


def check_same_or_apart(source: Array, target: Array) -> None:
    if overlap(source, target) and not same_elements(source, target):
        raise ValueError("out partly overlaps buf; pass buf itself, or memory apart from it")


def check_within_or_apart(source: Array, target: Array, argument: str = "out") -> bool:
    """Whether `target` and `source` share memory, which they may only if one lies within the other."""
    if not overlap(source, target):
        return False
    (low, high), (other_low, other_high) = bounds(source), bounds(target)
    if (low - other_low) * (high - other_high) > 0:
        raise ValueError(
            f"{argument} partly overlaps buf; pass memory apart from buf, or one as a view of the other"
        )
    return True


def check_apart(
    arrays: list[Array], name: Callable[[int], str], pairs: Iterable[tuple[int, int]] | None = None
) -> None:
    """Refuse arrays that share memory. With `pairs`, look only at those."""
    for first, second in suspects(arrays) if pairs is None else pairs:
        if overlap(arrays[first], arrays[second]):
            raise ValueError(
                f"{name(first)} and {name(second)} share memory, so they cannot each hold a result; "
                "pass each buffer once"
            )


def view_of_rows(buf: object) -> Array:
    array = view(buf, "buf", writable=False)
    if not array.ndim:
        raise ValueError("buf is 0-d, so it has no rows to cut into pieces; pass buf.reshape(1)")
    return array


def view_by_rank(buf: object, size: int, uneven_call: str) -> Array:
    if isinstance(buf, list | tuple):
        raise TypeError(
            f"buf is a {type(buf).__name__}, not one array with a row for each rank; pass `np.array(buf)`, "
            f"or give arrays of any length to {uneven_call}, or other things to {uneven_call[:-1]}_object"
        )
    array = view(buf, "buf", writable=False)
    if array.shape[:1] != (size,):
        raise ValueError(
            f"buf is {describe(array.dtype, array.shape):.200} but needs one row for each of {size} ranks; "
            f"reshape it to ({size}, …), or use {uneven_call}"
        )
    return array


def check_counts(counts: Any, size: int, rows: int) -> tuple[int, ...]:
    """`counts` as one number of rows for each rank, which together cut up a buffer of `rows`."""
    if counts is None:
        raise TypeError(
            "counts is missing; give the number of rows for each rank, or a list of pieces as buf"
        )
    try:
        if isinstance(counts, Mapping | Set):
            raise TypeError
        listed = counts.tolist() if hasattr(counts, "tolist") and len(counts) == size else counts
        checked = tuple(map(operator.index, islice(listed, size + 1)))
    except TypeError:
        raise TypeError(
            f"counts={reprlib.repr(counts)} is not a list of ints; give the number of rows for each rank"
        ) from None
    if len(checked) != size:
        fault = f"does not have one entry for each of {size} ranks; give 0 for a rank that gets nothing"
    elif min(checked) < 0:
        fault = "has a negative entry; give 0 for a rank that gets nothing"
    elif sum(checked) != rows:
        fault = f"adds up to {sum(checked)} but buf has {rows} rows; make them equal (counts are in rows)"
    else:
        return checked
    raise ValueError(f"counts={reprlib.repr(counts)} {fault}")


def in_elements(counts: Iterable[int], array: Array) -> list[int]:
    """Counts of rows like those of `array`, in elements."""
    width = math.prod(array.shape[1:])
    return [count * width for count in counts]
