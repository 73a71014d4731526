"""What the ranks of a run say to each other.

The lowest sender *leads*. Senders number their runs, and all tags hold that version, so the data of two
versions cannot mix. A receiver learns the version from the leader's *summons*. Then each rank has a `Line` to
the leader, on which the two speak in turns:

    sender    Ready           ok          ok  …                ok
    leader           Begin        Wave        …   End

    receiver  Hello         Hello  …          ok
    leader           Wave          …   Wave

A *wave* is the receivers that said hello at about the same time. Those of a wave that share a route form a
chain, or two if only some can patch. Each asks the rank before it for the parts that it lacks, and passes
them on as they come.

There is one way to recover. A receiver whose relay is dead or slow, whose data was lost, or whose arrays fail
a checksum leaves its wave, says hello again, and goes on in a later wave from where it was. That frees those
behind it to do the same. Only a receiver that was slow with nobody before it, or is silent, is given up. So
each wave ends the run for at least its first receiver, unless connections keep breaking.

A rank may leave before it has heard of its wave, and then cannot close the lines that it never opened. So the
leader tells a wave of each member that it gives up, and of its own failure.
"""

import asyncio
import contextlib
import math
from collections import deque
from typing import Any, Literal, Self, TypeAlias, TypeVar

import msgspec
import numpy as np

from aiocoll._engine.operation import Operation
from aiocoll._reshard.crew import Pacer
from aiocoll._reshard.routes import Layout, Route
from aiocoll._reshard.shards import Following
from aiocoll_transports.devices.memory import Array
from aiocoll_transports.errors import (
    AbortedError,
    AiocollError,
    ClosedError,
    CollectiveTimeoutError,
    DataLostError,
    PeerLostError,
    TransportError,
)
from aiocoll_transports.protocol.matching.ledger import OwnTag

# What a line raises when its peer or its connection has failed, and not this rank.
PEER_ERRORS = AbortedError, CollectiveTimeoutError, PeerLostError, TransportError
# Seconds past a wave's end in which the leader must hear from its receivers.
SLACK = 1.0
# Parts under way on one line. Sends take turns on a link, so with more of them a relay would get each later.
_RECEIVES_AHEAD, _SENDS_AHEAD = 4, 2

# A connection that breaks loses only payloads, so these always arrive.
_OK, _SAY_AGAIN = np.empty(0, np.uint8), np.empty((0, 0), np.uint8)


class _Note(msgspec.Struct, array_like=True, tag=True):
    pass


class Ready(_Note):
    kept: int
    """The version of the sender's copy, or 0."""


class Begin(_Note):
    base: int
    """The version that deltas start from."""
    seconds: float


class Hello(_Note):
    held: int
    """The version that the receiver can patch, or 0."""


class Wave(_Note):
    number: int
    seconds: float
    members: list[tuple[int, bool]]
    """In the order of the chains: each receiver, and whether it patches."""


class End(_Note):
    failed: list[int]


class Request(_Note):
    first_part: int


_Any: TypeAlias = Ready | Begin | Hello | Wave | End | Request
_Role: TypeAlias = Literal["sender", "receiver"]
_Kind = TypeVar("_Kind", bound=_Note)
_decoder = msgspec.msgpack.Decoder(_Any)


class Chains:
    """Who passes each route's parts to whom in a wave."""

    def __init__(self, wave: Wave) -> None:
        self.patches = dict(wave.members)
        self._places = {rank: place for place, rank in enumerate(self.patches)}

    def of(self, route: Route, patching: bool) -> list[int]:
        """From the sender on."""
        members = [rank for rank in route.receivers if self.patches.get(rank) is patching]
        return [route.sender, *sorted(members, key=self._places.__getitem__)]


class Run:
    """What the roles of one rank share during a run."""

    def __init__(self, ctx: Any, layout: Layout, version: int, following: Following) -> None:
        self.ctx, self.layout, self.version, self.following = ctx, layout, version, following
        self.rank: int = ctx.rank
        self.leader = layout.senders[0] if layout.senders else self.rank
        self.patience: float = ctx._comm.timeout
        """How long to wait for a sender."""
        self.pacer = Pacer(ctx._comm.reactor)
        self.bytes_sent = self.bytes_received = 0
        self.failed: list[int] = []
        self.lines: dict[Line, None] = {}
        self._summons = OwnTag(f"reshard {layout.name}")

    def summon(self, receiver: int) -> None:
        """The version is the shape of an empty array, so it cannot be lost."""
        _post(self.ctx, np.empty((0, self.version), np.uint8), receiver, self._summons)

    async def await_summons(self) -> None:
        self.version = (await self.ctx.recv(None, self.leader, tag=self._summons)).data.shape[1]

    def line_to_leader(self, role: _Role) -> "Line":
        return Line(self, self.leader, role, is_upstream=False)

    def line_from_leader(self, role: _Role, rank: int) -> "Line":
        return Line(self, rank, role, is_upstream=True)

    def news_line(self, peer: int, wave: Wave, *, is_upstream: bool) -> "Line":
        return Line(self, peer, f"wave {wave.number} news", is_upstream=is_upstream)

    def data_line(self, peer: int, wave: Wave, route: Route, *, is_upstream: bool) -> "Line":
        return Line(self, peer, f"wave {wave.number} route {route.name}", is_upstream=is_upstream)


