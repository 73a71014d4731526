"""The geometry of boxes. A box is a `(start, stop)` for each axis of a global array."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

Box: TypeAlias = tuple[tuple[int, int], ...]


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple([stop - start for start, stop in box])


def volume(box: Box) -> int:
    return math.prod([stop - start for start, stop in box])


def show(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box) or '...'}]"


def index_in(outer: Box, box: Box) -> tuple[Any, ...]:
    """What selects `box` from an array that holds `outer`. The ellipsis keeps a 0-d result a view."""
    return *[slice(start - low, stop - low) for (low, _), (start, stop) in zip(outer, box, strict=True)], ...


def intersection(a: Box, b: Box) -> Box | None:
    common = tuple([(max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True)])
    return common if all(start < stop for start, stop in common) else None


def without(box: Box, hole: Box) -> Iterator[Box]:
    """Disjoint boxes that make up the rest of `box`, in which `hole` lies."""
    for axis, ((start, stop), (low, high)) in enumerate(zip(box, hole, strict=True)):
        for side in (start, low), (high, stop):
            if side[0] < side[1]:
                yield *hole[:axis], side, *box[axis + 1 :]


def split(box: Box, count: int) -> list[Box]:
    """Up to `count` boxes of about equal size, cut along the first axis that is longer than 1."""
    for axis, (start, stop) in enumerate(box):
        if (slabs := min(count, stop - start)) > 1:
            edges = [start + (stop - start) * slab // slabs for slab in range(slabs + 1)]
            return [(*box[:axis], side, *box[axis + 1 :]) for side in pairwise(edges)]
    return [box]


def cut(box: Box, most: int) -> list[Box]:
    """Boxes of at most `most` elements, or of one. Each is contiguous in an array that holds `box`."""
    if (size := volume(box)) <= max(most, 1):
        return [box]
    rows = next(length for length in shape_of(box) if length > 1)
    rows_each = max(1, most // (size // rows))
    return [part for slab in split(box, -(-rows // rows_each)) for part in cut(slab, most)]


class BoxIndex:
    """Finds the boxes that may meet a given one, by bisecting the axis along which they differ most."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._order = list(range(len(boxes)))
        self._axis = None
        if len(boxes) > 2 and boxes[0]:
            self._axis = axis = max(range(len(boxes[0])), key=lambda axis: len({box[axis] for box in boxes}))
            self._order.sort(key=lambda index: (boxes[index][axis], boxes[index]))
            self._starts = [boxes[index][axis][0] for index in self._order]
            self._reaches = list(accumulate((boxes[index][axis][1] for index in self._order), max))

    def near(self, box: Box) -> list[int]:
        if self._axis is None:
            return self._order
        start, stop = box[self._axis]
        return self._order[bisect_right(self._reaches, start) : bisect_left(self._starts, stop)]
