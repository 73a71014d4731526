"""Finds which of many arrays may share memory, without looking at every pair.

The bounds of a matrix's columns all intersect. But modulo the stride of its rows, each column takes up one
short interval, and arrays whose intervals are apart modulo any period have no byte in common.
"""

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from aiocoll._collectives.packing import clusters, footprints
from aiocoll_transports.devices.memory import Array

_FEW = 4


def suspects(arrays: list[Array]) -> Iterator[tuple[int, int]]:
    """Pairs of indices, which include those of all arrays that share memory."""
    for cluster in clusters(arrays):
        if len(cluster) <= _FEW:
            yield from combinations(sorted(cluster), 2)
            continue
        members = [arrays[index] for index in cluster]
        sweeps = (_sweep(members, period) for period in _periods(members))
        owners, reach = min(sweeps, key=lambda sweep: int(sweep[1].sum()))
        for place in np.flatnonzero(reach).tolist():
            for other in owners[place + 1 : place + 1 + reach[place]].tolist():
                first, second = cluster[owners[place]], cluster[other]
                yield min(first, second), max(first, second)


def _periods(arrays: list[Array]) -> set[int]:
    """Those worth trying, and 0 for none."""
    layouts = dict.fromkeys(array.strides for array in arrays)
    widest = (max(map(abs, strides), default=0) for strides in layouts)
    return {0, math.gcd(*widest), *map(abs, arrays[0].strides), *map(abs, arrays[-1].strides)}


def _sweep(arrays: list[Array], period: int) -> tuple[Array, Array]:
    """For the intervals in order of their starts: whose each is, and how many later ones it meets."""
    starts, lengths = footprints(arrays, period)
    owners = np.arange(len(arrays))
    if period:
        starts, lengths = starts % period, np.minimum(lengths, period)
        wrapping = np.flatnonzero(starts + lengths > period)
        owners = np.concatenate([owners, wrapping])
        starts, lengths = np.concatenate([starts, starts[wrapping] - period]), lengths[owners]
    order = np.argsort(starts)
    starts, lengths = starts[order], lengths[order]
    return owners[order], np.searchsorted(starts, starts + lengths) - np.arange(1, len(order) + 1)