class Line:
    """The messages of one tag between two ranks. Unless `finish` is called, closing fails the peer's end."""

    def __init__(self, run: Run, peer: int, purpose: str, *, is_upstream: bool) -> None:
        self.peer, self._run, self._ctx = peer, run, run.ctx
        name = f"reshard {run.layout.name} v{run.version} {purpose}"
        # Between two roles of one rank each way needs its own tag, or an end would hear itself.
        down, up = OwnTag(name), OwnTag(f"{name} back" if peer == run.rank else name)
        self._out, self._in = (down, up) if is_upstream else (up, down)
        self.is_awaited = False
        self._last_said = _OK
        self._under_way: deque[Operation[Any]] = deque()
        run.lines[self] = None

    # Notes, which the two ends send in turns

    def tell(self, note: _Note | None = None) -> None:
        """None is "ok"."""
        self._last_said = _OK if note is None else np.frombuffer(msgspec.msgpack.encode(note), np.uint8)
        _post(self._ctx, self._last_said, self.peer, self._out)

    async def hear(self, timeout: float = math.inf) -> _Note | None:
        while True:
            try:
                data = await self.receive(timeout)
            except DataLostError:
                _post(self._ctx, _SAY_AGAIN, self.peer, self._out)
                continue
            if data.shape != _SAY_AGAIN.shape:
                return _decoder.decode(data.data) if data.size else None
            _post(self._ctx, self._last_said, self.peer, self._out)

    async def expect(self, kind: type[_Kind], timeout: float = math.inf) -> _Kind:
        return checked(await self.hear(timeout), kind)

    async def request(self) -> Request:
        """No `hear` answers it, so if it is lost the line fails."""
        return checked(_decoder.decode((await self.receive()).data), Request)

    # News, which only the leader sends

    def tell_of_loss(self, rank: int) -> None:
        """The rank is the shape of an empty array, so it cannot be lost."""
        _post(self._ctx, np.empty((0, rank), np.uint8), self.peer, self._out)

    async def hear_of_loss(self) -> int:
        rank: int = (await self._ctx.recv(None, self.peer, tag=self._in)).data.shape[1]
        return rank

    # Data

    async def receive(self, timeout: float = math.inf) -> Array:
        self._under_way.append(self._ctx.recv(None, self.peer, tag=self._in, timeout=timeout))
        return await self.next_received()

    def post_receive(self, room: Array) -> None:
        self._under_way.append(self._ctx.recv(room, self.peer, tag=self._in))

    async def next_received(self) -> Array:
        data: Array = (await self._oldest()).data
        return data

    async def send(self, data: Array) -> None:
        """`data` is in use until `flush` has returned."""
        self._under_way.append(self._ctx.send(data, self.peer, tag=self._out))
        if self.peer != self._run.rank:
            self._run.bytes_sent += data.nbytes
        if len(self._under_way) >= _SENDS_AHEAD:
            await self._oldest()

    async def flush(self) -> None:
        while self._under_way:
            await self._oldest()

    @property
    def is_full(self) -> bool:
        return len(self._under_way) >= _RECEIVES_AHEAD

    async def _oldest(self) -> Any:
        self.is_awaited = True
        try:
            return await self._under_way.popleft()
        finally:
            self.is_awaited = False

    # Ending

    def finish(self) -> None:
        self._run.lines.pop(self, None)

    def close(self) -> None:
        if self in self._run.lines:
            self.finish()
            with contextlib.suppress(ClosedError):
                for tag in self._out, self._in:
                    self._ctx.abandon(self.peer, tag)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        """The buffers are free when this returns."""
        if kind is None:
            self.finish()
        self.close()
        loop, ends = asyncio.get_running_loop(), []
        while self._under_way:
            ends.append(ended := loop.create_future())
            self._under_way.popleft()._when_done(lambda *_, ended=ended: ended.set_result(None))
        if not all(ended.done() for ended in ends):
            await asyncio.wait(ends)


def checked(note: _Note | None, kind: type[_Kind]) -> _Kind:
    if not isinstance(note, kind):
        raise TransportError(f"a peer of a reshard said {note!r:.80} where {kind.__name__} was due")
    return note


def _post(ctx: Any, data: Array, peer: int, tag: OwnTag) -> None:
    """Send without waiting. If that fails, so does the wait for the answer."""
    with contextlib.suppress(AiocollError):
        ctx.send(data, peer, tag=tag)._when_done(lambda *_: None)
