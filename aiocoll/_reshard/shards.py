"""`Shard`, and the reading of `have`, `want` and `out`."""

import operator
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

from aiocoll._buffers import check_container, check_lasting, describe, view
from aiocoll._collectives.arguments import overlap
from aiocoll._collectives.overlaps import suspects
from aiocoll._reshard import boxes, dtensors
from aiocoll._reshard.boxes import Box, BoxIndex
from aiocoll_transports.devices.memory import Array

Following: TypeAlias = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True, eq=False)
class Shard:
    """A rectangular part of a larger array, for `Context.plan_reshard`.

    Attributes:
        array: The elements of the part.
        offset: The index of its first element in the whole array, with a number for each axis.
        global_shape: The shape of the whole array.
    """

    array: Any = field(repr=False)
    _: KW_ONLY
    offset: Sequence[int]
    global_shape: Sequence[int]


class Label(NamedTuple):
    """All that peers need to know of a shard."""

    name: str
    dtype: str
    """As `describe` spells a 0-d array of the type."""
    global_shape: tuple[int, ...]
    box: Box

    def __str__(self) -> str:
        return f"{self.name!r:.200} as {self.dtype[:-2]:.80}{boxes.show(self.box)} of {self.global_shape}"


class ShardSet:
    """The shards of one dict, in the order of their names. A shard's place in these lists is its *slot*.

    A plan makes these anew for each run. A view that it kept would miss a tensor's new storage, and stop
    the old one from being freed.
    """

    def __init__(self, arrays: object, argument: str, rank: int) -> None:
        self.arrays = check_mapping(arrays, argument)
        self.argument, self.rank = argument, rank
        self.labels: list[Label] = []
        self.views: list[Array] = []

    async def read(
        self, breathe: Callable[[], Awaitable[None]], *, writable: bool, following: Following = nullcontext
    ) -> None:
        for name in self.arrays:
            if not isinstance(name, str):
                raise TypeError(f"{self.argument} has the key {name!r:.80}; name each array with a str")
            if not name.isascii() and name != name.encode(errors="replace").decode():
                raise ValueError(
                    f"{self.argument} has the key {name!r:.80}, which UTF-8 cannot hold; rename it"
                )
        for name in sorted(self.arrays):
            with following():
                self._add(name, writable)
            await breathe()

    def check_layout(self, planned: list[Label]) -> None:
        if self.labels != planned:
            found, expected = next(pair for pair in zip_longest(self.labels, planned) if pair[0] != pair[1])
            raise ValueError(
                f"{self.argument} on rank {self.rank} has {found or 'nothing more'} where the plan has "
                f"{expected or 'nothing more'}; pass the planned names, types and boxes, or plan again"
            )

    def check_apart(self, had: "ShardSet") -> None:
        """Refuse shards that share memory with each other, or with those that are sent meanwhile."""
        views, count = self.views + had.views, len(self.views)
        for first, second in suspects(views) if count else ():
            if first < count and overlap(views[first], views[second]):
                other = self._name(second) if second < count else had._name(second - count)
                raise ValueError(
                    f"{self._name(first)} and {other} share memory on rank {self.rank}; "
                    "give each wanted array memory of its own, and name tied weights once"
                )

    def shares_memory_with(self, other: "ShardSet") -> bool:
        views, count = self.views + other.views, len(self.views)
        return any(a < count <= b and overlap(views[a], views[b]) for a, b in suspects(views))

    def _name(self, slot: int) -> str:
        return f"{self.argument}[{self.labels[slot].name!r:.200}]"

    def _add(self, name: str, writable: bool) -> None:
        argument, first = f"{self.argument}[{name!r:.200}]", len(self.views)
        for shard in _shards(self.arrays[name], argument):
            array = view(shard.array if type(shard) is Shard else shard, argument, writable=writable)
            self.labels.append(Label(name, describe(array.dtype, ()), *self._place(shard, array, argument)))
            self.views.append(array)
        if writable and type(self.arrays) is not dict:
            again = [
                each.array if type(each) is Shard else each for each in _shards(self.arrays[name], argument)
            ]
            check_lasting(self.views[first:], again, lambda _: argument)
        if writable and len(self.views) > first + 1:
            self._check_disjoint([label.box for label in self.labels[first:]], argument)

    def _place(self, shard: object, array: Array, argument: str) -> tuple[tuple[int, ...], Box]:
        if type(shard) is not Shard:
            return array.shape, tuple([(0, length) for length in array.shape])
        try:
            offset = tuple(map(operator.index, shard.offset))
            shape = tuple(map(operator.index, shard.global_shape))
        except TypeError:
            raise TypeError(
                f"{argument} on rank {self.rank} is {shard!r:.200}; give a tuple of ints for both"
            ) from None
        if not len(offset) == len(shape) == array.ndim:
            raise ValueError(
                f"{argument} on rank {self.rank} has the shape {array.shape}, but offset={offset} and "
                f"global_shape={shape}; give one number for each axis"
            )
        box = tuple([(start, start + length) for start, length in zip(offset, array.shape, strict=True)])
        if not all(
            start >= 0 and stop <= limit < 2**63 for (start, stop), limit in zip(box, shape, strict=True)
        ):
            raise ValueError(
                f"{argument} on rank {self.rank} is the box {boxes.show(box)}, which lies outside its "
                f"global_shape={shape}; correct that or the offset"
            )
        return shape, box

    def _check_disjoint(self, wanted: list[Box], argument: str) -> None:
        if len(set(map(len, wanted))) > 1:
            return  # the directory refuses their global shapes
        index = BoxIndex(wanted)
        for slot, box in enumerate(wanted):
            for other in index.near(box):
                if other > slot and boxes.intersection(box, wanted[other]) is not None:
                    raise ValueError(
                        f"{argument} on rank {self.rank} has the boxes {boxes.show(box)} and "
                        f"{boxes.show(wanted[other])}, which overlap; want each element once"
                    )


def check_mapping(arrays: object, argument: str) -> Mapping[str, object]:
    if arrays is None:
        return {}
    if not isinstance(arrays, Mapping):
        check_container(arrays, argument, writable=argument != "have")
        raise TypeError(f"{argument} is a {type(arrays).__name__}; pass a dict of arrays or Shards by name")
    return arrays


def _shards(value: Any, argument: str) -> Iterator[object]:
    """`Shard`s, or a bare array."""
    if dtensors.is_dtensor(value):
        for local, box in dtensors.local_boxes(value, argument):
            yield Shard(local, offset=[start for start, _ in box], global_shape=value.shape)
    elif not isinstance(value, list | tuple):
        yield value
    elif all(type(shard) is Shard for shard in value):
        yield from value
    else:
        raise TypeError(
            f"{argument} is a {type(value).__name__} with something other than Shards in it; "
            "pass an array, or say where each box lies with Shard(array, offset=…, global_shape=…)"
        )
