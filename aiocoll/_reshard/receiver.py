"""The role of a rank that wants arrays: it fetches or patches their parts, and passes them on."""

import contextlib
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from aiocoll._reshard import deltas, moving
from aiocoll._reshard.crew import Crew
from aiocoll._reshard.moving import Stock
from aiocoll._reshard.protocol import PEER_ERRORS, SLACK, Chains, Hello, Line, Request, Run, Wave
from aiocoll._reshard.routes import Part
from aiocoll._reshard.shards import ShardSet
from aiocoll_transports.devices.memory import Array
from aiocoll_transports.errors import AbortedError, AiocollError, CollectiveTimeoutError, PeerLostError
from aiocoll_transports.protocol.observe.wording import name_ranks


@dataclass
class Holding:
    """The set of arrays that has this rank's newest whole version. Only that can be a delta's base."""

    version: int = 0
    arrays: Mapping[str, object] = field(default_factory=dict)

    def clear(self) -> None:
        self.version, self.arrays = 0, {}


class _LeaveWave(Exception):
    """The rest must come in a later wave."""


class Receiver:
    def __init__(self, run: Run, holding: Holding, target: ShardSet) -> None:
        self._run, self._holding, self._target = run, holding, target
        self._stocks = [Stock(run, route, target) for route in run.layout.incoming]
        self._base: ShardSet | None = None
        self._base_version = 0
        self._overwrites_base = True

    async def receive(self, line: Line, *, delta: bool) -> None:
        run, holding = self._run, self._holding
        if holding.version and (base := await self._read_base()) is not None:
            self._overwrites_base = base is self._target or base.shares_memory_with(self._target)
            if delta:
                self._base, self._base_version = base, holding.version
        while True:
            line.tell(Hello(self._base_version))
            try:
                wave = await line.expect(Wave, run.patience + SLACK)
            except AbortedError:
                raise AbortedError(
                    f"rank {run.rank} did not get version {run.version}: it was later than the senders' "
                    "receiver_timeout, or a sender's run failed; run again for the next version",
                    run.leader,
                ) from None
            if self._overwrites_base:
                holding.clear()
            await self._take_part(wave)
            if all(stock.is_whole for stock in self._stocks):
                break
        line.tell()
        line.finish()
        holding.version, holding.arrays = run.version, dict(self._target.arrays)

    async def _read_base(self) -> ShardSet | None:
        """None if the program has since reshaped or freed those arrays."""
        run, arrays, target = self._run, self._holding.arrays, self._target
        if all(target.arrays.get(name) is value for name, value in arrays.items()):
            return target
        with contextlib.suppress(TypeError, ValueError):
            base = ShardSet(arrays, "base", run.rank)
            await base.read(run.pacer.step, writable=False, following=run.following)
            base.check_layout(target.labels)
            return base
        return None

    async def _take_part(self, wave: Wave) -> None:
        run, chains = self._run, Chains(wave)
        patching = chains.patches[run.rank]
        lines: list[Line] = []
        direct: dict[Line, Stock] = {}  # what comes straight from a sender
        try:
            async with Crew() as listener, Crew() as crew:
                for stock in self._stocks:
                    chain = chains.of(stock.route, patching)
                    place = chain.index(run.rank, 1)
                    lines.append(run.data_line(chain[place - 1], wave, stock.route, is_upstream=False))
                    crew.start(self._fetch(lines[-1], stock, patching))
                    if place == 1:
                        direct[lines[-1]] = stock
                    for follower in chain[place + 1 : place + 2]:
                        lines.append(run.data_line(follower, wave, stock.route, is_upstream=True))
                        crew.start(stock.serve(lines[-1], patching))
                listener.start(self._heed_news(wave, lines, direct))
                await crew.join(wave.seconds)
        except _LeaveWave:
            return
        finally:
            for line in lines:  # a task that was cancelled before it began has not closed its own
                line.close()
        if slow := {stock.route.sender for stock in direct.values() if not stock.is_whole}:
            raise CollectiveTimeoutError(
                f"rank {run.rank} did not get version {run.version} from {name_ranks(slow)} within the "
                f"senders' receiver_timeout of {wave.seconds:g} s; run again for the next version",
                slow,
            )

    async def _heed_news(self, wave: Wave, lines: list[Line], direct: Container[Line]) -> None:
        news = self._run.news_line(self._run.leader, wave, is_upstream=False)
        news.finish()  # only the leader closes it
        with contextlib.suppress(AiocollError):  # a death closes the lines by itself
            try:
                while True:
                    lost = await news.hear_of_loss()
                    for line in lines:
                        if line.peer == lost and line not in direct:
                            line.close()
            except AbortedError:
                for line in lines:
                    line.close()

    async def _fetch(self, line: Line, stock: Stock, patching: bool) -> None:
        try:
            async with line:
                line.tell(Request(stock.ready))
                await (self._fetch_deltas if patching else self._fetch_whole)(line, stock)
        except PEER_ERRORS as error:
            if isinstance(error, PeerLostError) and line.peer == stock.route.sender:
                raise
            raise _LeaveWave from None

    async def _fetch_whole(self, line: Line, stock: Stock) -> None:
        parts, posted = stock.route.parts, stock.ready
        for part in parts[posted:]:
            while posted < len(parts) and not line.is_full:
                line.post_receive(moving.room_for(self._target, parts[posted]))
                posted += 1
            await moving.unpack(self._run, self._target, part, self._count(line, await line.next_received()))
            stock.add()

    async def _fetch_deltas(self, line: Line, stock: Stock) -> None:
        for part in stock.route.parts[stock.ready :]:
            received = [await self._fetch_slice(line, piece) for piece, _ in part.slices()]
            stock.add(received if len(stock.route.receivers) > 1 else ())

    async def _fetch_slice(self, line: Line, piece: Part) -> Array:
        delta = self._count(line, await line.receive())
        flat = moving.room_for(self._target, piece)
        if delta.size:
            await self._patch(flat, piece, delta)
        else:
            line.post_receive(flat)
            self._count(line, await line.next_received())
        await moving.unpack(self._run, self._target, piece, flat)
        return delta

    async def _patch(self, flat: Array, part: Part, delta: Array) -> None:
        run, base = self._run, self._base
        assert base is not None
        if base is not self._target or not moving.is_in_place(flat):
            await moving.pack(run, flat, base, part)
        await run.pacer.step(part.nbytes)
        if not deltas.patch(flat, delta, part.width):
            self._base_version = 0
            raise _LeaveWave

    def _count(self, line: Line, data: Array) -> Array:
        if line.peer != self._run.rank:
            self._run.bytes_received += data.nbytes
        return data
