"""One launch of a kernel of `allreduce.cu`, which spins until the other GPUs run theirs."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from aiocoll_transports.devices.cuda.arena import WIDE_LOAD
from aiocoll_transports.devices.cuda.driver import threads
from aiocoll_transports.devices.cuda.streams import Stream, StreamEvent
from aiocoll_transports.devices.cuda.turns import take_turn
from aiocoll_transports.devices.memory import Array
from aiocoll_transports.devices.span import address_of

# As in allreduce.cu.
MOST_RANKS, MOST_BLOCKS, THREADS, EXPIRED = 16, 32, 512, 2
FLAG_BYTES = 8 * MOST_BLOCKS
_MEETING = np.dtype(
    [
        ("outboxes", np.uint64, MOST_RANKS),
        ("seats", np.uint64, (MOST_RANKS, 3)),
        *((name, np.uint64) for name in ("abort", "patience", "nonce", "count", "piece")),
        ("divisor", np.float64),
        *((name, np.uint32) for name in ("size", "seat_count", "in_slices")),
    ],
    align=True,
)


class Seat(NamedTuple):
    """The part in a launch of one rank of this process."""

    source: Array
    target: Array
    outbox: Array
    rank: int


class Terms(NamedTuple):
    """All but `timeout` must be the same on all GPUs."""

    timeout: float
    nonce: int
    piece_bytes: int
    blocks: int
    divisor: int
    in_slices: bool

    def outbox_bytes(self, nbytes: int) -> int:
        return FLAG_BYTES + min(2 * self.piece_bytes, nbytes + -nbytes % WIDE_LOAD)


class Launch:
    """The ranks that have seats in it may be on different threads."""

    def __init__(self, device: int) -> None:
        self.over: Future[None] = Future()
        """Done once the GPU has let go of the seats' memory, or is sure never to touch it."""
        self._device, self._lock = device, threading.RLock()
        self._seats: list[Seat] = []
        self._running: tuple[StreamEvent, Array, Sequence[Array]] | None = None

    def take_turn(self) -> Future[None]:
        """Done when the GPU is this launch's, which it is until that is over."""
        return take_turn(self._device, self.over)

    def seat(self, seat: Seat) -> None:
        with self._lock:
            if not self.over.done():
                self._seats.append(seat)

    def start(
        self, stream: Stream, function: Any, terms: Terms, outboxes: Sequence[Array], abort: Array
    ) -> StreamEvent | None:
        """With the device current. `abort` is a word of pinned memory. None if it has been given up."""
        with self._lock:
            if self.over.done():
                return None
            abort[:] = 0
            meeting = self._describe(terms, outboxes, abort)
            function((terms.blocks * len(self._seats),), (THREADS,), (meeting,), stream=stream)
            try:
                event = stream.record()
            except BaseException:
                abort[:] = 1
                raise
            self._running = event, abort, outboxes
            return event

    def _describe(self, terms: Terms, outboxes: Sequence[Array], abort: Array) -> Array:
        addresses, seats = np.zeros(MOST_RANKS, np.uint64), np.zeros((MOST_RANKS, 3), np.uint64)
        addresses[: len(outboxes)] = [address_of(outbox) for outbox in outboxes]
        seats[: len(self._seats)] = [
            (address_of(s.source), address_of(s.target), s.rank) for s in self._seats
        ]
        patience = int(min(terms.timeout * 1e9, 2**63))
        sizes = self._seats[0].source.size, terms.piece_bytes // WIDE_LOAD
        shape = terms.divisor, len(outboxes), len(self._seats), terms.in_slices
        return np.array(
            [(addresses, seats, address_of(abort), patience, terms.nonce, *sizes, *shape)], _MEETING
        )

    def give_up(self) -> None:
        """Make it end soon, whatever the other GPUs do."""
        with self._lock:
            if self._running is None:
                self.end()
                return
            event, abort, _ = self._running
            abort[:] = 1
        threads().submit(event.block).add_done_callback(lambda _: self.end())

    def end(self) -> None:
        """Its kernel has ended, or was never started."""
        with self._lock:
            self._seats, self._running = [], None
            if not self.over.done():
                self.over.set_result(None)
