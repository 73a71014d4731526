"""A plan as one rank keeps it. All ranks of a route cut it into the same parts, without a word."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aiocoll._reshard import boxes, casts
from aiocoll._reshard.boxes import Box
from aiocoll._reshard.shards import Label

# A slice is compared or patched in one step, within the cache. Between hosts each part is one slice, so that
# relays pass it on soon.
SLICE_BYTES = 1024 * 1024
# Shared memory has faster ways for messages of 4 MiB or more.
_SLICES_ON_ONE_HOST = 8
# A larger block is a part of its own, so that it can land where it belongs.
_LARGEST_PACKED = 256 * 1024
_MOST_PACKED = 32


class Block(NamedTuple):
    """A box of a named array, which lies in this rank's shard at `slot`."""

    name: str
    box: Box
    slot: int


class Part(NamedTuple):
    """Blocks of one type, end to end. It is sent whole as one message, or as a delta for each slice."""

    dtype: str
    blocks: tuple[Block, ...]
    nbytes: int

    @property
    def element(self) -> np.dtype[Any]:
        return casts.dtype_of(self.dtype)

    @property
    def width(self) -> int:
        """The bytes that a delta treats as one value."""
        return math.gcd(self.element.itemsize, 8)

    def slices(self) -> Iterator[tuple["Part", slice]]:
        """Each slice as a part of its own, with where its bytes lie in this one."""
        if len(self.blocks) > 1 or self.nbytes <= SLICE_BYTES:
            yield self, slice(None)
            return
        (block,), most = self.blocks, SLICE_BYTES // self.element.itemsize
        blocks = tuple(block._replace(box=box) for box in boxes.cut(block.box, most))
        for each, span in self._replace(blocks=blocks).spans():
            yield Part(self.dtype, (each,), span.stop - span.start), span

    def spans(self) -> Iterator[tuple[Block, slice]]:
        """Each block, with where its bytes lie in the part."""
        start, itemsize = 0, self.element.itemsize
        for block in self.blocks:
            yield block, slice(start, start := start + boxes.volume(block.box) * itemsize)


@dataclass(eq=False)
class Route:
    """All that one sender sends to one set of receivers."""

    sender: int
    receivers: frozenset[int]
    name: str
    """Unique in the plan, and the same on all ranks."""
    parts: list[Part]


class Layout(NamedTuple):
    """What planning has found out."""

    name: str
    senders: list[int]
    receivers: list[int]
    had: list[Label]
    wanted: list[Label]
    outgoing: list[Route]
    incoming: list[Route]


def cut_into_parts(dtype: str, pieces: list[Block], on_one_host: bool) -> Iterator[Part]:
    """The slices are the same wherever the ranks are, so that a later plan finds them in a sender's copy."""
    itemsize = casts.dtype_of(dtype).itemsize
    packed: list[Block] = []
    filled = 0
    for name, piece, slot in sorted(pieces) if itemsize else ():
        for box in boxes.cut(piece, _SLICES_ON_ONE_HOST * SLICE_BYTES // itemsize):
            block, nbytes = Block(name, box, slot), boxes.volume(box) * itemsize
            if nbytes > _LARGEST_PACKED:
                part = Part(dtype, (block,), nbytes)
                yield from [part] if on_one_host else (each for each, _ in part.slices())
                continue
            if filled + nbytes > SLICE_BYTES or len(packed) == _MOST_PACKED:
                yield Part(dtype, tuple(packed), filled)
                packed, filled = [], 0
            packed.append(block)
            filled += nbytes
    if packed:
        yield Part(dtype, tuple(packed), filled)
