"""Between shards and the flat bytes of a part, and from one rank's parts to the next rank."""

import asyncio
import contextlib
from collections.abc import Sequence

import numpy as np

from aiocoll._collectives import staging
from aiocoll._engine.plans import Invocation
from aiocoll._reshard import boxes, casts
from aiocoll._reshard.protocol import PEER_ERRORS, Line, Run
from aiocoll._reshard.routes import Block, Part, Route
from aiocoll._reshard.shards import ShardSet
from aiocoll_transports.devices.dtypes import same_type
from aiocoll_transports.devices.memory import Array, steps
from aiocoll_transports.protocol.matching.ledger import OwnTag

# In place of a delta, this says that the whole slice follows.
NO_DELTA = np.empty(0, np.uint8)

_STEP_BYTES = 512 * 1024
_COPY = OwnTag("reshard copy")


def in_place(shards: ShardSet, part: Part) -> Array | None:
    """The bytes of `part`, if they lie in host memory just as they travel."""
    if len(part.blocks) == 1:
        array = _view(shards, part.blocks[0])
        if type(array) is np.ndarray and array.flags.c_contiguous and same_type(array.dtype, part.element):
            return array.reshape(-1).view(np.uint8)
    return None


def room_for(shards: ShardSet, part: Part) -> Array:
    """Where the bytes of `part` should land, before `unpack`."""
    flat = in_place(shards, part)
    return np.empty(part.nbytes, np.uint8) if flat is None else flat


def is_in_place(room: Array) -> bool:
    return not room.flags.owndata


async def read(run: Run, shards: ShardSet, part: Part) -> Array:
    """The bytes of `part`, copied only if need be."""
    if (flat := in_place(shards, part)) is None:
        await pack(run, flat := np.empty(part.nbytes, np.uint8), shards, part)
    return flat


async def pack(run: Run, flat: Array, shards: ShardSet, part: Part) -> None:
    for block, span in part.spans():
        source = _view(shards, block)
        await copy(run, flat[span].view(part.element).reshape(source.shape), source)


async def unpack(run: Run, shards: ShardSet, part: Part, flat: Array) -> None:
    """`flat` is from `room_for`."""
    if not is_in_place(flat):
        for block, span in part.spans():
            target = _view(shards, block)
            await copy(run, target, flat[span].view(target.dtype).reshape(target.shape))


def _view(shards: ShardSet, block: Block) -> Array:
    array: Array = shards.views[block.slot][boxes.index_in(shards.labels[block.slot].box, block.box)]
    return array


async def copy(run: Run, target: Array, source: Array) -> None:
    """Only a target on the host may have another type than the source."""
    if type(target) is np.ndarray and type(source) is np.ndarray:
        for to, piece in steps(target, source, nbytes=_STEP_BYTES):
            await run.pacer.step(max(to.nbytes, piece.nbytes))
            casts.convert(to, piece)
    elif target.dtype == source.dtype:  # work on a GPU needs a call, which waits for it even if cancelled
        await run.ctx._message(lambda _: Invocation("copy", staging.copy, target, source), _COPY, None)
    else:
        await copy(run, staged := np.empty(source.shape, source.dtype), source)
        await copy(run, target, staged)


class Stock:
    """A route's parts on a rank that passes them on, as they become ready.

    They are read from `shards`, unless a sender adds them from its copy.
    """

    def __init__(self, run: Run, route: Route, shards: ShardSet) -> None:
        self._run, self.route, self._shards = run, route, shards
        self.ready = 0
        self._flats: dict[int, Array] = {}
        self._deltas: dict[int, Sequence[Array]] = {}
        """Kept for the whole run, since a later wave may ask for them."""
        self._grown = asyncio.Event()

    @property
    def is_whole(self) -> bool:
        return self.ready == len(self.route.parts)

    def add(self, deltas: Sequence[Array] = (), flat: Array | None = None) -> None:
        """The next part is ready, perhaps with a delta for each of its slices."""
        self._deltas[self.ready] = deltas
        if flat is not None:
            self._flats[self.ready] = flat
        self.ready += 1
        self._grown.set()

    async def serve(self, line: Line, patching: bool) -> None:
        """What becomes of the receiver is for the leader to find out."""
        with contextlib.suppress(*PEER_ERRORS):
            async with line:
                for index in range((await line.request()).first_part, len(self.route.parts)):
                    while index >= self.ready:
                        self._grown.clear()
                        await self._grown.wait()
                    await self._send(line, index, patching)
                await line.flush()

    async def _send(self, line: Line, index: int, patching: bool) -> None:
        part, flat, deltas = (
            self.route.parts[index],
            self._flats.get(index),
            iter(self._deltas.get(index, ())),
        )
        for piece, span in part.slices() if patching else [(part, slice(None))]:
            if patching:
                await line.send(delta := next(deltas, NO_DELTA))
                if delta.size:
                    continue
            await line.send(await read(self._run, self._shards, piece) if flat is None else flat[span])
