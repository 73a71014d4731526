"""Inputs that cannot be changed. A call that works in place returns a new value of their kind instead."""

import reprlib
import sys
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiocoll._buffers.libraries import imported
from aiocoll._buffers.results import Unmade, jax_kind, kind_of
from aiocoll._buffers.views import view

SCALARS = (int, float, complex, np.generic)
_LARGEST = np.iinfo(np.int64).max


class Renewal(NamedTuple):
    source: NDArray[Any]
    target: NDArray[Any]
    """New memory for the call to fill. For a scalar it is `source`, which is a copy already."""
    result: Unmade


def immutable_types() -> tuple[Any, ...]:
    return *SCALARS, imported("jax", "Array")


def is_immutable(obj: object) -> bool:
    return isinstance(obj, immutable_types())


def renew(value: Any, argument: str, op: str | None = None, ranks: int = 1) -> Renewal:
    """For a value that `is_immutable`, which so many `ranks` reduce by the `op` of that name, if any."""
    if isinstance(value, np.generic):
        cell = view(np.array(value), argument, writable=True)
        return Renewal(cell, cell, Unmade(partial(cell.__getitem__, ())))
    if isinstance(value, SCALARS):
        cell = _from_python(value, argument, op, ranks)
        return Renewal(cell, cell, Unmade(cell.item))
    source = view(value, argument, writable=False)
    if not (kind := kind_of(value)).is_on_gpu:
        return Renewal(source, *jax_kind(value).new(source.shape, source.dtype))
    target, on_gpu = kind.new(source.shape, source.dtype)
    return Renewal(source, target, Unmade(partial(sys.modules["jax"].numpy.from_dlpack, on_gpu)))


def _from_python(number: Any, argument: str, op: str | None, ranks: int) -> NDArray[Any]:
    """Python's numbers keep its rules: a sum counts bools, a mean is a float, and an int never wraps."""
    if not isinstance(number, int) or (isinstance(number, bool) and op not in ("sum", "prod", "avg")):
        return np.array(number)
    if op == "avg":
        return np.array(number, np.float64)
    size = abs(number)
    bound = size * ranks if op == "sum" else min(size, _LARGEST + 1) ** min(ranks, 64) if op == "prod" else 0
    if bound > _LARGEST or not -_LARGEST - 1 <= number <= _LARGEST:
        what = f"its {op} over {ranks} ranks might not" if size <= _LARGEST else "it does not"
        raise ValueError(
            f"{argument}={reprlib.repr(number)} is an int, and {what} fit 64 bits; "
            "pass a float, or np.int64 if it may wrap, or use the calls for objects"
        )
    return np.array(number, np.int64)
