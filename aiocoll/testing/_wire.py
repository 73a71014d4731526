"""One end of a simulated link, which carries frames to the other end in order and in virtual time."""

import asyncio
import random
from collections import deque
from dataclasses import dataclass

from aiocoll.testing._clock import VirtualLoop
from aiocoll_transports.protocol.wire.link import FrameLink

TRANSPORT = "simulated"
FRAME_SIZE = 256 * 1024
# A link takes frames until this much waits to leave, as a socket does.
SEND_BUFFER = 64 * 1024

_EAGER, _OFFER, _DATA = 1, 2, 4  # the first byte of a frame


@dataclass(slots=True)
class Egress:
    """Lets out one frame at a time, for all the links that share it."""

    free_at: float = 0.0


@dataclass(slots=True)
class Route:
    """The way from one rank to another, and what has taken it."""

    latency: float
    bandwidth: float
    port: Egress
    messages: int = 0
    nbytes: int = 0


@dataclass(slots=True, frozen=True)
class Shuffle:
    random: random.Random
    jitter: float

    def delay(self) -> float:
        return self.random.expovariate(1) * self.jitter


@dataclass(slots=True, eq=False)
class _Frame:
    data: bytes
    """Empty for the end of the stream. While there is a loan, only the head."""
    borrowed: memoryview | None = None
    loan: object = None


class SimulatedLink(FrameLink):
    peer: "SimulatedLink"

    def __init__(self, loop: VirtualLoop, route: Route, shuffle: Shuffle | None) -> None:
        super().__init__(TRANSPORT, FRAME_SIZE)
        self._loop = loop
        self._route = route
        self._shuffle = shuffle
        self._in_flight: deque[_Frame] = deque()
        self._lent: list[_Frame] = []
        self._buffered = 0
        self._drained_at = self._last_arrival = 0.0
        self._wants_room = False
        self._cut: asyncio.TimerHandle | None = None
        self._overdue = 0
        self._is_blocked = self._is_reset = False
        self.silent_since: float | None = None

    def writable(self) -> bool:
        if self._loop.now >= self._drained_at:
            self._buffered = 0
        if self._buffered < SEND_BUFFER:
            return True
        if not self._wants_room:
            self._wants_room = True
            self._loop.post(self._drained_at, self._on_room)
        return False

    def transmit(self, head: bytes, payload: memoryview, loan: object) -> bool:
        route, kind = self._route, head[0]
        if kind in (_EAGER, _OFFER, _DATA):
            route.messages += kind != _DATA
            route.nbytes += len(payload)
        nbytes = len(head) + len(payload)
        self._buffered += nbytes
        self._drained_at = max(self._loop.now, route.port.free_at) + nbytes / route.bandwidth
        route.port.free_at = self._drained_at
        if self._shuffle is None or loan is None or self._shuffle.random.random() < 0.5:
            self._launch(_Frame(head + payload), self._drained_at)
            return False
        # The buffer is read as late as can be, so that a sender that touches it too soon is found out.
        frame, leaves_at = _Frame(head, payload, loan), self._drained_at + self._shuffle.delay()
        self._lent.append(frame)
        self._loop.post(leaves_at, lambda: self._let_go(frame))
        self._launch(frame, leaves_at)
        return True

    def recall(self, loan: object) -> None:
        def let_go() -> None:
            for frame in [frame for frame in self._lent if frame.loan is loan]:
                self._let_go(frame)

        self._loop.post(self._loop.now + (self._shuffle.delay() if self._shuffle else 0), let_go)

    def flushed(self) -> bool:
        return not self._lent and not (self._in_flight and (self._is_blocked or self._is_reset))

    def close(self) -> None:
        if not self.closed:
            super().close()
            for frame in list(self._lent):
                self._let_go(frame, sent=False)
            self._launch(_Frame(b""), self._loop.now)
            if self._cut is not None:
                self._cut.cancel()

    def sever(self, patience: float, is_blocked: bool) -> None:
        """End this end unless `restore` comes within `patience` seconds, and perhaps hold back its frames.

        Both ends of a connection fall silent even if one way still works, for the answers go the other way.
        """
        if self.silent_since is None and not self.closed:
            self.silent_since = self._loop.now
            self._cut = self._loop.call_later(patience, self.end, "its host stopped answering")
        self._block(is_blocked)

    def restore(self) -> None:
        if self._cut is not None:
            self._cut.cancel()
        self._cut = self.silent_since = None
        self._block(False)

    def reset(self) -> None:
        """Lose what is on its way from this end, which hears of that after a latency."""
        if not (self.closed or self._is_reset):
            self._is_reset = True
            delay = self._route.latency + (self._shuffle.delay() if self._shuffle else 0)
            self._loop.post(self._loop.now + delay, lambda: self.end("its connection was reset"))

    def _block(self, is_blocked: bool) -> None:
        self._is_blocked = is_blocked
        if not is_blocked:
            for _ in range(self._overdue):
                self._loop.post(self._loop.now + self._route.latency, self._arrive)
            self._overdue = 0

    def _on_room(self) -> None:
        self._wants_room = False
        self.resume()

    def _let_go(self, frame: _Frame, sent: bool = True) -> None:
        if frame.borrowed is not None:
            frame.data += frame.borrowed
            loan, frame.loan, frame.borrowed = frame.loan, None, None
            self._lent.remove(frame)
            self.give_back(loan, sent)

    def _launch(self, frame: _Frame, leaves_at: float) -> None:
        arrival = leaves_at + self._route.latency + (self._shuffle.delay() if self._shuffle else 0)
        self._last_arrival = max(self._last_arrival, arrival)
        self._in_flight.append(frame)
        self._loop.post(self._last_arrival, self._arrive)

    def _arrive(self) -> None:
        if self._is_reset:
            return
        if self._is_blocked:
            self._overdue += 1
        elif data := self._in_flight.popleft().data:
            self.peer.deliver(data)
        else:
            self.peer.end("its connection closed")
