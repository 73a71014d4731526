"""Matches the boxes that ranks want of one array with those that ranks have."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from aiocoll._reshard import boxes, casts
from aiocoll._reshard.boxes import Box, BoxIndex
from aiocoll_transports.protocol.observe.wording import name_ranks

# Ranks that have the same piece each send a slab of it, if that leaves each about this many bytes or more.
_SMALLEST_SHARE = 256 * 1024

# For each global shape, type and box: the ranks that have or want it, each with its slot.
Owners: TypeAlias = dict[tuple[tuple[int, ...], str, Box], dict[int, int]]


class Unmatched(Exception):
    """What the ranks have passed does not fit together."""


class Transfer(NamedTuple):
    """A box that goes from one sender to all ranks that want it in one type."""

    dtype: str
    box: Box
    sender: int
    sender_slot: int
    receiver_slots: dict[int, int]


def checksum_of(name: str) -> int:
    """The same in every process, unlike `hash`."""
    return zlib.crc32(name.encode())


class Directory:
    """The arrays whose names fall to this rank."""

    def __init__(self) -> None:
        self.had: dict[str, Owners] = {}
        self.wanted: dict[str, Owners] = {}
        self._covers: dict[object, list[tuple[int, int, Box]]] = {}
        """By layout, of which a model has few."""

    def match(self, name: str) -> Iterator[Transfer]:
        had, wanted = self.had.get(name, {}), self.wanted.get(name, {})
        layout = tuple(had), tuple(wanted)
        if (cover := self._covers.get(layout)) is None:
            cover = self._covers[layout] = _cover(name, had, wanted)
        # Ranks that want different boxes may still want the same piece of a box that is had.
        pieces: dict[tuple[int, str, Box], dict[int, int]] = {}
        for source, target, box in cover:
            key = layout[1][target]
            pieces.setdefault((source, key[1], box), {}).update(wanted[key])
        for (source, dtype, box), receivers in pieces.items():
            holders = had[layout[0][source]]
            for rank in sorted(holders.keys() & receivers.keys()):
                yield Transfer(dtype, box, rank, holders[rank], {rank: receivers.pop(rank)})
            if receivers:
                for sender, slab in _share(name, box, dtype, sorted(holders)):
                    yield Transfer(dtype, slab, sender, holders[sender], receivers)


def _share(name: str, box: Box, dtype: str, holders: list[int]) -> list[tuple[int, Box]]:
    if len(holders) == 1:
        return [(holders[0], box)]
    count = min(len(holders), boxes.volume(box) * casts.dtype_of(dtype).itemsize // _SMALLEST_SHARE)
    slabs = enumerate(boxes.split(box, count), checksum_of(name) >> 16)
    return [(holders[turn % len(holders)], slab) for turn, slab in slabs]


def _cover(name: str, had: Owners, wanted: Owners) -> list[tuple[int, int, Box]]:
    """Disjoint pieces that fill each wanted box, with the places in `had` and `wanted` of their ends."""
    _check_shapes(name, had, wanted)
    sources = list(had)
    index = BoxIndex([box for _, _, box in sources])
    cover = []
    for target, ((_, dtype, box), receivers) in enumerate(wanted.items()):
        missing = [box] if boxes.volume(box) else []
        for source in index.near(box):
            _, source_dtype, source_box = sources[source]
            rest = []
            for gap in missing:
                if (piece := boxes.intersection(gap, source_box)) is None:
                    rest.append(gap)
                    continue
                if not casts.can_cast(source_dtype, dtype):
                    raise Unmatched(
                        f"{name!r:.200} is {source_dtype[:-2]:.80} on {name_ranks(had[sources[source]])} but "
                        f"wanted as {dtype[:-2]:.80} by {name_ranks(receivers)}; only floats are rounded, "
                        "so convert it first"
                    )
                cover.append((source, target, piece))
                rest += boxes.without(gap, piece)
            missing = rest
        if missing:
            holders = {rank for ranks in had.values() for rank in ranks}
            fix = f"{name_ranks(holders)} must have more of it" if had else "no rank has that name at all"
            raise Unmatched(
                f"{name!r:.200}{boxes.show(missing[0])} is wanted by {name_ranks(receivers)}, "
                f"but nobody has it; {fix}"
            )
    return cover


def _check_shapes(name: str, had: Owners, wanted: Owners) -> None:
    ranks_by_shape: dict[tuple[int, ...], set[int]] = {}
    for (shape, _, _), ranks in (*had.items(), *wanted.items()):
        ranks_by_shape.setdefault(shape, set()).update(ranks)
    if len(ranks_by_shape) > 1:
        sides = [f"{shape} on {name_ranks(ranks)}" for shape, ranks in list(ranks_by_shape.items())[:4]]
        raise Unmatched(
            f"{name!r:.200} has the global shape {' but '.join(sides)}; "
            "pass a Shard wherever an array is only a box of it"
        )
