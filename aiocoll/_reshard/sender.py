"""The role of a rank that has arrays: it brings its copy up to date, and serves the head of each chain."""

import itertools
from typing import TypeAlias

import numpy as np

from aiocoll._reshard import deltas, moving, native
from aiocoll._reshard.boxes import Box
from aiocoll._reshard.crew import Crew
from aiocoll._reshard.moving import NO_DELTA, Stock
from aiocoll._reshard.protocol import SLACK, Begin, Chains, End, Ready, Run, Wave, checked
from aiocoll._reshard.routes import SLICE_BYTES, Part, Route
from aiocoll._reshard.shards import ShardSet
from aiocoll_transports.devices.memory import Array, steps

_Contents: TypeAlias = tuple[str, tuple[tuple[str, Box], ...]]


class Copy:
    """What a sender last sent, after any cast, in host memory. Parts are sent from here."""

    def __init__(self) -> None:
        self.version = 0
        """Or 0 while it holds no whole version."""
        self.parts: dict[Route, list[Array | None]] = {}

    def clear(self) -> None:
        self.version, self.parts = 0, {}

    async def rearrange(self, run: Run, routes: list[Route]) -> None:
        """Keep all that an earlier plan sent, though its routes were other ones."""
        if list(self.parts) == routes:
            return
        old, self.parts = self.parts, {}
        by_part: dict[_Contents, Array] = {}
        by_block: dict[tuple[str, str, Box], Array] = {}
        for route, flats in old.items():
            for part, flat in zip(route.parts, flats, strict=True):
                if flat is not None:
                    await run.pacer.step()
                    by_part[_contents(part)] = flat
                    for piece, within in part.slices():
                        for block, span in piece.spans():
                            by_block[part.dtype, block.name, block.box] = flat[within][span]
        arranged: dict[Route, list[Array | None]] = {route: [] for route in routes}
        for route, flats in arranged.items():
            for part in route.parts:
                flat = by_part.pop(_contents(part), None)
                keys = _blocks_of(part) if flat is None else []
                await run.pacer.step(part.nbytes if keys else 0)
                if keys and all(key in by_block for key in keys):
                    flat = np.concatenate([by_block[key] for key in keys])
                flats.append(flat)
        self.parts = arranged


def _contents(part: Part) -> _Contents:
    return part.dtype, tuple((block.name, block.box) for block in part.blocks)


def _blocks_of(part: Part) -> list[tuple[str, str, Box]]:
    return [(part.dtype, block.name, block.box) for piece, _ in part.slices() for block in piece.blocks]


class Sender:
    def __init__(self, run: Run, copy: Copy) -> None:
        self._run, self._copy = run, copy
        self._line = run.line_to_leader("sender")

    async def send(self, shards: ShardSet, *, delta: bool, keep_copy: bool) -> None:
        run, copy = self._run, self._copy
        if not keep_copy:
            copy.clear()
        self._line.tell(Ready(copy.version))
        begin = await self._line.expect(Begin, run.patience)
        self._line.tell()
        stocks, copied = [Stock(run, route, shards) for route in run.layout.outgoing], []
        for stock in stocks:
            if keep_copy and stock.route.receivers != {run.rank}:
                copied.append(stock)
            else:
                stock.ready = len(stock.route.parts)
        async with Crew() as crew:
            if keep_copy:
                crew.start(self._refresh(shards, copied, compares=delta and 0 < copy.version == begin.base))
            crew.start(self._follow_leader(crew, stocks, begin))
            await crew.join()

    async def _refresh(self, shards: ShardSet, stocks: list[Stock], compares: bool) -> None:
        """It waits for no receiver, and takes the routes in turn so that all their links are busy."""
        run, copy = self._run, self._copy
        copy.version = 0
        await copy.rearrange(run, [stock.route for stock in stocks])
        for index in itertools.count():
            if not (stocks := [stock for stock in stocks if index < len(stock.route.parts)]):
                break
            for stock in stocks:
                part, flats = stock.route.parts[index], copy.parts[stock.route]
                if (kept := flats[index]) is not None and compares:
                    found = [await self._compare(kept[span], shards, piece) for piece, span in part.slices()]
                    stock.add(found, kept)
                    continue
                if kept is None:
                    kept = flats[index] = self._allocate(stock.route, part.nbytes)
                await self._replace(kept, shards, part)
                stock.add(flat=kept)
        copy.version = run.version

    async def _compare(self, kept: Array, shards: ShardSet, piece: Part) -> Array:
        new = await moving.read(self._run, shards, piece)
        await self._run.pacer.step(piece.nbytes)
        delta = deltas.encode(kept, new, piece.width)
        return NO_DELTA if delta is None else delta

    async def _replace(self, kept: Array, shards: ShardSet, part: Part) -> None:
        if (new := moving.in_place(shards, part)) is None:
            await moving.pack(self._run, kept, shards, part)
            return
        for target, source in steps(kept, new, nbytes=SLICE_BYTES):
            await self._run.pacer.step(target.nbytes)
            native.write_through(target, source)

    def _allocate(self, route: Route, nbytes: int) -> Array:
        """Receivers on this host read shared memory where it lies."""
        ctx = self._run.ctx
        is_near = any(ctx.transport_to(rank) == "shm" for rank in route.receivers)
        flat: Array = ctx.empty(nbytes, np.uint8) if is_near else np.empty(nbytes, np.uint8)
        return flat

    async def _follow_leader(self, crew: Crew, stocks: list[Stock], begin: Begin) -> None:
        run = self._run
        tasks = []
        while not isinstance(note := await self._line.hear(run.patience + begin.seconds + SLACK), End):
            self._line.tell()
            chains = Chains(wave := checked(note, Wave))
            for stock, patching in itertools.product(stocks, (False, True)):
                for head in chains.of(stock.route, patching)[1:2]:
                    line = run.data_line(head, wave, stock.route, is_upstream=True)
                    tasks.append(crew.start(stock.serve(line, patching)))
        self._line.tell()
        self._line.finish()
        run.failed = note.failed
        for task in tasks:  # whoever they still serve has failed, or has had the parts in another wave
            crew.dismiss(task)
