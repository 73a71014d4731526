"""The memory to which the peer may write at this moment: one target for each stretch that was granted.

A target lies in the receive's own buffer, or else in a stage, out of which its bytes are reduced or copied.
Its memory window is bound before it is granted, and invalidated before its receive is given back.
"""

import asyncio
import enum
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from aiocoll_transports.extents import LEAST_BYTES, Extent
from aiocoll_transports.rdma.memory import PLACE, MemoryRegion
from aiocoll_transports.rdma.rail import MOST_WINDOWS, Rail
from aiocoll_transports.rdma.windows import MemoryWindow

MOST_TARGETS = MOST_WINDOWS
"""A place's number, modulo this, differs from that of every other target's."""


class State(enum.Enum):
    REGISTERING = enum.auto()
    BINDING = enum.auto()
    OPEN = enum.auto()
    INVALIDATING = enum.auto()
    GONE = enum.auto()


@dataclass(eq=False, slots=True)
class Target:
    place: int
    message: int
    rail: int
    region: MemoryRegion
    loan: object
    address: int
    """Where the next bytes land."""
    missing: int
    state: State = State.REGISTERING
    window: MemoryWindow | None = None
    is_granted: bool = False
    """Whether the peer has been told its key."""
    is_wanted: bool = True
    patience: asyncio.TimerHandle | None = None
    """Set once its receive has been given up."""
    lost: bool = False
    """Whether the memory has gone back to its owner without the peer's consent."""

    @property
    def is_being_prepared(self) -> bool:
        return self.is_wanted and self.state is not State.OPEN

    def describe(self) -> bytes:
        """As a GRANT tells it."""
        key = self.region.remote_key if self.window is None else self.window.key
        return PLACE.pack(self.address, self.missing, key) + bytes([self.rail])


class Targets:
    def __init__(self, rails: Sequence[Rail], give_back: Callable[[object], None]) -> None:
        self.by_index: list[Target | None] = [None] * MOST_TARGETS
        self._rails, self._give_back = rails, give_back
        self._serials = itertools.count()

    def all(self) -> list[Target]:
        return [target for target in self.by_index if target is not None]

    def find(self, place: int) -> Target | None:
        target = self.by_index[place % MOST_TARGETS]
        return target if target is not None and target.place == place and target.state is State.OPEN else None

    def open(
        self, message: int, extent: Extent | None, address: int, nbytes: int, loan: object
    ) -> Target | None:
        """A target at `address` in `extent`, or failing that a stage. Rails take turns."""
        if None not in self.by_index:
            return None
        if nbytes < LEAST_BYTES and all(target.message != message for target in self.all()):
            return None
        serial, index = next(self._serials), self.by_index.index(None)
        rail, region = serial % len(self._rails), None
        domain = self._rails[rail].domain
        if extent is not None and domain.has_windows:
            region = domain.take_block(extent, address, writable=True)
        if region is None:
            if (region := domain.take_stage()) is None:
                return None
            address = region.address
        place = (serial % 2**24 + 1) * MOST_TARGETS + index
        target = self.by_index[index] = Target(place, message, rail, region, loan, address, nbytes)
        return target

    def prepare(self, target: Target) -> None:
        """Go on with it, if its memory has been registered."""
        region, rail = target.region, self._rails[target.rail]
        if target.state is not State.REGISTERING or not region.attempt.done():
            return
        if region.error is not None or not region.access:
            self.close(target)
        elif not rail.domain.has_windows:
            target.state = State.OPEN
        else:
            try:
                target.window = rail.bind(target.place % MOST_TARGETS, region, target.address, target.missing)
                target.state = State.BINDING
            except OSError:
                self.close(target)

    def on_window(self, index: int) -> None:
        """The adapter has bound or invalidated a target's window."""
        target = self.by_index[index]
        assert target is not None
        if target.state is State.INVALIDATING:
            self._forget(target)
        else:
            target.state = State.OPEN
            if not target.is_wanted:
                self.close(target)

    def close(self, target: Target) -> None:
        """The peer will write to it no more, or has never heard of it."""
        target.is_wanted = False
        if target.state is State.OPEN and target.window is not None:
            self._rails[target.rail].invalidate(target.place % MOST_TARGETS, target.window)
            target.state = State.INVALIDATING
        elif target.state in (State.REGISTERING, State.OPEN):
            self._forget(target)

    def void_key(self, target: Target) -> None:
        """At once, by way of the kernel. Then `lose` must follow."""
        if target.window is not None:
            self._rails[target.rail].destroy(target.window)
            target.window = None

    def lose(self, target: Target) -> None:
        """Give its memory back. Its place stays taken until the peer answers."""
        if target.state is not State.GONE:
            target.lost = True
            self._rails[target.rail].domain.release(target.region)
            self.return_loan(target)

    def return_loan(self, target: Target) -> None:
        loan, target.loan = target.loan, None
        if loan is not None:
            self._give_back(loan)

    def clear(self) -> None:
        """After the rails have closed."""
        for target in self.all():
            target.window = None
            self._forget(target)

    def _forget(self, target: Target) -> None:
        rail = self._rails[target.rail]
        self.by_index[target.place % MOST_TARGETS], target.state = None, State.GONE
        if target.patience is not None:
            target.patience.cancel()
        if target.window is not None:
            rail.spare_windows.append(target.window)
            target.window = None
        if not target.lost:
            rail.domain.release(target.region)
        self.return_loan(target)
